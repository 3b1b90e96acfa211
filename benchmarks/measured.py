"""Measures the wall time and peak memory of a whole command, in a fresh process."""

import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

# A child starts with its parent's peak memory, so a small process in between does the measuring.
_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Measured(NamedTuple):
    output: str
    seconds: float
    peak_memory_bytes: int  # of its largest process


def run_measured(command: Sequence[str]) -> Measured:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER, *command], text=True)
    seconds = time.perf_counter() - start
    report, _, peak = output.strip().rpartition("\n")
    return Measured(report, seconds, int(peak) * (1 if sys.platform == "darwin" else 1024))
