import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bench.records import WPS, titan, titan_json, write_runs, write_torchbench
from titan.results.changes import find_changes


def noisy(levels, seed=0):
    return (np.array(levels) * np.random.default_rng(seed).lognormal(0, 0.01, len(levels))).tolist()


@pytest.mark.parametrize(
    ("levels", "starts", "flapping"),
    [
        ([1] * 50, [], False),
        ([1] * 20 + [1.2] * 15 + [1] * 15, [20, 35], False),
        ([1] * 15 + [1.1] * 15 + [1.21] * 10 + [1.33] * 10, [15, 30, 40], False),
        ([1] * 6 + [2] * 6, [6], False),
        ([1] * 20 + [3] * 2 + [1] * 27 + [3], [], False),
        ([1, 1.6] * 25, [], True),
        ([1, 1.6] * 15 + [1.1, 1.76] * 10, [30], True),
        (([1] * 100 + [1.5] * 100) * 2, [100, 200, 300], False),
        ([1] * 3000 + [1.1] * 10 + [1] * 3000, [3000, 3010], False),
    ],
    ids=["flat", "undone", "stairs", "short", "spikes", "flap", "flap and shift", "long stays", "needle"],
)
@pytest.mark.parametrize("noise", [noisy, list])
def test_changes_planted_in_a_series_are_found(levels, starts, flapping, noise):
    found = find_changes(noise(levels))
    assert [change.index for change in found.changes] == starts
    assert (found.flap_ratio is not None) == flapping


@given(st.lists(st.sampled_from([1, 1.01, 1.5, 2, 1e-9]) | st.floats(1e-6, 1e9), min_size=1, max_size=60))
def test_any_series_gives_finite_findings(values):
    found = find_changes(values)
    assert len(found.levels) == len(values) and np.isfinite(found.levels).all()
    assert all(0 < change.index < len(values) and 0 < change.ratio < math.inf for change in found.changes)


def test_a_drift_in_steps_below_the_minimum_is_not_reported():
    creep = [100.0] * 10 + [102.0] * 30 + [103.5] * 10
    assert find_changes(creep).changes == []
    assert [(change.index, round(change.ratio, 3)) for change in find_changes(creep, 0.01).changes] == [
        (10, 1.02),
        (40, 1.015),
    ]


@given(st.lists(st.tuples(st.floats(1, 1.08), st.integers(3, 30)), min_size=2, max_size=6), st.floats(0.01, 0.05))
def test_no_change_below_the_minimum_is_reported(stays, least):
    changes = find_changes([level for level, points in stays for _ in range(points)], least).changes
    assert all(max(change.ratio, 1 / change.ratio) >= 1 + least - 1e-12 for change in changes)


def test_a_torchbench_history_may_lack_a_metric_in_some_files(tmp_path, capsys):
    slower = noisy([1] * 30 + [1.1] * 20)
    slower[3], slower[4] = math.nan, None
    folder = write_torchbench(tmp_path / "h", {"@team": slower, "flaps": noisy([1, 1, 1.5, 1.5, 1.5] * 10)})
    code, result = titan_json(capsys, "history", folder, "--out", tmp_path / "h.md")
    (change,) = result["metrics"]["@team"]["changes"]
    assert (code, change["index"], change["worse"]) == (3, 30, True)
    assert change["ratio"] == pytest.approx(1.1, abs=0.01)
    assert result["metrics"]["flaps"]["flapping"] and not result["metrics"]["flaps"]["changes"]
    assert "metrics-20260101000300.json" in result["problems"][0]
    summary = titan(capsys, "history", folder)[1]
    assert "| `@team` |" in summary and "c29 -> c30" in summary and "suspicion" in summary and "![" not in summary
    assert "(h-plots/history-1.svg)" in (tmp_path / "h.md").read_text()
    assert (tmp_path / "h-plots/history-1.svg").exists()


def test_a_sweep_is_one_point_and_time_gives_the_order(tmp_path, capsys):
    for day in reversed(range(20)):
        rates = noisy([100 if day < 12 else 80] * 3, day)
        write_runs(tmp_path, rates, sweep=f"s{day}", started_at=f"2026-01-{day + 1:02}T00:00:00+00:00")
    found = titan_json(capsys, "history", tmp_path)[1]["metrics"][WPS]
    assert found["points"] == 20
    assert [(change["index"], change["worse"]) for change in found["changes"]] == [(12, True)]


def test_a_named_case_is_followed_across_an_edit_of_its_config(tmp_path, capsys):
    write_runs(tmp_path, [100] * 10, case="8B")
    write_runs(tmp_path, [80] * 10, case="8B", config__training__loss_chunks=2)
    assert "training.loss_chunks: 8 -> 2" in titan(capsys, "history", tmp_path)[1]


def test_another_gpu_starts_another_series(tmp_path, capsys):
    write_runs(tmp_path, [100] * 12)
    write_runs(tmp_path, [50] * 12, environment__device_name="A100")
    metrics = titan_json(capsys, "history", tmp_path, "--metric", WPS)[1]["metrics"]
    assert [(one["points"], one["changes"]) for one in metrics.values()] == [(12, [])] * 2


def test_a_change_too_new_to_judge_is_mentioned(tmp_path, capsys):
    write_runs(tmp_path, noisy([100] * 20 + [70] * 2))
    assert "Newest point is off its level" in titan(capsys, "history", tmp_path)[1]
