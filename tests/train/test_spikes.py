"""Real jobs that meet a bad batch, under each choice of `training.on_spike`."""

import json
from itertools import count

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.chat.chats import chat_settings, random_conversations, write_records, write_tokenizer
from tests.checkpoint.jobs import curve, job, one_rank, saved_steps, saved_tensors, train, train_all
from tests.custom.models import own
from tests.ranks import run_ranks
from tests.spec.test_record_fields import assert_has_declared_types
from titan.data.sampler.shuffle import shuffled_index
from titan.optim.schedule import lr_factor
from titan.spec.record import RunRecord
from titan.train.build import build_trainer
from titan.train.trainer import Trainer

pytestmark = pytest.mark.slow

STEPS, BAD, BATCHES, ROWS, LENGTH = 26, 22, 64, 4, 16
JOB = {
    "training.steps": STEPS,
    "lr_scheduler.total_steps": 100,
    "training.seq_len": LENGTH,
    "training.global_batch_size": ROWS,
    "training.local_batch_size": ROWS,
    "optimizer.lr": 3e-2,
    "checkpoint.interval": 9,
}
ROLLBACK, SKIP = {"training.on_spike": "rollback"}, {"training.on_spike": "skip"}


def data(folder, bad=(BAD,), without=()):
    """Settings for a token file whose batches hold four different ids, except that the `bad` ones hold others."""
    numbers = [number for number in range(1, 2 * BATCHES) if number not in without][:BATCHES]
    tokens = np.zeros((BATCHES * ROWS, LENGTH), np.uint16)  # a row's last label is the next one's first token, 0
    for place, number in enumerate(numbers):
        ids = (128, 256) if number in bad else (1, 5)
        for row, values in enumerate(np.random.default_rng(number).integers(*ids, (ROWS, LENGTH - 1)), place * ROWS):
            tokens[shuffled_index(row, len(tokens), "0 0"), 1:] = values
    np.save(path := folder / f"{'-'.join(map(str, (*bad, 'without', *without)))}.npy", tokens.flatten())
    return JOB | {"training.dataset_path": str(path)}


