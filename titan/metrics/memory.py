"""Peak memory: the allocator's on a GPU, the resident size on CPU."""

import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch


@dataclass(frozen=True)
class Memory:
    peak_bytes: int  # reserved on a GPU, resident on CPU
    capacity_bytes: int
    active_bytes: int | None = None
    alloc_retries: int | None = None
    ooms: int | None = None


def take_peak(device: torch.device) -> Memory:
    """On a GPU, the peak since the last call; on CPU, since the process began."""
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


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also when a pipeline stage or the compiler has wrapped the error in its own."""
    if error is None:
        return False
    phrases = ("can't allocate memory", "out of memory")
    plain = isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)
    return plain or is_out_of_memory(error.__cause__)


def _peak_resident_bytes() -> int:
    # On Linux, getrusage also counts what the parent held when it started this process.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
