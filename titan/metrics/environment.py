"""Describes the machine and the software of a run, for its record."""

import platform
from pathlib import Path
from typing import Any

import torch

from titan import __version__
from titan.metrics.host import cpu_name, git_commit, git_is_dirty, package_version, query_gpu, tuning_variables
from titan.runtime import torchrun

_CHECKOUT = Path(__file__).parents[2]


def describe_environment(device: torch.device) -> dict[str, Any]:
    cuda = device.type == "cuda"
    world_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return {
        "titan": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cuda": torch.version.cuda if cuda else None,
        "cudnn": torch.backends.cudnn.version() if cuda else None,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if cuda else None,
        "driver": query_gpu("driver_version") if cuda else None,
        "triton": package_version("triton") if cuda else None,
        "torchao": package_version("torchao"),
        "device_name": device_name(device),
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "world_size": world_size,
        "nodes": torchrun.place().nodes,
        "git_commit": git_commit(_CHECKOUT),
        "git_dirty": git_is_dirty(_CHECKOUT),
        "variables": tuning_variables(),
    }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