@pytest.fixture(scope="module")
def rolled_back(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollback")
    return folder, train(folder, data(folder), ROLLBACK, {"metrics.enable_tensorboard": True})


@pytest.fixture(scope="module")
def skipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skip")
    return folder, train(folder, data(folder), SKIP)


@pytest.fixture
def nan_from_bad_batches(monkeypatch):
    backward = Trainer.backward

    def poisoned(self, batch, *args):
        loss = backward(self, batch, *args)
        if batch.tokens.max() > 127:
            self.model.shards[0].grad.fill_(torch.nan)
        return loss

    monkeypatch.setattr(Trainer, "backward", poisoned)


def kill_before_call(monkeypatch, number):
    train_step, calls = Trainer.train_step, count(1)

    def killed(*args):
        if next(calls) == number:
            raise RuntimeError("killed")
        return train_step(*args)

    monkeypatch.setattr(Trainer, "train_step", killed)


def test_a_skip_is_pytorchs_adamw_without_that_update(skipped):
    folder, record = skipped
    config, losses = job(folder, data(folder)), {}
    with one_rank() as world, (trainer := build_trainer(config, world)).loader:
        shards = trainer.model.trained
        weights = [shard.weight.detach() for shard in shards]
        adamw = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        for step in range(1, STEPS + 1):
            loss = trainer.backward(next(trainer.loader))
            losses[step] = float(loss.total / loss.tokens)
            for weight, shard in zip(weights, shards, strict=True):
                weight.grad = shard.grad
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            adamw.param_groups[0]["lr"] = 3e-2 * lr_factor(step, STEPS, config.lr_scheduler)
            if step != BAD:
                adamw.step()
            trainer.model.zero_grad()
    assert curve(record) == pytest.approx(losses, abs=1e-5)
    expected = {f"model.{shard.name}": weight for shard, weight in zip(shards, weights, strict=True)}
    torch.testing.assert_close(saved_tensors(folder, STEPS, "model."), expected, rtol=0, atol=1e-4)
    assert curve(record, key="skipped_steps") == {BAD: 1}
    [left_out] = record["summary"]["left_out"]
    assert left_out.items() >= {"action": "skip", "why": "loss_spike", "step": BAD, "first_batch": BAD}.items()
    goodput = record["summary"]["goodput"]
    assert goodput["lost_s"]["spike"] == pytest.approx(goodput["productive_s"] / (STEPS - 1))


def test_a_rollback_gives_the_curve_of_data_without_those_batches_in_every_output(rolled_back, tmp_path):
    folder, record = rolled_back
    assert curve(record) == curve(train(tmp_path, data(tmp_path, without=(BAD - 1, BAD))))
    assert [row["step"] for row in record["windows"]] == list(range(1, STEPS + 1))
    [log] = folder.glob("runs/*/metrics.jsonl")
    assert list(map(json.loads, log.read_text().splitlines())) == record["windows"]
    [events] = folder.glob("tb/*")
    points = EventAccumulator(str(events)).Reload().Scalars("loss_metrics/global_avg_loss")
    assert [point.value for point in points] == pytest.approx(list(curve(record).values()))
    [left_out], goodput = record["summary"]["left_out"], record["summary"]["goodput"]
    expected = {"action": "rollback", "step": BAD, "first_step": BAD - 1, "first_batch": BAD - 1, "last_batch": BAD}
    assert left_out.items() >= expected.items()
    loading_s = record["summary"]["excluded_s"]["spike"]
    assert goodput["lost_s"]["spike"] == pytest.approx(loading_s + goodput["productive_s"] * (BAD - 18) / STEPS)
    assert_has_declared_types(RunRecord(**record))


@pytest.mark.parametrize(
    ("action", "interval", "call"),
    [
        ("skip", 23, 25),
        ("rollback", 7, BAD + 2),  # step 21 is saved, and the rollback to step 14 has not yet set it aside
        ("rollback", 2, BAD + 4),  # after the first save since the rollback
        pytest.param("rollback", 100, BAD + 9, marks=pytest.mark.thorough),
        pytest.param("rollback", 1, BAD + 2, marks=pytest.mark.thorough),
    ],
)
def test_a_killed_job_gives_the_unbroken_curve_whenever_it_saved(
    rolled_back, skipped, tmp_path, monkeypatch, action, interval, call
):
    unbroken = (skipped if action == "skip" else rolled_back)[1]
    settings = data(tmp_path) | {"training.on_spike": action, "checkpoint.interval": interval}
    kill_before_call(monkeypatch, call)
    first, second = train(tmp_path, settings, code=1), train(tmp_path, settings)
    assert curve(first, second) == curve(unbroken)
    assert first["summary"]["left_out"] == second["summary"]["left_out"] == unbroken["summary"]["left_out"]


def test_a_nan_before_the_first_checkpoint_is_rolled_back_whatever_the_log_windows(tmp_path, nan_from_bad_batches):
    short = {"training.steps": 8, "metrics.log_freq": 4, "checkpoint.async_mode": "async"}
    record = train(tmp_path / "bad", data(tmp_path, bad=(6,)), short, ROLLBACK)
    assert curve(record) == curve(train(tmp_path / "clean", data(tmp_path, bad=(6,), without=(5, 6)), short))
    assert [one["why"] for one in record["summary"]["left_out"]] == ["not_finite"]


def test_a_window_leaves_a_skipped_nan_out_of_its_loss(skipped, tmp_path, nan_from_bad_batches):
    losses = curve(train(tmp_path, data(tmp_path), SKIP, {"metrics.log_freq": 4}))
    assert losses[24] == pytest.approx(np.mean([curve(skipped[1])[step] for step in (21, 23, 24)]), rel=1e-12)


def nan_at_call(monkeypatch, number):
    backward, calls = Trainer.backward, count(1)

    def poisoned(self, *args):
        loss = backward(self, *args)
        return loss._replace(total=loss.total * torch.nan) if next(calls) == number else loss

    monkeypatch.setattr(Trainer, "backward", poisoned)


def test_a_rollback_to_an_earlier_phase_replaces_only_batches_of_its_own(tmp_path, monkeypatch):
    phased = data(tmp_path) | ROLLBACK | {"training.steps": 7}
    phased["training.phases"] = [{"from_step": 5, "dataset": "synthetic"}]
    records = []
    for interval in (3, 4):
        nan_at_call(monkeypatch, 5)
        records.append(train(tmp_path / str(interval), phased, {"checkpoint.interval": interval}))
    assert curve(records[0]) == curve(records[1])
    assert [(one["first_step"], one["last_batch"]) for one in records[0]["summary"]["left_out"]] == [(5, 5)]
    assert [figures["tokens"] for figures in records[0]["summary"]["sources"].values()] == [4 * 64, 3 * 64]


@pytest.mark.thorough
def test_a_rollback_keeps_the_length_of_epochs_over_a_resume(tmp_path, tmp_path_factory, monkeypatch):
    tokenizer = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), merges=True)
    chats = chat_settings(write_records(tmp_path / "a.jsonl", random_conversations(40)), tokenizer)
    chats |= ROLLBACK | {"model.vocab_size": 320, "training.seq_len": 64, "training.global_batch_size": 6}
    chats |= {"lr_scheduler.total_steps": 99, "checkpoint.interval": 1, "training.epochs": 1}
    steps = list(curve(train(tmp_path / "clean", chats)))
    nan_at_call(monkeypatch, 2)
    unbroken = train(tmp_path / "unbroken", chats)
    nan_at_call(monkeypatch, 2)
    kill_before_call(monkeypatch, 5)
    assert curve(train(tmp_path, chats, code=1), train(tmp_path, chats)) == curve(unbroken)
    assert list(curve(unbroken)) == steps and unbroken["summary"]["left_out"]


