"""Tiny jobs that save, run in this process or in a group that is already started."""

import json
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.tiny import last_record, tiny_config
from titan.runtime.watchdog import Watchdog
from titan.runtime.world import join_world
from titan.train.recorder import Recorder
from titan.train.run import _train, run_rank

SAVING = {
    "model.dim": 32,
    "model.ffn_dim": 48,
    "training.steps": 9,
    "lr_scheduler.total_steps": 9,
    "optimizer.lr": 1e-2,
    "metrics.peak_tflops": 1,
    "checkpoint.enable": True,
    "checkpoint.interval": 3,
}


def job(folder, *overrides):
    return tiny_config(SAVING, {"job.dump_folder": str(folder)}, *overrides)


def train(folder, *overrides, code=0):
    """One rank's whole launch. Returns its record."""
    returned = run_rank(job(folder, *overrides), [])
    record = last_record(folder)
    assert returned == code, record["error"]
    return record


def refusal(folder, *overrides):
    return train(folder, *overrides, code=2)["error"]


def train_in(world, folder, *overrides):
    """The same within a started group, where a failure is raised."""
    return train_config_in(world, job(folder, *overrides))


def train_config_in(world, config):
    recorder = Recorder(config, world, [])
    watchdog = Watchdog(world, recorder.fail)
    watchdog.allow(600, "the test's limit")
    try:
        _train(config, world, recorder, watchdog)
    finally:
        watchdog.stop()
    recorder.end()
    return recorder.record.model_dump(mode="json")


def train_all(world, root, jobs):
    """For `run_ranks`: each named job in a folder of its name."""
    return {name: train_in(world, root / name, overrides) for name, overrides in jobs.items()}


@contextmanager
def one_rank(device="cpu"):
    world = join_world(device, 600)
    try:
        yield world
    finally:
        world.close()


def curve(*records, key="loss"):
    return {row["step"]: row[key] for record in records for row in record["windows"] if key in row}


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("checkpoint/step-*"))


def saved_tensors(folder, step, prefix=("model.", "optimizer.")):
    """Read by PyTorch's own reader."""
    dcp_to_torch_save(Path(folder) / f"checkpoint/step-{step}", Path(folder) / "whole.pt")
    return {name: value for name, value in torch.load(Path(folder) / "whole.pt").items() if name.startswith(prefix)}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def token_file(path, count, seed=0, vocabulary=256):
    np.save(path, np.random.default_rng(seed).integers(vocabulary, size=count, dtype=np.uint16))
    return str(path)


def word_tokenizer(folder, vocabulary=256, stem="w"):
    """`<s>`, `</s>`, then w2, w3 and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", *(f"{stem}{n}" for n in range(2, vocabulary))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_bit(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    path.write_bytes(data)


@contextmanager
def full_disk(room_bytes=100_000):
    """The kernel refuses to let any file of this process grow beyond `room_bytes`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
