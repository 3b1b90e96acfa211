"""Reads this host's CPU name and software versions, and the environment variables that tune a run.

An allow-list keeps secrets out.
"""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

_TUNING_VARIABLE = re.compile(
    r"(NCCL|TORCH_NCCL|TORCHINDUCTOR|GLOO|CUBLAS|CUDNN|OMP|MKL|ONEDNN|MALLOC)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
)
_PRIVATE = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH|_DIR|_FILE|_PATH")


def tuning_variables() -> dict[str, str]:
    """Returns the environment variables that tune a run. An allow-list keeps secrets out."""
    names = [name for name in sorted(os.environ) if _TUNING_VARIABLE.fullmatch(name) and not _PRIVATE.search(name)]
    return {name: os.environ[name] for name in names}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def query_gpu(fields: str) -> str | None:
    """Returns nvidia-smi's values of `fields` for the first GPU, or None if it cannot run."""
    return _first_line("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def git_commit(checkout: Path) -> str | None:
    """Returns the commit of `checkout`, or None if that is not the root of a repository."""
    return _git(checkout, "rev-parse", "HEAD")


def git_is_dirty(checkout: Path) -> bool | None:
    """Whether a tracked file of `checkout` has changed. None if that is not the root of a repository."""
    status = _git(checkout, "status", "--porcelain", "-uno")
    return None if status is None else bool(status)


def _git(checkout: Path, *arguments: str) -> str | None:
    if not (checkout / ".git").exists():  # an installed copy may lie inside someone else's repository
        return None
    return _first_line("git", "--no-optional-locks", "-C", str(checkout), *arguments)


def _first_line(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None
