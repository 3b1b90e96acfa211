"""The log of real runs of the preset, with a narrow model and short sequences. scripts/mlperf_trial.py has long ones."""

import logging
import os
import signal
import sys

import pytest
from mlperf_logging.compliance_checker import mlp_compliance

from scripts.mlperf_trial import NARROW_MODEL, write_data
from tests.bench.records import titan, titan_json
from tests.mlperf.records import logged, objections, only, values
from tests.processes import run_forked
from tests.spec.test_record_fields import assert_has_declared_types
from tests.tiny import flags
from titan.mlperf.log_file import write_log
from titan.runtime.dead_job import finish_dead_job
from titan.spec.errors import TitanError
from titan.spec.failure import Failure
from titan.spec.record import read_record
from titan.spec.toml import presets_folder
from titan.train import recorder
from titan.train.trainer import Trainer

# It validates every 6 steps, and reaches the target at the second validation.
SHORT = NARROW_MODEL | {
    "training.seq_len": 2,
    "training.global_batch_size": 2048,
    "training.local_batch_size": 1024,
    "training.loss_chunks": 0,
    "optimizer.lr": 0.012,
    "lr_scheduler.warmup_steps": 4,
    "metrics.peak_tflops": 1,
}
QUICK = {"training.global_batch_size": 8, "training.local_batch_size": 8, "training.steps": 2}
NARROWED = {"max_sequence_length", "model"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"), 4096)


@pytest.fixture
def words(data, tmp_path):
    def of(overrides=()):
        return [
            "train",
            "--config=mlperf_llama_8b",
            *flags(SHORT | data | {"job.dump_folder": tmp_path} | dict(overrides)),
        ]

    return of


def launches(dump_folder):
    return sorted(dump_folder.glob("runs/*"))


def refused_keys(folder):
    """Returns the keys that the official checker refuses in the file, and whether it has other objections."""
    checker = mlp_compliance.make_checker("training", "6.1.0", quiet=False, werror=True)
    checker.check_file(str(folder / "mlperf.log"), "training_6.1.0/common.yaml")
    return set(checker.overwritable), bool(checker.not_overwritable)


def assert_agrees_with_records(folders):
    records, last = [read_record(folder) for folder in folders], folders[-1]
    summary = records[-1].summary
    start_ms, stop = only(last, "run_start")["time_ms"], only(last, "run_stop")
    assert start_ms / 1000 == pytest.approx(records[0].summary["clock_began_at"], abs=0.001)
    assert (stop["time_ms"] - start_ms) / 1000 == pytest.approx(summary["time_to_target_s"], abs=0.001)
    assert stop["metadata"]["status"] == "success"
    assert values(last, "train_samples") == [summary["tokens_to_target"] / 2] == [2 * 12288]
    evaluations = [event for event in logged(last) if event["key"] == "eval_accuracy"]
    assert [event["metadata"]["samples_count"] for event in evaluations] == [12288, 2 * 12288]
    assert evaluations[0]["value"] > 3.3 >= evaluations[1]["value"] == summary["validation_loss"]
    times = [event["time_ms"] for event in logged(last)]
    assert times == sorted(times)


def before_step(monkeypatch, step, action):
    """Calls `action` once, when the trainer is about to take `step`."""
    train_step, pending = Trainer.train_step, [action]

    def interrupted(trainer, *arguments):
        if trainer.step + 1 == step and pending:
            pending.pop()()
        return train_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_step", interrupted)


def fail():
    raise TitanError("a planted failure")


@pytest.mark.slow
def test_on_two_ranks_the_checker_objects_only_to_what_was_narrowed(words, tmp_path, capsys):
    done = run_forked("-m", "titan", *words(), "--nproc=2")
    assert done.returncode == 0, done.stderr
    assert "MLLOG" not in done.stdout + done.stderr
    (folder,) = launches(tmp_path)
    assert refused_keys(folder) == ({"max_sequence_length"}, False)
    assert_agrees_with_records([folder])
    assert_has_declared_types(read_record(folder))
    assert values(folder, "cache_clear") == [False]
    assert values(folder, "gradient_accumulation_steps") == [1] and values(folder, "micro_batch_size") == [1024]
    code, result = titan_json(capsys, "mlperf", tmp_path)
    assert (code, objections(result)) == (1, NARROWED)


@pytest.mark.slow
def test_the_last_log_covers_a_run_that_failed_was_killed_and_was_stopped(words, tmp_path, capsys, monkeypatch):
    command = words({"checkpoint.enable": True, "checkpoint.interval": 7})
    before_step(monkeypatch, 9, fail)
    before_step(monkeypatch, 10, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert titan(capsys, *command)[0] == 1
    (first,) = launches(tmp_path)
    failed_log = logged(first)
    # As after SIGKILL: the record has no windows and no log, and the launcher finishes it.
    read_record(first).model_copy(update={"status": "running", "windows": []}).write(first / "run.json")
    (first / "mlperf.log").unlink()
    assert finish_dead_job(first / "run.json", Failure("error", "killed"))
    assert logged(first) == failed_log and len(values(first, "eval_accuracy")) == 1

    assert [titan(capsys, *command)[0] for _ in range(2)] == [128 + signal.SIGTERM, 0]
    folders = launches(tmp_path)
    assert [only(one, "run_stop")["metadata"]["status"] for one in folders] == ["aborted", "aborted", "success"]
    assert refused_keys(folders[-1]) == ({"max_sequence_length"}, False)
    assert_agrees_with_records(folders)

    assert titan(capsys, *command)[0] == 0  # a requeue of the finished run trains nothing
    assert logged(launches(tmp_path)[-1]) == logged(folders[-1])
    result = titan_json(capsys, "mlperf", tmp_path)[1]
    assert objections(result) == NARROWED and result["runs"][0]["launches"] == 4


@pytest.mark.slow
@pytest.mark.thorough
def test_the_sweep_gives_each_run_its_seed_and_a_repeated_launch_still_counts(data, tmp_path, capsys):
    sweep = tmp_path / "on_one_rank.toml"
    sweep.write_text((presets_folder() / "sweeps/mlperf_llama_8b.toml").read_text().replace("nproc = 8", "nproc = 1"))
    out = tmp_path / "out"
    bench = ["bench", sweep, "--out", out, "--repeats=2", *flags(SHORT | data)]
    assert titan(capsys, *bench)[0] == 0
    (second,) = out.glob("*/02/runs/*")
    record = read_record(second)
    record.fail(Failure("error", "a planted failure"))
    record.write(second / "run.json")
    write_log(second)
    assert titan(capsys, *bench, "--retry-failed")[0] == 0
    runs = titan_json(capsys, "mlperf", out)[1]["runs"]
    assert [(run["seed"], run["outcome"]) for run in runs] == [(0, "reached"), (1, "missed"), (1, "reached")]
    assert [{one["name"] for one in run["violations"]} for run in runs] == [NARROWED] * 3


def test_wrong_settings_and_short_validation_data_show_in_the_log(words, tmp_path, capsys):
    wrong = {"optimizer.beta2": 0.99, "training.max_norm": 0, "lr_scheduler.decay_type": "linear"}
    handlers = list(logging.getLogger().handlers)
    logging.disable(logging.CRITICAL)
    try:
        code, out, err = titan(capsys, *words(QUICK | wrong | {"training.seq_len": 16}))
    finally:
        logging.disable(logging.NOTSET)
    assert code == 0 and "MLLOG" not in out + err and logging.getLogger().handlers == handlers
    (folder,) = launches(tmp_path)
    assert only(folder, "run_stop")["metadata"]["status"] == "aborted"
    assert values(folder, "opt_adamw_beta_2") == [0.99]
    assert values(folder, "eval_samples") == [(9 * 512 - 1) // 16]  # all that the file holds
    assert refused_keys(folder)[0] == {
        *("opt_adamw_beta_2", "opt_gradient_clip_norm", "opt_learning_rate_decay_schedule", "eval_samples"),
        *("max_sequence_length", "max_steps", "opt_learning_rate_decay_steps"),
    }


def test_a_setting_that_changed_on_resume_is_logged_with_both_values(words, tmp_path, capsys, monkeypatch):
    saving = QUICK | {"checkpoint.enable": True, "validation.sequences": 8}
    before_step(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    titan(capsys, *words(saving | {"optimizer.weight_decay": 0}))
    assert titan(capsys, *words(saving))[0] == 0
    last = launches(tmp_path)[-1]
    assert values(last, "opt_adamw_weight_decay") == [0, 0.1]
    assert "opt_adamw_weight_decay" in refused_keys(last)[0]


def test_the_stand_in_logs_no_loss_and_no_time(words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(recorder, "is_stand_in", lambda _device: True)
    assert titan(capsys, *words(QUICK | {"validation.target_loss": 100, "validation.sequences": 8}))[0] == 0
    (folder,) = launches(tmp_path)
    assert {event["time_ms"] for event in logged(folder)} == {0} and values(folder, "eval_accuracy") == []
    assert only(folder, "run_stop")["metadata"]["status"] == "aborted"
    code, _, err = titan(capsys, "mlperf", tmp_path)
    assert code == 2 and "ran on the stand-in GPU" in err


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ({"validation.enable": False}, "set validation.enable=true"),
        ({"validation.target_loss": ""}, "set validation.target_loss"),
        ({"training.dataset_format": "chat"}, 'set training.dataset_format="text"'),
    ],
)
def test_a_job_that_the_log_cannot_describe_is_refused(words, tmp_path, capsys, overrides, remedy):
    for command in ("train", "config"):
        code, _, err = titan(capsys, command, *words(overrides)[1:])
        assert code == 2 and remedy in err and "metrics.enable_mlperf_log=false" in err
    assert launches(tmp_path) == []


def test_a_missing_package_is_refused_before_any_work(words, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlperf_logging", None)
    for command in (words(), ["mlperf", tmp_path]):
        code, _, err = titan(capsys, *command)
        assert code == 2 and "pip install mlperf-logging" in err
    assert launches(tmp_path) == []


def test_without_the_data_one_message_says_what_to_get_and_what_to_set(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = titan(capsys, "train", "--config=mlperf_llama_8b")
    assert code == 2 and len(err.splitlines()) == 1
    assert all(part in err for part in ("mlcommons-storage.org", "training.dataset_path=", "validation.dataset_path="))
    assert list(tmp_path.iterdir()) == []
