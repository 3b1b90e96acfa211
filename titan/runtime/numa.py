"""Binds a rank to the cores nearest to its GPU. Linux then also allocates the rank's CPU memory on that NUMA node.

torchrun's `--numa-binding` does the same, but only from its own command line, and only where numactl is installed.
"""

import os
from pathlib import Path
from typing import Any

import torch

from titan.runtime.cores import bind_threads
from titan.spec.errors import ConfigError


def gpu_folder(device: torch.device) -> Path:
    """Returns the folder of sysfs that describes the GPU."""
    gpu: Any = torch.cuda.get_device_properties(device)  # the stubs lack its PCI address
    return Path(f"/sys/bus/pci/devices/{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")


def bind_beside(folder: Path) -> int:
    """Binds every thread to the NUMA node of the PCI device in `folder`, and returns the node's number."""
    try:
        node, listing = int((folder / "numa_node").read_text()), (folder / "local_cpulist").read_text().strip()
    except OSError as error:
        raise _refusal(f"cannot read {error.filename} ({error.strerror})") from None
    if node < 0:
        raise _refusal(f"finds no NUMA node for the GPU at {folder.name}, as on a machine that has only one")
    spans = [[int(end) for end in span.split("-")] for span in listing.split(",") if span]
    cores = {core for span in spans for core in range(span[0], span[-1] + 1)} & os.sched_getaffinity(0)
    if not cores:
        raise _refusal(f"needs a core of NUMA node {node} ({listing}), and this process may use none of them")
    bind_threads(cores)
    return node


def _refusal(cause: str) -> ConfigError:
    return ConfigError(f"job.numa_binding {cause}; turn it off")
