"""Where a launch's time went."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.jobs import train
from titan.metrics.goodput import CAUSES, account
from titan.metrics.meter import PROFILED, STEADY, WARMUP

SECONDS = st.floats(0, 1e4)


def test_goodput_matches_a_calculation_by_hand():
    seconds = {"startup": 10, "restore": 5, WARMUP: 12, STEADY: 28, PROFILED: 3, "checkpoint": 6}
    found = account(65, seconds, {WARMUP: 2, STEADY: 10, PROFILED: 1}, {"data": 3, "straggler": 5}, redo=4)
    # A step takes 2 s without waits, and 9 of the 13 are new.
    lost = {"startup": 10, "restore": 5, WARMUP: 8, "data": 3, "straggler": 5, "checkpoint": 6, PROFILED: 1}
    assert found.pop("lost_s") == pytest.approx(dict.fromkeys(CAUSES, 0) | lost | {"redone": 8, "other": 1})
    assert found == pytest.approx({"total_s": 65, "productive_s": 18, "fraction": 18 / 65})


@given(
    st.dictionaries(st.sampled_from([STEADY, WARMUP, PROFILED, "startup", "validation", "other"]), SECONDS),
    st.dictionaries(st.sampled_from([STEADY, WARMUP, PROFILED]), st.integers(0, 99)),
    st.dictionaries(st.sampled_from(["data", "straggler"]), SECONDS),
    st.integers(0, 300),
)
def test_the_parts_add_up_to_the_whole_and_none_is_negative(seconds, steps, waits_s, redo):
    found = account(total := sum(seconds.values()) + 1, seconds, steps, waits_s, redo)
    parts = [found["productive_s"], *found["lost_s"].values()]
    assert sum(parts) == pytest.approx(total) and min(parts) >= 0 and tuple(found["lost_s"]) == CAUSES


@pytest.mark.slow
def test_a_resumed_launch_loses_its_restore_and_the_steps_that_it_repeats(tmp_path, capsys):
    first = train(tmp_path, {"training.steps": 6, "validation.enable": True, "validation.steps": 1})["summary"]
    spent = {cause for cause, seconds in first["goodput"]["lost_s"].items() if seconds}
    assert spent - {WARMUP} == {"startup", "data", "checkpoint", "validation", "other"}
    assert first["goodput"]["lost_s"]["checkpoint"] > first["excluded_s"]["checkpoint"]  # the last save too
    assert f"goodput {first['goodput']['fraction']:.1%} of " in capsys.readouterr().out

    again = train(tmp_path, {"training.steps": 7, "checkpoint.load_step": 3})["summary"]["goodput"]
    assert again["lost_s"]["restore"] > 0
    assert again["lost_s"]["redone"] == pytest.approx(3 * again["productive_s"])  # steps 4 to 6, beside step 7
    assert again["productive_s"] + sum(again["lost_s"].values()) == pytest.approx(again["total_s"])
    assert train(tmp_path)["summary"]["goodput"]["lost_s"]["redone"] == 0
