"""The account of a whole run, against timelines whose figures are known, and the advice on how often to save."""

import json
import random
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from titan.cli.main import main
from titan.metrics.goodput import account
from titan.results.whole_run import read_whole_run
from titan.spec.failure import Failure, stopped_by
from titan.spec.progress import LAUNCHERS_FOLDER, Heartbeat, LaunchProgress
from titan.spec.record import RunRecord
from titan.spec.save_interval import SaveAdvice

KILLED = Failure("rank_died", "rank 3 on <b>node1</b> was killed", ranks=[3], hosts=["<b>node1</b>"])
STARTUP_S, STEP_S, SAVE_S, DYING_S = 20, 2, 5, 7


def iso(seconds):
    return datetime.fromtimestamp(1.7e9 + seconds, UTC).isoformat()


def launch(folder, began, first, last, failure=None, command="job", finishes=True, joules=None):
    """Writes a launch of 8 ranks that saves every 10 steps. Returns when it ended."""
    steps, saves = last - first + 1, last // 10 - (first - 1) // 10
    seconds = {"startup": STARTUP_S, "steady": STEP_S * steps, "checkpoint": SAVE_S * saves}
    ended = began + sum(seconds.values()) + DYING_S * (failure is KILLED)
    record = RunRecord(id=f"{began:08.0f}", started_at=iso(began + 3), command=[command], environment={"world_size": 8})
    record.config = {"checkpoint": {"enable": True, "folder": "checkpoint"}, "training": {"steps": 100}}
    record.applied = {"first_step": first, "resumed_from": f"step-{first - 1}" if first > 1 else None}
    if finishes:
        record.fail(failure) if failure else record.finish("ok")
        record.finished_at = iso(ended)
    record.write(folder / "runs" / record.id / "run.json")
    progress = LaunchProgress(
        **{"machine": "gone", "pid": 1, "process_ticks": 0, "began_at": 1.7e9 + began, "alive_at": 1.7e9 + ended},
        **{"first_step": first, "step": last, "saved_step": max(last // 10 * 10, first - 1), "saves": saves},
        goodput=account(sum(seconds.values()), seconds, {"steady": steps}, {}, redo=min(steps, 2)),
        joules=joules,
        joules_over_s=(ended - began) / 2 if joules else 0,
    )
    (folder / "runs" / record.id / "progress.json").write_text(progress.model_dump_json())
    return ended


def test_every_second_of_a_run_has_one_cause(tmp_path, capsys):
    ended = launch(tmp_path, 0, 1, 24, KILLED, joules=3.6e6)  # 85 s
    ended = launch(tmp_path, ended + 100, 21, 40, stopped_by(15), joules=7.2e6)  # 70 s
    launch(tmp_path, ended + 1000, 41, 100, joules=3.6e6)  # 170 s
    launch(tmp_path, 10**6, 101, 100)  # the command is repeated, and has nothing to do
    assert main(["status", tmp_path, "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    lost = {"startup": 60, "checkpoint": 50, "redone": 8, "failure": 7, "between_launches": 1100}
    assert {cause: seconds for cause, seconds in run["lost_s"].items() if seconds > 1e-6} == pytest.approx(lost)
    assert (run["state"], run["step"], len(run["launches"])) == ("finished", 100, 3)
    assert [(one["kind"], one["ranks"], one["after_step"]) for one in run["failures"]] == [("rank_died", [3], 24)]
    figures = [run[key] for key in ("total_s", "goodput", "device_hours", "kwh", "kwh_share")]
    assert figures == pytest.approx([1425, 200 / 1425, 325 * 8 / 3600, 4, 0.5])
    assert main(["report", tmp_path, "--out", tmp_path / "report.html"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "Goodput 14.0% of 23.8 min" in page and "&lt;b&gt;node1" in page and "<b>" not in page


@given(st.lists(st.tuples(st.integers(0, 35), st.integers(0, 500), st.booleans()), min_size=1, max_size=8))
def test_each_step_counts_once_whatever_fails_when(tmp_path_factory, launches):
    folder, began, saved = tmp_path_factory.mktemp("run"), 0, 0
    for steps, pause, finishes in launches:
        ended = launch(folder, began, saved + 1, saved + steps, KILLED, finishes=finishes)
        began, saved = ended + pause, (saved + steps) // 10 * 10
    run = read_whole_run(folder)
    assert (run.state, len(run.failed)) == ("failed", len(launches))
    assert (run.total_s, run.productive_s) == pytest.approx((ended, STEP_S * saved), abs=1e-3)


def test_an_earlier_run_in_the_folder_is_left_out_but_a_first_try_is_not(tmp_path):
    ended = launch(tmp_path, 0, 1, 100)
    ended = launch(tmp_path, ended, 1, 4, KILLED, command="another job")
    ended = launch(tmp_path, ended, 1, 5, KILLED)
    launch(tmp_path, ended, 1, 100)
    assert [one.step for one in read_whole_run(tmp_path).launches] == [5, 100]


def test_a_waiting_launcher_shows_and_a_damaged_launch_does_not_hide_the_others(tmp_path, capsys):
    launch(tmp_path, launch(tmp_path, 0, 1, 15, KILLED), 11, 25, KILLED)
    (tmp_path / LAUNCHERS_FOLDER).mkdir()
    (tmp_path / LAUNCHERS_FOLDER / "one").write_text(Heartbeat.now().model_dump_json())
    (tmp_path / "runs/00000000/run.json").write_text("{")
    assert main(["status", tmp_path]) == 0
    said = capsys.readouterr()
    assert "Restarting at step 25 of 100" in said.out and "a launch is left out" in said.err
    assert main(["status", tmp_path / "runs"]) == 2


def test_the_advised_interval_is_the_best_in_a_simulation():
    advice, chance = SaveAdvice(mtbf_s=3600, save_s=60, restart_s=200), random.Random(0)
    lives = [chance.expovariate(1 / advice.mtbf_s) for _ in range(100_000)]

    def simulated(interval):
        return sum(max(life - advice.restart_s, 0) // (interval + advice.save_s) * interval for life in lives) / sum(
            lives
        )

    best = advice.interval_s
    assert advice.goodput_at(best) == pytest.approx(simulated(best), abs=0.002)
    assert simulated(best) > max(simulated(0.8 * best), simulated(1.25 * best))


def test_the_plan_advises_from_the_failure_rate_and_names_its_assumptions(capsys):
    words = ["plan", "--config=llama_8b", "--gpus=1024", "--device=h100", "--as-is", "--json"]
    assert main([*words, "--mtbf-hours=8", "--save-seconds=2"]) == 0
    advice = json.loads(capsys.readouterr().out)["save_advice"]
    assert advice["interval_minutes"] * 60 == pytest.approx((2 * 2 * 8 * 3600) ** 0.5, rel=0.01)  # Young's formula
    assert advice["assumptions"] == ["the restart's time (--restart-seconds)"]


def test_a_run_whose_checkpoints_were_deleted_is_not_part_of_the_next(tmp_path):
    launch(tmp_path, launch(tmp_path, 0, 1, 20, stopped_by(15)), 1, 100)
    assert len(read_whole_run(tmp_path).launches) == 1


def test_steps_that_only_the_log_shows_count_as_redone(tmp_path):
    launch(tmp_path, 0, 1, 20, KILLED)
    (tmp_path / "runs/00000000/metrics.jsonl").write_text('{"step": 23, "loss": 1}\n{"step": 24, "lo')
    run = read_whole_run(tmp_path)
    assert (run.step, run.lost_s["redone"], run.lost_s["failure"]) == pytest.approx((23, 6, 1))
