"""Separates the settings that define the task from those that only say how it is computed."""

from collections.abc import Mapping
from typing import Any

from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import flatten, load_config

PRESET = "converge_small"

# A run may change these and is still judged. Any other key, also one that is added later, defines the task.
_FREE_SECTIONS = (
    "job",
    "parallelism",
    "activation_checkpoint",
    "compile",
    "quantize",
    "checkpoint",
    "metrics",
    "profiling",
    "comm",
    "debug",
)
_FREE_KEYS = (
    "model.converters",
    "training.local_batch_size",
    "training.shrink_local_batch",
    "training.limit_local_batch_to_ranks",
    "training.dtype",
    "training.mixed_precision_param",
    "training.mixed_precision_reduce",
    "training.enable_cpu_offload",
    "training.gc_freq",
    "training.loss_chunks",
    "training.attention_backend",
    "training.matmul_backend",
    "optimizer.implementation",
    "optimizer.state_dtype",
)
_INITIAL_WEIGHTS = "checkpoint.initial_load_path"


def task_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a stored config that define the task, with their values."""
    return {
        key: value
        for key, value in flatten(config).items()
        if key == _INITIAL_WEIGHTS or not (key.partition(".")[0] in _FREE_SECTIONS or key in _FREE_KEYS)
    }


def preset_settings() -> dict[str, Any]:
    return task_settings(load_config(PRESET).model_dump(mode="json"))


def differences(config: Mapping[str, Any]) -> list[str]:
    """Describes each setting in which a stored config trains another task. Keys that only one side has are left out."""
    preset = preset_settings()
    return [
        f"{key} is {value!r}, not {preset[key]!r}"
        for key, value in task_settings(config).items()
        if key in preset and value != preset[key]
    ]


def require_task(config: JobConfig) -> None:
    """Raises `ConfigError` unless a new run of `config` can be held against the reference."""
    if different := differences(config.model_dump(mode="json")):
        raise ConfigError(
            f"the reference holds only for the recipe of {PRESET}, but {different[0]}",
            remedy=f"change only the layout, kernels, precision or seed; `titan train --config {PRESET}` takes any key",
        )
    if config.checkpoint.enable:
        raise ConfigError(
            "checkpoint.enable could resume an earlier run, and so judge an earlier build",
            remedy=f"use `titan train --config {PRESET}`, and then `titan converge --results DUMP_FOLDER`",
        )
