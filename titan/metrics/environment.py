"""The machine and the software of a run. Variables are taken from a list, so no secret gets in."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from titan import __version__
from titan.runtime import torchrun

_TUNING_VARIABLE = re.compile(
    r"(NCCL|TORCH_NCCL|TORCHINDUCTOR|GLOO|CUBLAS|CUDNN|OMP|MKL|ONEDNN|MALLOC)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
)
_PRIVATE = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH|_DIR|_FILE|_PATH")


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
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") if cuda else None,
        "triton": _version("triton") if cuda else None,
        "torchao": _version("torchao"),
        "device_name": device_name(device),
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "world_size": world_size,
        "nodes": torchrun.place().nodes,
        **_git_state(),
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if _TUNING_VARIABLE.fullmatch(name) and not _PRIVATE.search(name)
        },
    }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str | None:
    """The command's first line, or None if it cannot run."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def _git_state() -> dict[str, Any]:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():  # an installed copy may lie inside someone else's repository
        return {"git_commit": None, "git_dirty": None}
    git = ("git", "--no-optional-locks", "-C", str(root))
    return {
        "git_commit": _output(*git, "rev-parse", "HEAD"),
        "git_dirty": bool(_output(*git, "status", "--porcelain", "-uno")),
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
