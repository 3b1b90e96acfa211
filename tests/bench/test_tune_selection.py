"""The choices of `titan tune`, on simulated launches whose true speeds are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.check_method import tune_rates
from titan.spec.layout import Layout
from titan.tune.results import Entry, Sample
from titan.tune.selection import Disqualified, select_winner

LAYOUT = Layout(1, 1, 1, 1, 1, 1, 1, 8)


def run(speeds, top=3, lives=None):
    """The first speed is that of the current settings. An entry runs out of memory after its number of `lives`."""
    entries, order = [Entry(str(index), {}, LAYOUT, "none") for index in range(len(speeds))], []
    rng = np.random.default_rng(0)

    def measure(entry):
        order.append(index := int(entry.name))
        if order.count(index) > (lives or {}).get(index, 99):
            raise Disqualified("oom", "out of memory")
        return Sample(speed := speeds[index] * rng.lognormal(0, 0.002), speed * 1.02, 1)

    return select_winner(entries[0], entries[1:], top, measure, 8), order


def test_slow_candidates_are_dropped_early_and_the_others_alternate():
    tuning, order = run([100, 50, 130, 115, 500])
    assert order == [0, 1, 2, 3, 3, 2, 0, 2, 2, 0, 0, 2]
    assert [entry.status for entry in tuning.challengers] == ["dropped", "measured", "dropped"]
    assert tuning.winner.name == "2" and tuning.gain.interval[0] < 1.3 < tuning.gain.interval[1]


@pytest.mark.parametrize(
    ("lives", "winner", "has_gain"),
    [
        ({1: 0, 2: 0}, "4", True),
        ({1: 2}, "2", True),
        ({0: 0}, "1", False),
        ({0: 2}, "0", False),
        (dict.fromkeys([1, 2, 3, 4], 0), "0", False),
        (dict.fromkeys(range(5), 0), None, False),
    ],
    ids=["reserves", "the leader fails late", "current never runs", "current fails late", "only current", "nothing"],
)
def test_a_candidate_that_does_not_run_is_replaced_by_the_next(lives, winner, has_gain):
    tuning, _ = run([100, 300, 150, 120, 140], top=2, lives=lives)
    assert (tuning.winner and tuning.winner.name, tuning.gain is not None) == (winner, has_gain)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([50, 100, 101, 130, 200]), min_size=1, max_size=6), st.sets(st.integers(1, 5)))
def test_the_winner_is_the_fastest_that_runs_unless_the_gain_is_slight(speeds, broken):
    tuning, _ = run(speeds, top=5, lives=dict.fromkeys(broken, 0))
    best = max(speed for index, speed in enumerate(speeds) if index not in broken)
    if best < 1.03 * speeds[0]:
        assert tuning.winner is tuning.current
    else:
        assert speeds[int(tuning.winner.name)] == pytest.approx(best, rel=0.011)


def test_the_luckiest_of_many_equal_candidates_is_not_reported_as_a_gain():
    claimed, covered, mean_ratio = tune_rates(200, gain=0)
    assert claimed <= 0.05 and covered >= 0.93 and mean_ratio == pytest.approx(1, abs=0.015)
    assert tune_rates(100, gain=0.2)[0] >= 0.9
