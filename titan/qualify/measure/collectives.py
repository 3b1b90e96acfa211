"""Measures the bus bandwidth of the collectives that training uses, as nccl-tests defines it."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from titan.micro.timing import seconds_per_call
from titan.results.cluster_records import COLLECTIVES
from titan.runtime.world import World

# PyTorch 2.13 renamed both, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def bus_bytes_per_s(collective: str, message_bytes: int, ranks: int, seconds: float) -> float:
    """Returns the rate on each rank's link. `message_bytes` is the whole buffer, not one rank's shard."""
    trips = 2 if collective == "all_reduce" else 1
    return trips * (ranks - 1) / ranks * message_bytes / seconds


def collective(
    name: str, message_bytes: int, device: torch.device, group: dist.ProcessGroup | None = None
) -> tuple[Callable[[], object], int]:
    """Returns a function that runs the collective, and the bytes of its buffer, rounded to split evenly."""
    size = dist.get_world_size(group)
    # Zeros, since sums of anything else would overflow over the repeats.
    shard = torch.zeros(max(message_bytes // 4 // size, 1), device=device)
    whole = shard.repeat(size)
    arrived = torch.empty_like(whole) if name == "all_to_all" else None
    operations: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: _all_gather(whole, shard, group),
        "reduce_scatter": lambda: _reduce_scatter(shard, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(arrived, whole, group=group),
    }
    return operations[name], whole.nbytes


def measure_collectives(world: World, message_bytes: int) -> list[dict[str, Any]]:
    """Times each collective over all ranks at one message size."""
    rows = []
    for name in COLLECTIVES:
        operation, nbytes = collective(name, message_bytes, world.device)
        by_rank = world.gather(seconds_per_call(operation, world))
        seconds = median(map(max, zip(*by_rank, strict=True)))
        rate = bus_bytes_per_s(name, nbytes, world.size, seconds)
        rows.append({"collective": name, "bytes": nbytes, "seconds": seconds, "bus_bytes_per_s": rate})
    return rows
