"""The duel's logic, on real processes that stand in for trainers."""

import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil
import pytest

from benchmarks.duel import Command, Side, SideResult, duel
from tests.tiny import ROOT
from titan.spec.errors import InputError

pytestmark = [pytest.mark.timeout(120), pytest.mark.slow]


def rank(folder, name, step_s=0.01, fate=""):
    trainer = Path(__file__).with_name("fake_trainer.py")
    return Command([sys.executable, str(trainer), str(folder), name, str(step_s), fate])


def side(folder, name, *args, **options):
    return Side([rank(folder, name, *args, **options)], folder / f"{name}.log")


def states(folder):
    """Of the fake trainers and their children that are still alive."""
    pids = {int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()}
    found = [one.info["status"] for one in psutil.process_iter(["status"]) if one.pid in pids]
    return [state for state in found if state != psutil.STATUS_ZOMBIE]


def await_that(condition):
    while not condition():
        time.sleep(0.02)


def test_an_unfinished_step_counts_in_proportion():
    assert SideResult(step_ends_s=[2, 4, 8], timed_s=5).timed_steps == 2.25
    assert SideResult(step_ends_s=[2, 4, 8], timed_s=8).timed_steps == 3


def test_one_side_runs_at_a_time_and_all_are_timed_over_one_stretch(tmp_path):
    small, large = duel([side(tmp_path, "small"), side(tmp_path, "large", fate="large")], 0.5, 2, 60)
    assert small.timed_s == large.timed_s >= 0.5
    for name, outcome in (("small", small), ("large", large)):
        assert not outcome.failure and outcome.step_ends_s[-1] >= outcome.timed_s
        running = [int(line) for line in (tmp_path / f"{name}.steps").read_text().split()]
        # A signal takes a moment to land, so a turn's first step may still see the other side.
        assert median(running[2:]) == 0
        assert len(outcome.step_ends_s) <= len(running) - 2, "the warm-up was timed"
        assert "step 1\n" in (tmp_path / f"{name}.log").read_text()
    assert large.peak_bytes[0] - small.peak_bytes[0] == pytest.approx(2**26, rel=0.1)
    await_that(lambda: not states(tmp_path))


def test_a_step_ends_when_the_last_rank_has_ended_it(tmp_path):
    ranks = [rank(tmp_path, "quick", 0.001), rank(tmp_path, "slow", 0.03)]
    (outcome,) = duel([Side(ranks, tmp_path / "log", speakers=2)], 0.3, 1, 60)
    assert 0 < len(outcome.step_ends_s) < len((tmp_path / "slow.steps").read_text().split())


def test_a_side_that_fails_drops_out_with_its_cause(tmp_path):
    sides = [side(tmp_path, "sound"), side(tmp_path, "early", fate="fails at 1")]
    sound, early, late = duel([*sides, side(tmp_path, "late", 0.2, "fails at 2")], 0.3, 1, 60)
    assert not sound.failure and sound.timed_steps > 0
    assert early.failure == late.failure == "exit code 1: ValueError: as planned"
    await_that(lambda: not states(tmp_path))


@pytest.mark.parametrize("step", [1, 2])
def test_a_side_that_hangs_is_ended(tmp_path, step):
    (outcome,) = duel([side(tmp_path, "stuck", fate=f"hangs at {step}")], 0.3, 1, 0.5)
    assert outcome.failure == "timed out after 0.5 s"
    await_that(lambda: not states(tmp_path))


def test_a_command_that_cannot_start_is_named(tmp_path):
    with pytest.raises(InputError, match="/no/such/python"):
        duel([side(tmp_path, "first"), Side([Command(["/no/such/python"])], tmp_path / "log")], 1, 1, 60)
    await_that(lambda: not states(tmp_path))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_paused_process_outlives_a_duel_that_is_killed(tmp_path, number):
    code = (
        "import sys, pathlib; from tests.bench.test_duel import duel, side;"
        "duel([side(pathlib.Path(sys.argv[1]), name) for name in 'ab'], 600, 1, 600)"
    )
    # Under nohup the kernel's own SIGHUP to orphaned, paused processes does not end them.
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(["nohup", sys.executable, "-c", code, tmp_path], cwd=ROOT, **quiet) as referee:
        try:
            await_that(lambda: len(found := states(tmp_path)) == 4 and psutil.STATUS_STOPPED in found)
        finally:
            referee.send_signal(number)
    await_that(lambda: not states(tmp_path))