@pytest.mark.thorough
def test_a_skip_gives_a_users_model_its_buffers_back(tmp_path, monkeypatch):
    train(tmp_path / "clean", own("by_hand"), {"training.steps": 3})
    nan_at_call(monkeypatch, 2)
    train(tmp_path, own("by_hand"), SKIP, {"training.steps": 3})
    assert saved_tensors(tmp_path, 3)["model.passes"] == saved_tensors(tmp_path / "clean", 3)["model.passes"] - 1


def test_stop_fails_at_the_spike_and_keeps_the_checkpoint_before_it(tmp_path):
    settings = {"training.on_spike": "stop", "checkpoint.interval": 11, "checkpoint.keep_latest_k": 1}
    record = train(tmp_path, data(tmp_path), settings, {"metrics.log_freq": 100}, code=1)
    assert (record["failure"]["kind"], saved_steps(tmp_path)) == ("loss_spike", [11])
    assert f"loss spike at step {BAD}" in record["error"] and record["windows"][-1]["step"] == BAD


def test_a_rollback_passes_over_a_damaged_checkpoint_and_says_if_none_is_left(rolled_back, tmp_path):
    settings = data(tmp_path) | {"checkpoint.interval": 7}
    train(tmp_path, settings, {"training.steps": 21})
    for step in (7, 14):
        (manifest := tmp_path / f"checkpoint/step-{step}/checkpoint.json").rename(tmp_path / f"{step}.json")
    assert "no checkpoint of step 20 or earlier is left" in train(tmp_path, settings, ROLLBACK, code=1)["error"]
    (tmp_path / "7.json").rename(manifest.parents[1] / "step-7" / manifest.name)
    assert curve(train(tmp_path, settings, ROLLBACK)) == {k: v for k, v in curve(rolled_back[1]).items() if k > 7}


@pytest.mark.parametrize("names", [("pp", "resumed"), pytest.param(("tp", "cp", "ep"), marks=pytest.mark.thorough)])
def test_every_layout_decides_as_one_process_does(tmp_path, names):
    experts = {"model.name": "qwen3", "model.flavor": "debugmodel_moe"}
    # A low rate keeps the layouts' rounding from growing.
    base = data(tmp_path) | ROLLBACK | {"optimizer.lr": 1e-2, "training.local_batch_size": 2}
    jobs = {
        "pp": base | {"parallelism.pipeline_parallel_degree": 2},
        "resumed": base,
        "tp": base | {"parallelism.tensor_parallel_degree": 2},
        "cp": base | {"parallelism.context_parallel_degree": 2},
        "ep": base | experts | {"parallelism.expert_parallel_degree": 2},
    }
    expected = dict.fromkeys(names, train(tmp_path / "one", base))
    if "ep" in names:
        expected["ep"] = train(tmp_path / "one_moe", base, experts)
    if "resumed" in names:
        train(tmp_path / "resumed", base, {"training.steps": BAD - 1})
    for records in run_ranks(train_all, 2, tmp_path, {name: jobs[name] for name in names}):
        for name, record in records.items():
            assert [one["step"] for one in record["summary"]["left_out"]] == [BAD]
            late = {step: loss for step, loss in curve(expected[name]).items() if step > 18 or name != "resumed"}
            assert curve(record) == pytest.approx(late, abs=1e-5)
