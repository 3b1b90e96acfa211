"""Times one repeated operation on a device."""

import math
import time
from collections.abc import Callable

from titan.metrics.ceiling import synchronize
from titan.runtime.progress import note_progress
from titan.runtime.world import World

_BATCH_S = 0.05
_BATCHES = 5


def time_calls(operation: Callable[[], object], calls: int, world: World) -> float:
    """Returns this rank's seconds for `calls` calls of `operation`, which all ranks start together."""
    synchronize(world.device)
    world.barrier()
    note_progress()
    began = time.perf_counter()
    for _ in range(calls):
        operation()
    synchronize(world.device)
    return time.perf_counter() - began


def seconds_per_call(operation: Callable[[], object], world: World) -> list[float]:
    """Returns this rank's seconds per call in each of a few batches. All ranks make the same number of calls."""

    def batch(calls: int) -> float:
        return time_calls(operation, calls, world) / calls

    batch(1)  # the first call opens connections and touches new pages
    calls = world.max(min(math.ceil(_BATCH_S / batch(2)), 1000))
    return [batch(calls) for _ in range(_BATCHES)]
