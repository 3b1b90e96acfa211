"""Runs one rank of `titan validate`: the model and the validation data, with no optimizer and no gradients."""

import math
from dataclasses import asdict

from titan.checkpoint.manifest import Checkpoint
from titan.kernels.allocator import use_allocator
from titan.metrics.memory import take_peak
from titan.runtime.dtypes import dtype_name
from titan.runtime.watchdog import Watchdog
from titan.runtime.world import World
from titan.spec.config import JobConfig
from titan.spec.errors import TitanError
from titan.train.agreement import agree_on_start
from titan.train.build import build_evaluator, open_agreed, seed_run
from titan.train.loaders import validation_loader
from titan.train.recorder import Recorder
from titan.train.resume.start import first_start
from titan.train.resume.state import load_initial
from titan.train.validation import Validator


def evaluate(config: JobConfig, world: World, recorder: Recorder, watchdog: Watchdog) -> None:
    """`config` is from `evaluation_start`."""
    record = recorder.record
    if world.device.type == "cpu":
        record.applied["cpu_allocator"] = use_allocator(config.job.cpu_allocator)
    agree_on_start(start := first_start(config, world), world)
    seed_run(config := start.config)
    corpus = open_agreed(config, start.shape.vocab_size, "validation", world)
    evaluator = build_evaluator(config, world, start.shape, [corpus])
    load_initial(evaluator, start, corpus.tokenizer)
    checkpoint = start.initial if isinstance(start.initial, Checkpoint) else None
    record.config = config.model_dump(mode="json")
    weights = str(checkpoint.folder if checkpoint else start.initial)
    if lora := evaluator.workload.lora:
        record.applied["lora"] = lora.as_json()
    record.applied |= {
        "model": f"{weights} with the adapter {config.lora.initial_load_path}" if start.adapter else weights,
        "step": checkpoint.manifest.step if checkpoint else None,
        "data": corpus.description,
        "data_fingerprint": corpus.fingerprint,
        "dtype": dtype_name(evaluator.dtype),
        "shape": asdict(evaluator.workload.shape),
        "layout": asdict(evaluator.layout),
    }
    loader = validation_loader(corpus, evaluator.model.mesh, config.validation)
    record.summary = {**Validator(evaluator, corpus, loader).run(watchdog.progress)}
    if not math.isfinite(record.summary["validation_loss"]):
        raise TitanError(
            f"the loss of {record.applied['model']} is NaN or infinite",
            remedy="check its weights and their type",
            kind="not_finite",
        )
    record.summary["peak_memory_bytes"] = world.max(take_peak(world.device).peak_bytes)
