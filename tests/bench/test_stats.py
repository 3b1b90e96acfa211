import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as reference

from titan.results import stats

samples = st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=12)


@pytest.mark.parametrize(("n", "m", "alpha"), [(5, 5, 0.025), (10, 10, 0.005), (7, 19, 0.05), (2, 40, 0.05)])
def test_the_interval_holds_the_shifts_that_mann_whitney_accepts(n, m, alpha):
    rng = np.random.default_rng(n)
    a, b = rng.lognormal(0, 0.1, n), rng.lognormal(0.1, 0.1, m)
    low, high = stats.ratio(a, b, alpha).interval

    def rejected(shift):
        return reference.mannwhitneyu(a * shift, b, method="exact").pvalue <= alpha

    nudge = 1 + 1e-9
    assert [rejected(x) for x in (low / nudge, low * nudge, high / nudge, high * nudge)] == [True, False, False, True]


def test_few_launches_get_welchs_interval():
    a, b = [100, 103, 98], [90, 91, 87, 95]
    expected = reference.ttest_ind(np.log(b), np.log(a), equal_var=False).confidence_interval(0.99)
    assert stats.ratio(a, b, 0.01).interval == pytest.approx(np.exp(expected))


def test_many_launches_give_the_same_answer_without_listing_the_pairs():
    rng = np.random.default_rng(0)
    a, b = rng.lognormal(0, 0.1, 400), rng.lognormal(0.05, 0.1, 300)
    change = stats.ratio(a, b)
    assert change.value == pytest.approx(np.median(np.divide.outer(b, a)))
    for bound in change.interval:
        assert reference.mannwhitneyu(a * bound, b).pvalue == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize("n", [6, 9, 30])
def test_the_median_has_the_interval_of_the_sign_test(n):
    values = np.random.default_rng(n).lognormal(0, 1, n)
    assert stats.typical(values).interval == tuple(reference.quantile_test(values).confidence_interval(0.95))


def test_the_median_of_three_has_students_interval():
    expected = reference.ttest_1samp(np.log([9, 10, 12]), 0).confidence_interval()
    assert stats.typical([9, 10, 12]) == stats.Estimate(10, pytest.approx(tuple(np.exp(expected))))


@given(samples, samples)
def test_swapping_the_sides_inverts_the_ratio(a, b):
    forward, backward = stats.ratio(a, b), stats.ratio(b, a)
    assert forward.interval[0] <= forward.value <= forward.interval[1]
    assert forward.value * backward.value == pytest.approx(1)
    assert forward.interval[0] * backward.interval[1] == pytest.approx(1)


@given(samples)
def test_samples_never_differ_from_themselves(a):
    assert stats.verdict(stats.ratio(a, a), True) in ("same", "inconclusive")


def test_paired_rounds_cancel_the_drift_of_a_machine():
    rng = np.random.default_rng(0)
    machine = rng.lognormal(0, 0.5, 13)
    a, b = machine * rng.lognormal(0, 0.02, 13), machine * rng.lognormal(0.1, 0.02, 13)
    assert stats.verdict(stats.ratio(a, b), False) == "inconclusive"
    change = stats.ratio_in_turns(a, b, 0.05)
    assert stats.verdict(change, False) == "worse"
    (low, high), nudge = change.interval, 1 + 1e-9
    shifts = (low / nudge, low * nudge, high / nudge, high * nudge)
    assert [reference.wilcoxon(np.log(b / a / x)).pvalue <= 0.025 for x in shifts] == [True, False, False, True]


def test_the_advised_repeats_usually_settle_the_question():
    rng, settled = np.random.default_rng(0), []
    for _ in range(300):
        a, b = rng.lognormal(0, 0.04, 3000), rng.lognormal(0.04, 0.04, 3000)
        if stats.verdict(stats.ratio(a[:8], b[:8]), True) == "inconclusive":
            n = 8 + stats.more_repeats(a[:8], b[:8], 0.05, 0.03)
            settled.append(stats.verdict(stats.ratio(a[:n], b[:n]), True) != "inconclusive")
    assert len(settled) > 100 and np.mean(settled) > 0.7


@given(st.integers(2, 500))
def test_the_repeat_counts_of_the_interim_tests_rise_to_the_limit(limit):
    counts = stats.looks(limit)
    assert counts == sorted(set(counts)) and counts[-1] == limit
