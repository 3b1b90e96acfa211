"""Short runs of the seeded simulations. `scripts/check_method.py simulate` runs 2,000 trials of each."""

import pytest

from scripts.check_method import advice_rates, bisect_rates, comparison_rate, history_rates

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("repeats", "trials"), [(10, 600), (None, 150)])
def test_identical_code_rarely_raises_an_alarm(repeats, trials):
    assert comparison_rate(trials, repeats) <= 0.05


@pytest.mark.parametrize(("outliers", "least"), [(0, 0.85), (0.05, 0.65)])
def test_ten_launches_find_a_slowdown_of_five_percent(outliers, least):
    assert comparison_rate(300, 10, 0.05, outliers) >= least


@pytest.mark.parametrize("kind", ["clean", "outliers", "coin", "sticky"])
def test_history_finds_shifts_and_nothing_else(kind):
    alarms, flapping = history_rates(300, kind)
    assert alarms <= 0.05
    assert flapping >= 0.9 if kind in ("coin", "sticky") else flapping <= 0.05
    assert min(history_rates(150, kind, shift)[0] for shift in (0.05, 0.1)) >= 0.9


def test_bisect_names_a_ten_percent_culprit():
    assert bisect_rates(200, 0.1)[0] >= 0.95


@pytest.mark.parametrize("metrics", [1, 10])
def test_the_advised_launches_decide_and_half_of_them_often_do_not(metrics):
    in_full, by_half, _ = advice_rates(200 // metrics + 40, 5, metrics)
    assert in_full >= 0.8 and by_half <= 0.85
