"""`titan mlperf` on sets of runs, against the summarizer and the convergence checker of `mlperf-logging`."""

import logging
import shutil

import pytest
from mlperf_logging.rcp_checker import rcp_checker
from mlperf_logging.result_summarizer.result_summarizer import _compute_strong_score_standalone

from tests.bench.records import titan, titan_json
from tests.mlperf.records import INTERVAL, write_run
from titan.spec.progress import LaunchProgress
from titan.spec.record import read_record

SECONDS = [6100.0, 5900.5, 7000.0, 6300.25, 5000.0, 6050.0, 6200.0, 6400.0, 5950.0, 6010.0]
# The validations that each run needs. At a batch of 32, the reference needs 14.56 on average.
USUAL, A_LITTLE_FASTER, TOO_FAST = [15] * 10, [14] * 5 + [15] * 5, [13] * 10


def write_runs(root, validations, misses=(), overrides=()):
    """A run that misses is given the shortest time, so that it would show if that time counted."""
    return [
        write_run(root, seed, count, 900.0 if seed in misses else SECONDS[seed], seed not in misses, overrides)
        for seed, count in enumerate(validations)
    ]


def official(folders, results):
    """Returns whether the package passes the logs' convergence, and its score in seconds."""
    results.mkdir()
    for number, folder in enumerate(folders):
        shutil.copy(folder / "mlperf.log", results / f"result_{number}.txt")
    converges = rcp_checker.check_directory(
        str(results), "training", "6.1.0", False, False, rcp_pass="pruned_rcps", set_scaling=True
    )[0]
    minutes = _compute_strong_score_standalone("llama31_8b", "system", False, str(results), "training", "6.1.0")[0]
    return converges, minutes and 60 * minutes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("validations", "misses", "batch", "is_normalized"),
    [
        (A_LITTLE_FASTER, (), 32, True),
        (USUAL, (3,), 32, False),
        pytest.param(USUAL, (), 32, False, marks=pytest.mark.thorough),
        pytest.param([17] * 10, (), 48, False, marks=pytest.mark.thorough),  # between two reference points
    ],
)
def test_the_score_is_that_of_the_official_summarizer(tmp_path, capsys, validations, misses, batch, is_normalized):
    folders = write_runs(tmp_path / "runs", validations, misses, {"training.global_batch_size": batch})
    code, result = titan_json(capsys, "mlperf", tmp_path / "runs")
    assert (code, result["verdict"], len(result["runs"])) == (0, "pass", 10)
    assert official(folders, tmp_path / "results") == (True, pytest.approx(result["score_s"], rel=1e-9))
    assert (result["score_s"] > result["mean_time_s"]) == (result["normalization"] > 1) == is_normalized
    ratio = result["reference_sequences"] / result["mean_sequences"]
    assert result["normalization"] == pytest.approx(max(ratio, 1))


def test_converging_too_fast_fails_and_the_command_leaves_nothing_behind(tmp_path, capsys, monkeypatch):
    folders = write_runs(tmp_path, TOO_FAST)
    before = set(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])
        code, out, err = titan(capsys, "mlperf", ".")
        assert logging.getLogger().handlers == []
    assert (code, err) == (1, "") and set(tmp_path.rglob("*")) == before
    assert f"converge in {13 * INTERVAL:,} sequences, significantly faster" in out
    assert "Unofficial" in out and "no score" in out
    assert not official(folders, tmp_path / "results")[0]


@pytest.mark.parametrize("runs", [3, pytest.param(10, marks=pytest.mark.thorough)])
def test_two_misses_give_no_score(tmp_path, capsys, runs):
    folders = write_runs(tmp_path / "runs", USUAL[:runs], misses=(0, 1))
    code, result = titan_json(capsys, "mlperf", tmp_path / "runs")
    assert (code, result["score_s"], result["mean_time_s"]) == (1, None, None)
    assert result["failures"] == ["2 runs missed the target, and MLPerf allows one"]
    assert official(folders, tmp_path / "results") == (False, None)


def test_a_killed_run_without_a_log_counts_as_the_slowest_and_a_live_one_is_waited_for(tmp_path, capsys):
    killed = write_runs(tmp_path, USUAL)[4]
    read_record(killed).model_copy(update={"status": "running", "windows": []}).write(killed / "run.json")
    (killed / "mlperf.log").unlink()
    code, result = titan_json(capsys, "mlperf", tmp_path)
    assert code == 0 and result["score_s"] == pytest.approx((sum(SECONDS) - 5000 - 5900.5) / 8)

    progress = LaunchProgress(**dict(LaunchProgress.now()), began_at=0)
    (killed / "progress.json").write_text(progress.model_dump_json())
    code, result = titan_json(capsys, "mlperf", killed)
    assert (code, result["runs"][0]["outcome"]) == (3, "running")


@pytest.mark.thorough
@pytest.mark.parametrize("batch", [8, 256])
def test_a_batch_without_a_reference_point_is_undecided(tmp_path, capsys, batch):
    write_runs(tmp_path, [3] * 10, overrides={"training.global_batch_size": batch})
    code, result = titan_json(capsys, "mlperf", tmp_path)
    assert (code, result["score_s"]) == (3, None) and f"global batch of {batch}" in result["undecided"][0]


def test_too_few_runs_are_undecided_and_a_copy_is_not_another_run(tmp_path, capsys):
    write_runs(tmp_path / "a", [2, 2])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    code, result = titan_json(capsys, "mlperf", tmp_path, tmp_path / "a")
    assert (code, len(result["runs"]), result["failures"], result["score_s"]) == (3, 2, [], None)
    assert "Unofficial" in result["notice"]


def test_a_miss_that_a_sweep_has_set_aside_still_counts(tmp_path, capsys):
    (tmp_path / "sweep.json").write_text("{}")
    write_run(tmp_path / ".set-aside", 1, 2, reaches=False)
    write_run(tmp_path, 1, 2)
    code, result = titan_json(capsys, "mlperf", tmp_path)
    assert (code, result["failures"]) == (3, [])
    assert [run["outcome"] for run in result["runs"]] == ["missed", "reached"]


def test_a_repeated_seed_fails(tmp_path, capsys):
    for seed in (1, 2, 1):
        write_run(tmp_path, seed, 2)
    code, result = titan_json(capsys, "mlperf", tmp_path)
    assert (code, result["failures"]) == (1, ["runs 1, 3 have debug.seed=1, and each run needs its own"])
