"""Bus bandwidth of the collectives that training uses, as nccl-tests defines it."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from titan.micro.timing import seconds_per_call
from titan.runtime.world import World

# PyTorch 2.13 renamed both, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def bus_bytes_per_s(collective: str, message_bytes: int, ranks: int, seconds: float) -> float:
    """What each link of a ring carries. `message_bytes` is the whole buffer, not one rank's shard."""
    trips = 2 if collective == "all_reduce" else 1
    return trips * (ranks - 1) / ranks * message_bytes / seconds


def measure_collectives(world: World, message_bytes: int) -> list[dict[str, Any]]:
    # Zeros, since sums of anything else would overflow over the repeats.
    shard = torch.zeros(max(message_bytes // 4 // world.size, 1), device=world.device)
    whole = shard.repeat(world.size)
    operations: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: _all_gather(whole, shard),
        "reduce_scatter": lambda: _reduce_scatter(shard, whole),
    }
    rows = []
    for name, operation in operations.items():
        by_rank = world.gather(seconds_per_call(operation, world))
        seconds = median(map(max, zip(*by_rank, strict=True)))
        rate = bus_bytes_per_s(name, whole.nbytes, world.size, seconds)
        rows.append({"collective": name, "bytes": whole.nbytes, "seconds": seconds, "bus_bytes_per_s": rate})
    return rows
