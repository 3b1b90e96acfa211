"""Measures peak memory: what the allocator has reserved on a GPU, and the resident size on CPU."""

import logging
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

log = logging.getLogger(__name__)

_has_run = False


@dataclass(frozen=True)
class Memory:
    peak_bytes: int  # reserved on a GPU, resident on CPU
    capacity_bytes: int
    active_bytes: int | None = None
    alloc_retries: int | None = None
    ooms: int | None = None


def forget_peak(device: torch.device) -> None:
    """Resets the peak at the start of a run, so that it does not include what the process did before."""
    global _has_run
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)
        return
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        if _has_run:
            log.warning("this system cannot reset a process's peak memory, so the figure includes the earlier runs")
    _has_run = True


def take_peak(device: torch.device) -> Memory:
    """Returns the peak memory: on a GPU since the last call, and on CPU since `forget_peak`."""
    if device.type != "cuda":
        return Memory(_peak_resident_bytes(), psutil.virtual_memory().total)
    stats = torch.cuda.memory_stats(device)
    torch.cuda.reset_peak_memory_stats(device)
    return Memory(
        stats["reserved_bytes.all.peak"],
        torch.cuda.get_device_properties(device).total_memory,
        stats["active_bytes.all.peak"],
        stats["num_alloc_retries"],
        stats["num_ooms"],
    )


def _peak_resident_bytes() -> int:
    # On Linux, getrusage also counts what the parent held when it started this process.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
