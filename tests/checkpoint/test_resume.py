"""On one rank: a run that is stopped and rerun is the run that was never stopped, or is refused with the reason."""

import json
import logging
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.jobs import (
    assert_identical,
    curve,
    edit_json,
    flip_bit,
    full_disk,
    job,
    one_rank,
    refusal,
    saved_steps,
    saved_tensors,
    token_file,
    train,
    word_tokenizer,
)
from tests.tiny import flags
from titan.checkpoint.manifest import checksum_of
from titan.cli.main import main
from titan.spec.errors import ConfigError
from titan.spec.history import History
from titan.train.build import build_trainer
from titan.train.resume import saving
from titan.train.resume.start import find_start
from titan.train.resume.state import restore
from titan.train.trainer import Trainer


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    return folder, train(folder)


@pytest.fixture
def six(straight, tmp_path):
    """A dump folder as the run left it after step 6."""
    shutil.copytree(straight[0] / "checkpoint", tmp_path / "checkpoint", ignore=shutil.ignore_patterns("step-9"))
    return tmp_path


def contents(folder):
    return {path: checksum_of(path) for path in folder.glob("checkpoint/step-*/**/*") if path.is_file()}


@pytest.mark.slow
@settings(max_examples=5)
@given(
    stops=st.sets(st.integers(1, 8), min_size=1, max_size=2),
    options=st.fixed_dictionaries(
        {
            "optimizer.name": st.sampled_from(["Muon", "AdamW"]),
            "optimizer.state_dtype": st.sampled_from(["bfloat16", "float32"]),
            "checkpoint.async_mode": st.sampled_from(["async", "disabled"]),
            "model.tie_embeddings": st.booleans(),
            "training.global_batch_size": st.sampled_from([2, 4]),
            "debug.seed": st.integers(0, 99),
        }
    ),
)
def test_resuming_from_any_step_changes_no_bit(stops, options):
    with tempfile.TemporaryDirectory() as scratch:
        whole, parts = Path(scratch, "whole"), Path(scratch, "parts")
        data = {"training.dataset_path": token_file(Path(scratch, "tokens.npy"), 250)}  # so that epochs end
        expected = train(whole, options, data)
        records = [train(parts, options, data, {"training.steps": stop}) for stop in (*sorted(stops), 9)]
        for key in ("loss", "lr", "grad_norm", "tokens_seen"):
            assert curve(*records, key=key) == curve(expected, key=key)
        assert_identical(saved_tensors(parts, 9), saved_tensors(whole, 9))
        moments = saved_tensors(parts, 9, "optimizer.").values()
        assert {moment.dtype for moment in moments} == {getattr(torch, options["optimizer.state_dtype"])}


@pytest.mark.slow
def test_bfloat16_weights_are_saved_as_such_and_resume_exactly(tmp_path, six):
    narrow = {"training.dtype": "bfloat16"}
    expected = train(tmp_path / "whole", narrow)
    records = [train(tmp_path / "parts", narrow, {"training.steps": stop}) for stop in (4, 9)]
    assert curve(*records) == curve(expected)
    assert_identical(tensors := saved_tensors(tmp_path / "parts", 9), saved_tensors(tmp_path / "whole", 9))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert (expected["applied"]["dtype"], expected["applied"]["weights_dtype"]) == ("bfloat16", "bfloat16")
    assert "training.dtype was float32 and is now bfloat16" in refusal(six, narrow)


