"""Builds the training jobs of a qualification: growing numbers of ranks, with the same work for each rank."""

import math
from collections.abc import Mapping
from typing import Any

from titan.bench.job import BenchJob
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.layout import resolve_layout
from titan.spec.load import flatten, for_a_short_run, load_config

# Two steps warm up, and nine log windows remain. Nothing else is timed, and none of the user's files is written.
_MEASURING = {
    "training.steps": 20,
    "metrics.log_freq": 2,
    "metrics.enable_tensorboard": False,
    "metrics.enable_wandb": False,
    "metrics.enable_mlperf_log": False,
    "checkpoint.enable": False,
    "validation.enable": False,
    "profiling.enable_profiling": False,
    "profiling.enable_memory_snapshot": False,
}
_EXPERT_DEGREE, _BALANCE = "parallelism.expert_parallel_degree", "debug.moe_force_load_balance"
_SIZE_KEYS = ("training.steps", "training.global_batch_size", "parallelism.data_parallel_")


def whole_job(config: str | None, overrides: Mapping[str, Any], nproc: int, nodes: int, gpu: bool) -> BenchJob:
    """Returns the job on all ranks. Without a `config`, it is a preset that suits the device."""
    ours = _MEASURING | ({} if config else {"training.global_batch_size": -1})
    name = config or ("llama_1b" if gpu else "debug_model")
    asked = load_config(name, overrides)
    ours |= for_a_short_run(asked)
    if asked.parallelism.expert_parallel_degree > 1:
        ours[_BALANCE] = True  # otherwise a rank's work would depend on what the MoE router has learned
    return BenchJob(name, ours | dict(overrides), nproc, nodes)


def config_of(job: BenchJob) -> JobConfig:
    return load_config(job.config, job.launch_overrides)


def growing_jobs(whole: BenchJob) -> list[BenchJob]:
    """Returns jobs whose data-parallel and expert-parallel degrees double, up to `whole`, which is the last."""
    layout = resolve_layout(config_of(whole), whole.nproc * whole.nodes)
    replica = layout.world_size // layout.dp
    counts = {count << power for count in (replica, whole.nproc) for power in range(layout.world_size.bit_length())}
    jobs = []
    for count in sorted(count for count in counts if count < layout.world_size):
        dp = count // replica
        shard = min(layout.dp_shard, dp)
        if count % replica or dp % shard or (count > whole.nproc and count % whole.nproc):
            continue
        sizes = {
            "parallelism.data_parallel_shard_degree": shard,
            "parallelism.data_parallel_replicate_degree": dp // shard,
            "training.local_batch_size": layout.local_batch_size,
            "training.global_batch_size": layout.global_batch_size // layout.dp * dp,
        }
        if layout.ep > 1:
            sizes[_EXPERT_DEGREE] = math.gcd(layout.ep, shard * layout.cp * layout.tp)
        job = BenchJob(
            whole.config, {**whole.overrides, **sizes}, min(count, whole.nproc), max(count // whole.nproc, 1)
        )
        try:
            job.check()
        except ConfigError:  # a setting of the job needs more ranks
            continue
        jobs.append(job)
    return [*jobs, whole]


def comparable_settings(job: BenchJob) -> dict[str, Any]:
    """Returns the settings that must be equal on two clusters for their training speeds to be compared."""
    config = config_of(job)
    layout = resolve_layout(config, job.nproc * job.nodes)
    sections = ("model", "training", "parallelism", "activation_checkpoint", "compile", "quantize", "optimizer", "lora")
    settings, defaults = (flatten(one.model_dump(mode="json", include=set(sections))) for one in (config, JobConfig()))
    # Defaults are left out, so that a key that a later titan adds does not make its records incomparable.
    changed = {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}
    kept = {key: value for key, value in changed.items() if not key.startswith(_SIZE_KEYS) and "_path" not in key}
    if config.debug.moe_force_load_balance:
        kept[_BALANCE] = True
    return kept | {"sequences a step and data-parallel rank": layout.global_batch_size // layout.dp}
