"""The dry run of `comm.mode = "fake_tensors"`: one rank's step on fake tensors, to count its memory."""

from dataclasses import replace

import torch
from torch import nn

from titan.batch import Batch
from titan.data.loader import TrainLoader
from titan.data.open_split import open_corpus
from titan.models.block import Block
from titan.optim.optimizer import ShardOptimizer
from titan.parallel.apply import parallelize
from titan.parallel.mesh import Mesh
from titan.runtime.watchdog import Watchdog
from titan.runtime.world import World
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.hardware import GIB
from titan.spec.load import changed, with_overrides
from titan.spec.lora import parameter_counts
from titan.spec.shapes import DecoderShape
from titan.torch_private import FakeTensorMode
from titan.train.build import allocate
from titan.train.recorder import Recorder
from titan.train.resume.start import first_start
from titan.train.trainer import Trainer
from titan.verify.stand_ins import FusedNorm, inductor_without_kernels
from titan.verify.tracker import TensorTracker
from titan.workloads.decoder import DecoderWorkload

_ROUNDS = 3  # local batches to accumulate: only the first, one in the middle and the last differ in memory


def dry_run(config: JobConfig, world: World, recorder: Recorder, _watchdog: Watchdog) -> None:
    start = first_start(config, thorough=False)
    assert isinstance(start.shape, DecoderShape)
    trainer, peak = step_on_fake_tensors(start.config, world, start.shape)
    parameters, active = parameter_counts(start.shape, trainer.workload.lora)
    recorder.describe(trainer)
    recorder.record.applied["stands_for"] = "cpu" if config.job.device == "cpu" else "cuda"
    recorder.record.summary = {
        "parameters": parameters,
        "active_parameters": active,
        "steps": 0,
        "peak_memory_bytes": peak,
        "peak_memory_rank": world.rank,
    }
    print(f"on fake tensors, rank {world.rank} peaks at {peak / GIB:,.2f} GiB of tensors; an allocator reserves more")


def track_step(trainer: Trainer, tracker: TensorTracker) -> int:
    """Takes a step, and returns the peak bytes of this rank's tensors."""
    layout = trainer.layout
    tracker.add([[shard.weight for shard in trainer.model.shards], trainer.optimizer.moments])
    tracker.add([part.rope for part in trainer.model.parts])
    with tracker:
        rows = layout.local_batch_size * min(layout.accumulation, _ROUNDS)
        trainer.train_step(Batch(*torch.zeros(2, rows, layout.seq_len, dtype=torch.long)))
    return tracker.peak_bytes


def step_on_fake_tensors(config: JobConfig, world: World, shape: DecoderShape) -> tuple[Trainer, int]:
    """Returns the trainer after one step, and its peak bytes. It models a GPU rank unless `job.device` is "cpu"."""
    gpu = config.job.device != "cpu"
    dtype = getattr(torch, config.training.compute_dtype(gpu))
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    tracker = TensorTracker(fake_mode)
    layout = check_job(config, world.size, shape, gpu)
    # Inductor's kernels need real memory, so a backend without kernels takes its place.
    backend = inductor_without_kernels(tracker) if config.compile.backend == "inductor" else config.compile.backend
    running = changed(config, {"compile.backend": backend})
    workload = DecoderWorkload(config, shape, "flash", layout=layout)
    model = parallelize(workload, running, Mesh(world, layout), dtype)
    if gpu:
        for module in (module for part in model.parts for module in part.modules()):
            if isinstance(module, Block):  # on a GPU, sliding-window attention allocates what causal attention does
                module.spec = replace(module.spec, sliding_window=0)
            elif isinstance(module, nn.RMSNorm):
                module.__class__ = FusedNorm
    no_data = {"training.dataset": "synthetic", "training.dataset_path": "", "training.mixture": ()}
    no_data |= {"training.phases": (), "training.epochs": "", "validation.holdout": "0"}
    corpus = open_corpus(with_overrides(config, no_data), shape.vocab_size, "train")
    rows = layout.global_batch_size
    loader = TrainLoader(corpus, seq_len=layout.seq_len, global_batch_size=rows, dp_rank=0, dp_size=layout.dp, seed=0)
    with fake_mode:
        allocate(model, workload)
        optimizer = ShardOptimizer(model.trained, config.optimizer)
        trainer = Trainer(config, world, layout, dtype, workload, model, optimizer, corpus, loader, None)
        return trainer, track_step(trainer, tracker)
