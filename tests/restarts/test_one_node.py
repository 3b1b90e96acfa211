"""`titan train --max-restarts` on one node, with real ranks that fail."""

import json
import os
import subprocess
import sys

import pytest

from tests.custom.models import own
from tests.processes import run_forked, started, survivors_of_killing, wait_until
from tests.tiny import ROOT, TINY, flags
from titan.cli.main import main

JOB = TINY | own("dropout") | {"model.name": "tests.restarts.faulty:build", "metrics.peak_tflops": 1}
JOB |= {"training.steps": 20, "checkpoint.enable": True, "checkpoint.interval": 3, "comm.train_timeout_seconds": 3}


def train(folder, faults, *options):
    words = [sys.executable, "-m", "titan", "train", *flags(JOB | {"job.dump_folder": folder}), *options]
    shell = ["sh", "-c", 'LAUNCHER=$$ exec "$@"', "sh"]
    return subprocess.run(
        [*shell, *words], env=os.environ | {"FAULTS": faults}, cwd=ROOT, capture_output=True, text=True
    )


def status(folder, capsys):
    assert main(["status", folder, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def losses(folder):
    lines = [line for log in folder.glob("runs/*/metrics.jsonl") for line in log.read_text().splitlines()]
    return {(row["step"], row["loss"]) for row in map(json.loads, lines)}


@pytest.mark.slow
def test_after_each_kind_of_failure_the_curve_is_that_of_an_unbroken_run(tmp_path, capsys):
    faults = "kill:1:2 error:0:5 exit:1:8 freeze:1:11 kill:0:14 profile:1:17"
    broken = train(tmp_path / "broken", faults, "--nproc=2", "--max-restarts=5")
    assert broken.returncode == 0, broken.stderr
    assert len(list(tmp_path.glob("broken/profile_traces/iteration_18/*"))) == 2
    whole = run_forked("-m", "titan", "train", *flags(JOB | {"job.dump_folder": tmp_path / "whole"}), "--nproc=2")
    assert whole.returncode == 0, whole.stderr
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    run = status(tmp_path / "broken", capsys)
    assert (run["state"], run["step"], run["kwh"]) == ("finished", 20, None)
    blamed = [(failure["kind"], failure["ranks"]) for failure in run["failures"]]
    assert blamed == [("rank_died", [1]), ("error", [0]), ("rank_died", [1]), ("hang", [1]), ("rank_died", [0])]
    assert [launch["first_step"] for launch in run["launches"]] == [1, 1, 4, 7, 10, 13]
    assert [launch["kept_steps"] for launch in run["launches"]] == [0, 3, 3, 3, 3, 8]
    assert sum(run["lost_s"].values()) == pytest.approx(run["total_s"] * (1 - run["goodput"]))
    assert run["lost_s"]["failure"] > 3  # the hang
    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("broken/runs/*/run.json"))]
    assert len({record["summary"]["clock_began_at"] for record in records}) == 1  # also before the first checkpoint
    start_up_s = run["total_s"] - records[-1]["windows"][-1]["elapsed_s"]
    assert 0 < start_up_s < run["lost_s"]["startup"] + run["lost_s"]["other"] + run["lost_s"]["checkpoint"]
    assert main(["report", tmp_path / "broken"]) == 0
    said = capsys.readouterr().out
    assert "Finished at step 20 of 20, with 6 launches and 5 failures." in said and "not a result" not in said


@pytest.mark.slow
@pytest.mark.gpu
def test_a_failure_that_repeats_at_its_step_is_tried_only_twice(tmp_path, capsys, device):
    patient = "--comm.train_timeout_seconds=300"
    ended = train(tmp_path, "kill:0:5:always", "--max-restarts=9", f"--job.device={device}", patient)
    assert ended.returncode == 1 and "not restarted, because 2 launches in a row failed at step 5" in ended.stderr
    run = status(tmp_path, capsys)
    assert (run["state"], len(run["launches"]), run["failures"][0]["signal"]) == ("failed", 2, 9)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_signal_saves_and_stops_and_a_killed_fork_server_is_replaced(tmp_path, capsys):
    assert (
        train(tmp_path, "kill_server:0:2 stop:1:4", "--nproc=2", "--max-restarts=9", "--training.steps=9999").returncode
        == 143
    )
    run = status(tmp_path, capsys)
    assert (run["state"], len(run["launches"]), len(run["failures"])) == ("stopped", 2, 1)
    assert (tmp_path / f"checkpoint/step-{run['step']}").is_dir()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_killed_launcher_leaves_no_process_and_its_run_shows_as_failed(tmp_path, capsys):
    words = flags(JOB | {"job.dump_folder": tmp_path, "training.steps": 9999})
    with started(sys.executable, "-m", "titan", "train", *words, "--nproc=2", "--max-restarts=1", cwd=ROOT) as launcher:
        wait_until(lambda: (tmp_path / "checkpoint/step-6").exists(), launcher)
        assert status(tmp_path, capsys)["state"] == "running"
        assert survivors_of_killing(launcher) == []
    run = status(tmp_path, capsys)
    assert (run["state"], run["failures"][0]["kind"]) == ("failed", "node_lost") and run["goodput"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-restarts=1", "--max-restarts needs checkpoints to go on from; add --checkpoint.enable"),
        ("--nnodes=1:2 --rdzv-endpoint=127.0.0.1:1", "--nnodes MIN:MAX needs checkpoints"),
        ("--nnodes=1:2 --checkpoint.enable", "needs --rdzv-endpoint"),
        ("--nnodes=3:2", "or MIN:MAX as in 3:4"),
        ("--nnodes=1:2:3", "should be a whole number"),
        ("--max-restarts=-1", "should be a whole number, at least 0"),
        ("--max-restarts=1 --checkpoint.enable --comm.mode=fake_tensors", "only simulates a job"),
        ("--max-restarts=1 --checkpoint.enable --training.dataset_path=missing.txt", "missing.txt"),
        ("--nnodes=3:4 --rdzv-endpoint=127.0.0.1:1 --checkpoint.enable", "such as a multiple of 12"),
    ],
)
def test_bad_input_is_refused_before_any_launch(tmp_path, capsys, words, message):
    assert main(["train", *flags(TINY | {"job.dump_folder": tmp_path}), *words.split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()
