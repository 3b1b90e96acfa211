"""The statistics over seeds agree with scipy, and keep their error rates with ties and misses."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as reference

from titan.results.seed_stats import SeedValue, ratio_over_seeds, typical_over_seeds

TRIALS = 400
MOST_ERRORS = reference.binom.ppf(0.999, TRIALS, 0.05)


def exact(numbers, first_seed=0):
    return [SeedValue(seed, float(value), float(value)) for seed, value in enumerate(numbers, first_seed)]


def on_grid(crossings, every, limit=math.inf, first_seed=0):
    """Returns what runs give that validate at the multiples of `every`, and give up at `limit`."""
    seen = [every * math.ceil(one / every) for one in crossings]
    return [
        SeedValue(seed, math.inf, limit) if at > limit else SeedValue(seed, at, at - every)
        for seed, at in enumerate(seen, first_seed)
    ]


def test_a_few_shared_seeds_get_the_paired_t_interval():
    a, b = np.array([3.0, 3.4, 2.7, 3.2, 3.1]), np.array([2.97, 3.35, 2.68, 3.16, 3.08])
    found = ratio_over_seeds(exact(a), exact(b)[::-1])
    assert found.is_paired and found.verdict(0.005) == "better"
    assert found.interval == pytest.approx(np.exp(reference.ttest_rel(np.log(b), np.log(a)).confidence_interval()))


def test_other_seeds_get_welchs_interval():
    a, b = np.array([3.0, 3.4, 2.7]), np.array([2.97, 3.35, 2.68])
    found = ratio_over_seeds(exact(a), exact(b, first_seed=10))
    expected = reference.ttest_ind(np.log(b), np.log(a), equal_var=False).confidence_interval()
    assert not found.is_paired and found.interval == pytest.approx(np.exp(expected))


@pytest.mark.parametrize("seeds", [6, 9, 14])
def test_the_bounds_of_many_shared_seeds_are_where_wilcoxons_test_turns(seeds):
    a, b = np.random.default_rng(seeds).lognormal(0, 0.1, (2, seeds))
    low, high = ratio_over_seeds(exact(a), exact(b)).interval

    def rejects(ratio):
        return reference.wilcoxon(np.log(b / a / ratio), method="exact").pvalue <= 0.05

    assert [rejects(one) for one in (low - 1e-9, low + 1e-9, high - 1e-9, high + 1e-9)] == [True, False, False, True]


@pytest.mark.parametrize(
    ("seeds", "every", "limit", "is_paired"),
    [(2, 1, math.inf, True), (3, 20, math.inf, True), (3, 5, 100, True), (5, 5, 105, True), (8, 10, 100, False)],
)
def test_equal_recipes_are_rarely_told_apart(seeds, every, limit, is_paired):
    """The two sides validate at different distances, which must not favour either."""
    rng, errors = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        a, b = 100 * rng.lognormal(0, 0.08, (2, seeds))
        found = ratio_over_seeds(on_grid(a, every, limit), on_grid(b, 1, limit, 0 if is_paired else 100))
        errors += found.verdict(0.03) in ("better", "worse")
    assert errors <= MOST_ERRORS


@pytest.mark.parametrize(("seeds", "every"), [(3, 10), (5, 1), (5, 25), (10, 10)])
def test_the_intervals_cover_the_true_ratio_and_median(seeds, every):
    rng, missed = np.random.default_rng(1), np.zeros(2)
    for _ in range(TRIALS):
        a, b = np.array([[103], [83]]) * rng.lognormal(0, 0.05, seeds) * rng.lognormal(0, 0.03, (2, seeds))
        ratio = ratio_over_seeds(on_grid(a, every), on_grid(b, every)).interval
        middle = typical_over_seeds(on_grid(a, every)).interval
        missed += [not ratio[0] <= 83 / 103 <= ratio[1], not middle[0] <= 103 <= middle[1]]
    assert missed.max() <= MOST_ERRORS


def test_five_seeds_find_a_fifth_fewer_tokens():
    rng = np.random.default_rng(2)
    sides = np.array([[100], [80]]) * rng.lognormal(0, 0.03, (100, 2, 5))
    assert sum(ratio_over_seeds(on_grid(a, 5), on_grid(b, 5)).verdict(0.03) == "better" for a, b in sides) >= 95


def test_seeds_that_all_tie_prove_neither_sameness_nor_a_step_of_one_validation():
    for other in (100, 90):
        found = ratio_over_seeds(on_grid([100] * 5, 10), on_grid([other] * 5, 10))
        assert (found.verdict(0.03), found.is_coarse) == ("inconclusive", True)
    assert ratio_over_seeds(on_grid([100] * 5, 1), on_grid([100] * 5, 1)).verdict(0.03) == "same"


def test_misses_count_against_their_side():
    steady, lucky = on_grid([100] * 5, 2), on_grid([50, 50, 300, 300, 300], 2, limit=200)
    assert typical_over_seeds(lucky).value == math.inf
    assert ratio_over_seeds(steady, lucky).verdict(0.03) == "inconclusive"
    assert ratio_over_seeds(steady, on_grid([300] * 5, 2, limit=200)).verdict(0.03) == "worse"


OUTCOMES = st.lists(st.sampled_from([0, 10, 20, 30, 90, 100, 1000]), min_size=1, max_size=8)


@given(OUTCOMES, OUTCOMES)
def test_swapping_the_sides_mirrors_the_verdict_with_zeros_ties_and_misses(x, y):
    def values(crossings):
        return [SeedValue(one.seed, one.value, max(one.least, 0)) for one in on_grid(crossings, 10, limit=100)]

    forth, back = ratio_over_seeds(values(x), values(y)), ratio_over_seeds(values(y), values(x))
    mirrored = {"better": "worse", "worse": "better"}
    assert back.verdict(0.03) == mirrored.get(forth.verdict(0.03), forth.verdict(0.03))
    assert forth.interval is None or 0 <= forth.interval[0] <= forth.interval[1]
    assert ratio_over_seeds(values(x), values(x)).verdict(0.03) in ("same", "inconclusive")
