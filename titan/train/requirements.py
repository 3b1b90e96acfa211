"""Refuses, before any work starts, what this device or these installed packages cannot do."""

import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch.torch_version import TorchVersion

from titan.checkpoint.store import LAST_WEIGHTS
from titan.runtime.disks import check_writable
from titan.runtime.world import check_gpu_count, device_type
from titan.spec.check import fsdp_tuning_keys
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.paths import is_url
from titan.spec.pipeline import schedule_name


def has_zero_bubble() -> bool:
    """Torch 2.11 frees a custom autograd function, such as the chunked loss, between the halves of a backward pass."""
    return torch.__version__ >= "2.13.0.dev0"


def check_machine(config: JobConfig, local_ranks: int) -> str:
    """Returns the device type."""
    device = device_type(config.job.device)
    if device == "cuda":
        check_gpu_count(local_ranks)
        if config.job.cpu_allocator == "heap":
            raise ConfigError('job.cpu_allocator="heap" is for jobs on the CPU, and this one runs on a GPU; use "auto"')
    else:
        for key, asked in (
            ("training.enable_cpu_offload", config.training.enable_cpu_offload),
            ("profiling.enable_memory_snapshot", config.profiling.enable_memory_snapshot),
            ("parallelism.enable_async_tensor_parallel", config.parallelism.enable_async_tensor_parallel),
            ("parallelism.enable_fsdp_symm_mem", config.parallelism.enable_fsdp_symm_mem),
        ):
            if asked:
                raise ConfigError(f"{key} needs a GPU, and this job runs on the CPU; turn it off")
    tp = config.parallelism.tensor_parallel_degree
    if config.parallelism.enable_async_tensor_parallel and local_ranks % tp:
        raise ConfigError(
            f"parallelism.enable_async_tensor_parallel needs each group of {tp} tensor-parallel ranks on one node, "
            f"and this node has {local_ranks} ranks; turn it off or change the degree"
        )
    pipelined = config.parallelism.pipeline_parallel_degree > 1
    if pipelined and schedule_name(config.parallelism) == "InterleavedZeroBubble" and not has_zero_bubble():
        raise ConfigError(
            f"the InterleavedZeroBubble schedule needs torch 2.13 or later, and this is {torch.__version__}; "
            'upgrade it, or set parallelism.pipeline_parallel_schedule="Interleaved1F1B"'
        )
    if (tuning_keys := fsdp_tuning_keys(config.parallelism)) and torch.__version__ < "2.13.0.dev0":
        raise ConfigError(
            f"{tuning_keys[0]} needs torch 2.13 or later, and this is {torch.__version__}; upgrade or unset it"
        )
    if config.compile.enable:
        check_compiler(config.compile.backend, device)
    if config.masks_documents and device == "cuda":  # FlexAttention is always compiled
        check_compiler("inductor", device)
    if "float8" in config.model.converters:
        _check_package("torchao", "model.converters", "float8")
        _check_torchao()
        if not config.quantize.linear.float8.emulate and (
            device == "cpu" or torch.cuda.get_device_capability() < (8, 9)
        ):
            raise ConfigError(
                "float8 matmuls need a GPU of compute capability 8.9 or later; set "
                "quantize.linear.float8.emulate=true to get their rounding without their speed"
            )
    if config.metrics.enable_wandb:
        _check_package("wandb", "metrics.enable_wandb", "wandb")
    check_writable(Path(config.job.dump_folder, "runs"))
    return device


def check_stand_in(config: JobConfig) -> None:
    """For a run on fake tensors, which needs neither the device nor a compiler."""
    if config.compile.enable and config.compile.backend != "inductor":
        check_compiler(config.compile.backend, "cpu")
    if "float8" in config.model.converters:
        _check_package("torchao", "model.converters", "float8")
    check_writable(Path(config.job.dump_folder, "runs"))


def _check_package(name: str, key: str, extra: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise InputError(f"{key} needs {name}, which titan's `{extra}` extra brings; run `pip install {name}`")


def _check_torchao() -> None:
    version = TorchVersion(importlib.metadata.version("torchao"))
    if torch.__version__ >= "2.14.0.dev0" and version < "0.18.0.dev0":
        raise InputError(
            f"float8 with torchao {version} gives NaN on torch {torch.__version__} (pytorch/ao#4652); "
            "run `pip install 'torchao>=0.18'`"
        )


def check_compiler(backend: str, device: str) -> None:
    if backend != "inductor":
        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise ConfigError(f'compile.backend={backend!r} is unknown; use "inductor" or one of {known}')
        return
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        if os.environ.get(variable):
            check_writable(Path(os.environ[variable]), variable)
    # Inductor writes C++ for the CPU; for a GPU, Triton builds a small C launcher.
    variable, names = ("CXX", ("g++", "clang++")) if device == "cpu" else ("CC", ("gcc", "clang"))
    candidates = (os.environ[variable],) if os.environ.get(variable) else names
    if not any(shutil.which(name) for name in candidates):
        raise InputError(
            f"torch.compile needs a compiler, and {' or '.join(candidates)} was not found; install one "
            f"(Debian: apt-get install g++), name it in {variable}, or set compile.enable=false"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError(
            "torch.compile needs Python's C headers; install them (Debian: apt-get install python3-dev), "
            "or set compile.enable=false"
        )


def check_folders(config: JobConfig, first_node: bool) -> None:
    """Those that a run would come to only after its first steps."""
    profiling, curves = config.profiling, config.metrics.enable_tensorboard and first_node
    for key, name, used in (
        (
            "checkpoint.folder",
            config.checkpoint.folder,
            config.checkpoint.enable and not is_url(config.checkpoint.folder),
        ),
        ("job.dump_folder", LAST_WEIGHTS, config.keeps_last_weights),
        ("metrics.save_tb_folder", config.metrics.save_tb_folder, curves),
        ("profiling.save_traces_folder", profiling.save_traces_folder, profiling.enable_profiling),
        (
            "profiling.save_memory_snapshot_folder",
            profiling.save_memory_snapshot_folder,
            profiling.enable_memory_snapshot,
        ),
    ):
        if used:
            check_writable(Path(config.job.dump_folder, name), key)
