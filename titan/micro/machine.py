"""The worker of `titan machine`: every rank measures its own ceilings at the same time, then the links between."""

import socket
import sys
from pathlib import Path
from statistics import median
from typing import Any

import torch

from titan.metrics.ceiling import matmul_flops_per_s
from titan.metrics.environment import describe_environment
from titan.metrics.memory import take_peak
from titan.micro.collectives import measure_collectives
from titan.micro.timing import seconds_per_call
from titan.runtime.dtypes import compute_dtype, dtype_name
from titan.runtime.world import World, join_world
from titan.spec.config import Training
from titan.spec.record import RunRecord

MIB = 2**20
SLOW = 0.85  # of the other ranks' median
_ROUNDS = 3


def memory_bytes_per_s(world: World) -> float:
    """Bytes read plus bytes written in a copy that is larger than the caches."""
    source = torch.ones((1024 if world.device.type == "cuda" else 256) * MIB // 4, device=world.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(seconds_per_call(lambda: target.copy_(source), world))


def slow_ranks(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    found = []
    for key in ("matmul_flops_per_s", "memory_bytes_per_s"):
        for one in ranks:
            others = [other[key] for other in ranks if other is not one]
            if others and (ratio := one[key] / median(others)) < SLOW:
                found.append({"rank": one["rank"], "host": one["host"], "measure": key, "ratio": ratio})
    return found


def message_sizes(largest_bytes: int) -> list[int]:
    sizes = [largest_bytes]
    while sizes[-1] >= 8 * 2**12:
        sizes.append(sizes[-1] // 8)
    return sizes[::-1]


def measure_machine(world: World, largest_mib: int | None) -> RunRecord:
    gpu = world.device.type == "cuda"
    dtype = compute_dtype(Training(), world.device.type)
    record = RunRecord(kind="machine", environment=describe_environment(world.device))
    record.applied = {"device": world.device.type, "dtype": dtype_name(dtype)}
    # A rank is slow only if even its best round is; one disturbed round says nothing about it.
    rounds = [(matmul_flops_per_s(world.device, dtype), memory_bytes_per_s(world)) for _ in range(_ROUNDS)]
    matmul, memory = map(max, zip(*rounds, strict=True))
    own = {"rank": world.rank, "host": socket.gethostname(), "matmul_flops_per_s": matmul, "memory_bytes_per_s": memory}
    ranks = world.gather(own | {"memory_capacity_bytes": take_peak(world.device).capacity_bytes})
    sizes = message_sizes((largest_mib or (1024 if gpu else 32)) * MIB) if world.size > 1 else []
    collectives = [row for size in sizes for row in measure_collectives(world, size)]
    record.summary = {"ranks": ranks, "slow_ranks": slow_ranks(ranks), "collectives": collectives}
    record.finish("ok")
    return record


def work(device: str, largest_mib: int | None) -> RunRecord | None:
    """The record on rank 0, and None on the others."""
    world = join_world(device, timeout_s=600, facts={"--max-mib": largest_mib or None})
    record = measure_machine(world, largest_mib)
    world.close()
    return record if world.rank == 0 else None


if __name__ == "__main__":
    out, device, largest_mib = sys.argv[1:]
    if result := work(device, int(largest_mib)):
        result.write(Path(out))