@pytest.mark.slow
def test_a_stream_resumes_exactly(tmp_path):
    (tmp_path / "set").mkdir()
    for shard in range(2):
        texts = (" ".join(f"w{2 + (7 * n + k * (shard + 3)) % 250}" for k in range(20)) for n in range(6))
        (tmp_path / f"set/train-{shard}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    data = {"training.dataset": str(tmp_path / "set"), "model.tokenizer_path": word_tokenizer(tmp_path / "words")}
    expected = train(tmp_path / "whole", data)
    assert "streamed" in expected["applied"]["data"]
    records = [train(tmp_path / "parts", data, {"training.steps": stop}) for stop in (3, 6, 9)]
    assert curve(*records) == curve(expected)


def test_a_load_restores_the_random_state_and_every_tensor(tmp_path):
    config = job(tmp_path)
    with one_rank() as world:
        first = build_trainer(config, world)
        first.train_step(next(first.loader))
        torch.rand(5)
        saving.Saver(first, find_start(config, 1), "first", print).save(True, History())
        expected_draw = torch.rand(3)
        expected = [first.train_step(next(first.loader)).loss.total for _ in range(2)]

        second = build_trainer(config, world)
        for tensor in (second.weights() | second.moments()).values():
            tensor.to_local().fill_(float("nan"))
        restore(second, find_start(config, 1))
        assert_identical(torch.rand(3), expected_draw)
        assert_identical([second.train_step(next(second.loader)).loss.total for _ in range(2)], expected)


def test_an_async_checkpoint_holds_the_step_at_which_it_began(straight, tmp_path, monkeypatch):
    moved_on, write, update = threading.Event(), saving.write_pieces, Trainer.update

    def slow_write(*args, **options):
        assert moved_on.wait(60), "training waited for the save"
        return write(*args, **options)

    def watched_update(self):
        result = update(self)
        if self.step == 5:
            moved_on.set()
        return result

    monkeypatch.setattr(saving, "write_pieces", slow_write)
    monkeypatch.setattr(Trainer, "update", watched_update)
    summary = train(tmp_path, {"checkpoint.async_mode": "async"})["summary"]
    assert summary["excluded_s"]["checkpoint"] > 0 and summary["last_save_s"] > 0
    for step in (3, 6, 9):
        assert_identical(saved_tensors(tmp_path, step), saved_tensors(straight[0], step))
        saved = json.loads((tmp_path / f"checkpoint/step-{step}/checkpoint.json").read_text())
        assert (saved["step"], saved["data_position"]["rows"]) == (step, 2 * step)


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_a_full_disk_fails_the_run_and_harms_no_checkpoint(straight, six, mode):
    before, options = contents(six), {"checkpoint.keep_latest_k": 1, "checkpoint.interval": 7}
    with full_disk():
        record = train(six, options, {"checkpoint.async_mode": mode}, code=1)
    assert record["status"] == "failed"
    assert "could not save step 7" in record["error"] and "File too large" in record["error"]
    assert contents(six) == before and not list(six.glob("checkpoint/.step*"))
    assert curve(train(six, options))[9] == curve(straight[1])[9]
    assert saved_steps(six) == [9]


@pytest.mark.parametrize(
    ("method", "part", "message"),
    [("backward", "grad", "NaN or infinite at step 7"), ("update", "weight", "step 7 is not saved")],
)
def test_no_nan_displaces_a_good_checkpoint(six, monkeypatch, method, part, message):
    original = getattr(Trainer, method)

    def spoil(self, *args):
        result = original(self, *args)
        getattr(self.model.shards[3], part).view(-1)[5] = float("nan")
        return result

    monkeypatch.setattr(Trainer, method, spoil)
    record = train(six, {"checkpoint.keep_latest_k": 1, "checkpoint.interval": 1}, code=1)
    assert message in record["error"]
    assert saved_steps(six) == [3, 6]


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(straight, six, caplog):
    flip_bit(six / "checkpoint/step-6/__0_0.distcp", 400_000)
    record = train(six, {"checkpoint.keep_latest_k": 1, "checkpoint.interval": 5, "training.steps": 5})
    assert "step-6 is damaged (__0_0.distcp does not match its checksum); using step-3" in caplog.text
    assert record["applied"]["resumed_from"].endswith("step-3")
    assert curve(record) == {step: curve(straight[1])[step] for step in (4, 5)}
    assert saved_steps(six) == [5] and len(list(six.glob("checkpoint/replaced-*/step-6"))) == 1


def test_with_no_good_checkpoint_the_run_stops(six):
    flip_bit(six / "checkpoint/step-6/__0_0.distcp", 400_000)
    (six / "checkpoint/step-3/__0_0.distcp").write_bytes(b"")
    error = refusal(six)
    assert "no usable checkpoint" in error and "step-6 is damaged" in error and "step-3 is damaged" in error


def test_load_step_goes_back_and_keeps_what_came_later(straight, six):
    later = saved_tensors(six, 6)
    record = train(six, {"checkpoint.load_step": 3, "training.steps": 6, "optimizer.lr": 0})
    assert curve(record)[4] == curve(straight[1])[4]
    assert_identical(saved_tensors(six, 6, "model."), saved_tensors(six, 3, "model."))
    (replaced,) = six.glob("checkpoint/replaced-*")
    (six / "old").mkdir()
    replaced.rename(six / "old/checkpoint")
    assert_identical(saved_tensors(six / "old", 6), later)


def test_load_step_takes_no_other_step(six):
    assert "load_step=7" in (error := refusal(six, {"checkpoint.load_step": 7})) and "[3, 6]" in error
    flip_bit(six / "checkpoint/step-6/tensors.json", 99)
    assert "step-6 is damaged (tensors.json" in refusal(six, {"checkpoint.load_step": 6})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.n_layers": 1}, "model.n_layers was 2 and is now 1"),
        ({"model.rope_theta": 1e4}, "model.rope_theta was 500000.0 and is now 10000.0"),
        ({"optimizer.name": "Adam"}, "optimizer.name was AdamW and is now Adam"),
        ({"optimizer.state_dtype": "bfloat16"}, "optimizer.state_dtype was float32 and is now bfloat16"),
        ({"training.seq_len": 16}, "training.seq_len=32"),
        ({"debug.seed": 1}, "debug.seed=0"),
        ({"training.steps": 4}, "already past training.steps=4"),
        ({"checkpoint.initial_load_path": "/somewhere"}, "began with random weights"),
    ],
)
def test_resuming_another_run_says_what_differs(six, change, message):
    before = contents(six)
    assert message in refusal(six, change)
    assert contents(six) == before


