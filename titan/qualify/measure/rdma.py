"""Reads a node's RDMA network adapters from sysfs."""

from contextlib import suppress
from pathlib import Path


def rdma_gbit_per_s(adapters: Path = Path("/sys/class/infiniband")) -> float:
    """Returns the total rate of the active ports, or 0 if this process sees none."""
    total = 0.0
    for port in adapters.glob("*/ports/*"):
        with suppress(OSError, ValueError, IndexError):  # a port that has no link may have no rate
            if (port / "state").read_text().split()[-1] == "ACTIVE":
                total += float((port / "rate").read_text().split()[0])
    return total
