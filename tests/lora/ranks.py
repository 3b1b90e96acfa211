"""What the ranks of test_layouts.py run. It is a module of its own, so that no rank has to import PEFT."""

from unittest import mock

import torch

from tests.checkpoint.jobs import train_in
from tests.parallel.layouts import PARTS, case_config, trace_cases
from titan.spec.load import load_config, with_overrides
from titan.spec.model import flavor_shape
from titan.train.build import build_trainer
from titan.train.resume.start import first_start
from titan.train.resume.state import restore
from titan.verify.judge import verify
from titan.verify.trace import trace_trainer

RESUMED = {"lora.rank": 3, "lora.dropout": 0.2, "model.n_layers": 4, "training.global_batch_size": 4}


def config_of(layout, ranks, settings):
    return with_overrides(case_config(layout.removesuffix("+chat"), ranks), settings)


def first_step(world, layout, settings):
    torch._dynamo.reset()
    start = first_start(config_of(layout, world.size, settings))
    trainer = build_trainer(start.config, world, start.shape)
    restore(trainer, start)
    return trace_trainer(trainer), trainer.workload.lora, trainer.workload.shape


def verdicts(world):
    """Of Llama 3 8B in bfloat16, scaled down; and in float32 with the whole factors' gradients left unsummed."""
    job = {"model.flavor": "8B", "lora.rank": 4, "lora.dropout": 0.1, "training.seq_len": 32, "job.device": "cpu"}
    job |= PARTS["tp"] | {"training.local_batch_size": 1}
    right, wrong = load_config(None, job | PARTS["bfloat16"]), load_config(None, job)
    found = [verify(right, flavor_shape(right.model), world)]
    with mock.patch("titan.parallel.model.all_reduce_coalesced"):
        return [*found, verify(wrong, flavor_shape(wrong.model), world)]


def resumed_under_two_paths(world, root):
    """Each rank has its own path to the dump folder of the base, as two nodes may."""
    train_in(world, root / "full", {"training.steps": 1})
    if world.rank == 1:
        (root / "link").symlink_to(root / "full")
    on_it = {"lora.rank": 2, "checkpoint.initial_load_path": str(root / ("full", "link")[world.rank])}
    return [
        train_in(world, root / "on it", on_it, {"training.steps": steps})["applied"]["first_step"] for steps in (1, 2)
    ]


def run_all(world, against_peft, against_plain, moving):
    found = {case: first_step(world, case[1], settings) for case, settings in against_peft.items()}
    found |= trace_cases(world, against_plain)
    if moving and world.size == 2:
        found |= {"verdicts": verdicts(world), "two paths": resumed_under_two_paths(world, moving.parent)}
        found["moving"] = train_in(world, moving, RESUMED, PARTS["pp"], {"training.steps": 3})
    elif moving:
        found["moving"] = train_in(world, moving, RESUMED, PARTS["tp"], {"training.steps": 6})
    return found