def test_resuming_with_other_data_or_another_tokenizer_says_so(tmp_path):
    run = {
        "training.dataset_path": token_file(tmp_path / "a.npy", 999),
        "model.tokenizer_path": word_tokenizer(tmp_path / "w"),
    }
    train(tmp_path, run, {"training.steps": 1})
    error = refusal(tmp_path, run, {"training.dataset_path": token_file(tmp_path / "b.npy", 999, seed=1)})
    assert f"the data was {tmp_path}/a.npy" in error and "b.npy" in error and "the tokenizer was" not in error
    error = refusal(tmp_path, run, {"model.tokenizer_path": word_tokenizer(tmp_path / "v", stem="v")})
    assert f"the tokenizer was {tmp_path}/w" in error and f"is now {tmp_path}/v" in error
    moved = shutil.move(tmp_path / "a.npy", tmp_path / "moved.npy")
    assert list(curve(train(tmp_path, run, {"training.dataset_path": str(moved), "training.steps": 2}))) == [2]


def test_settings_that_changed_since_the_checkpoint_are_announced(six, caplog):
    record = train(six, {"optimizer.lr": 0.5, "training.global_batch_size": 4, "training.steps": 7})
    assert "global_batch_size was 2 and is now 4" in caplog.text and "lr was 0.01 and is now 0.5" in caplog.text
    assert "training.steps" not in caplog.text  # lr_scheduler.total_steps holds the schedule
    assert curve(record, key="tokens_seen") == {7: (6 * 2 + 4) * 32}


def test_a_global_batch_that_the_ranks_cannot_share_is_refused(six):
    with pytest.raises(ConfigError, match=r"global batch of 2 .* over 3 data-parallel ranks; use one of \[1, 2\]"):
        find_start(job(six), 3)


def test_rerunning_a_finished_job_changes_nothing(six, caplog):
    before = contents(six)
    with caplog.at_level(logging.INFO, "titan"):
        record = train(six, {"training.steps": 6, "checkpoint.keep_latest_k": 1})
    assert (record["status"], record["windows"], contents(six)) == ("ok", [], before)
    assert "this run's last step" in caplog.text


def test_last_save_model_only_saves_weights_that_no_run_can_resume_from(straight, six):
    options = {
        "checkpoint.last_save_model_only": True,
        "checkpoint.export_dtype": "bfloat16",
        "checkpoint.keep_latest_k": 1,
    }
    train(six, options)
    expected = {name: weight.bfloat16() for name, weight in saved_tensors(straight[0], 9, "model.").items()}
    assert_identical(saved_tensors(six, 9, ""), expected)
    assert saved_steps(six) == [6, 9]
    assert train(six, options)["windows"] == []
    assert "holds only weights" in refusal(six, options, {"training.steps": 12, "lr_scheduler.total_steps": 12})


def test_a_new_run_starts_from_our_own_weights_and_outlives_them(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    data = {"training.dataset_path": token_file(tmp_path / "tokens.npy", 999)}
    words = {"model.tokenizer_path": word_tokenizer(tmp_path / "words")}
    first = train(old, data, words, {"training.steps": 2, "model.n_layers": 1})
    (new / "checkpoint").mkdir(parents=True)
    options = {"checkpoint.initial_load_path": str(old), "model.n_layers": None, "optimizer.lr": 0, **data}
    assert "model.dim=64 does not fit" in refusal(new, options, {"model.dim": 64})
    second = train(new, options, {"training.steps": 1})
    assert list(curve(second)) == [1]
    assert second["applied"]["tokenizer_fingerprint"] == first["applied"]["tokenizer_fingerprint"]
    assert_identical(saved_tensors(new, 1, "model."), saved_tensors(old, 2, "model."))
    shutil.rmtree(old)
    assert list(curve(train(new, options, {"training.steps": 2}))) == [2]
    assert "is not a folder" in refusal(tmp_path / "third", options)


def test_a_newer_format_is_refused_and_not_skipped(six):
    edit_json(six / "checkpoint/step-6/checkpoint.json", format_version=4)
    assert "step-6 has format 4, and this titan reads up to 3; upgrade titan" in refusal(six)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint.load_step": 7}, "has no such checkpoint"),
        ({"checkpoint.async_mode": "async_with_pinned_mem"}, "needs a GPU"),
        ({"checkpoint.initial_load_path": "/no/such/model"}, "is not a folder"),
    ],
)
def test_bad_settings_are_refused_before_any_rank_starts(tmp_path, capsys, options, message):
    basics = {"job.dump_folder": tmp_path / "out", "job.device": "cpu", "checkpoint.enable": True}
    assert main(["train", "--nproc", "2", *flags(basics | options)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_another_phase_from_the_same_step_is_a_new_attempt(six):
    for weight in (1, 3):
        phases = [{"from_step": 4, "mixture": [f"{weight}:synthetic", "1:synthetic"]}]
        assert min(curve(train(six, {"checkpoint.load_step": 3, "training.phases": phases}))) == 4
