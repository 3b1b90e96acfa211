"""Times ranks, pairs and groups in turn, over several rounds, so that a disturbance affects all of them alike."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from titan.metrics.ceiling import synchronize
from titan.qualify.measure.pairs import Group
from titan.results.cluster_records import Samples
from titan.runtime.cores import core_wait_s, on_cores
from titan.runtime.progress import note_progress
from titan.runtime.world import World

ROUNDS = 9
_ALONE_S, _TOGETHER_S, _MOST_CALLS = 0.08, 0.025, 1000


def on_slot(world: World, slot: int) -> AbstractContextManager[None]:
    """Binds a CPU rank to the cores of `slot`. One core can be slower than another for minutes, so ranks rotate."""
    return on_cores(slot, torch.get_num_threads()) if world.device.type == "cpu" else nullcontext()


def time_rounds(
    world: World,
    measure: str,
    turns: Sequence[Sequence[Group]],
    operation: Callable[[Group], object],
    amount: float,
    message_bytes: int | None = None,
) -> list[Samples]:
    """Returns each group's rate in each round, as its slowest member saw it.

    The groups of one turn are timed at the same time. Their members call `operation`, which moves or computes `amount`.
    """
    own = [next((group for group in turn if world.rank in group), None) for turn in turns]

    def one_round(number: int, calls: dict[Group, int]) -> dict[Group, tuple[float, float]]:
        found = {}
        for group in own:
            world.barrier()
            note_progress()
            if group is not None:
                with on_slot(world, number + group.index(world.rank)):
                    found[group] = _time(world, group, operation, calls.get(group, 1))
        return found

    one_round(0, {})  # opens the connections and touches new pages
    trial = world.gather(one_round(0, {}))
    calls = {}
    for group in filter(None, own):
        wanted_s, call_s = _TOGETHER_S if len(group) > 1 else _ALONE_S, min(trial[rank][group][0] for rank in group)
        calls[group] = min(math.ceil(wanted_s / call_s), _MOST_CALLS)
    by_rank = world.gather([one_round(number, calls) for number in range(ROUNDS)])
    series = []
    for group in (group for turn in turns for group in turn):
        slowest = [max(by_rank[rank][number][group] for rank in group) for number in range(ROUNDS)]
        values, waits = [amount / seconds for seconds, _ in slowest], [wait for _, wait in slowest]
        series.append(
            Samples(
                measure=measure,
                ranks=list(group),
                values=values,
                message_bytes=message_bytes,
                core_waits=waits if len(group) == 1 else None,
            )
        )
    return series


def _time(world: World, group: Group, operation: Callable[[Group], object], calls: int) -> tuple[float, float]:
    """Returns the seconds of one call, and the share of them in which this rank waited for a core."""
    operation(group)  # synchronizes the members, and lets a GPU raise its clock
    synchronize(world.device)
    waited_s, began = core_wait_s(), time.perf_counter()
    for _ in range(calls):
        operation(group)
    synchronize(world.device)
    seconds = time.perf_counter() - began
    return seconds / calls, min((core_wait_s() - waited_s) / seconds, 1.0)
