"""Tells when a launch began. No torch."""

import os
import time
from itertools import count
from pathlib import Path

_launches = count()


def launch_began() -> float:
    """Returns the launch's start on `time.perf_counter`. For a process's first launch it includes the slow imports."""
    stat, now = Path("/proc/self/stat"), time.perf_counter()
    if next(_launches) or not stat.exists():
        return now
    started_s = int(stat.read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return now - max(time.clock_gettime(time.CLOCK_BOOTTIME) - started_s, 0)
