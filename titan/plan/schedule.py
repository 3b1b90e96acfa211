"""Counts the micro-batches that a pipeline rank holds as it goes through its schedule.

It replays the order of passes in `torch.distributed.pipelining`: warmup forward passes, then forward and backward
passes in turns. `memory.py` turns the states into bytes.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from titan.spec.pipeline import STAGES_PER_RANK


class ScheduleState(NamedTuple):
    """A pipeline rank during one action. The tuples have one entry for each of its stages."""

    action: str  # "forward", "backward" or "reduce"
    stage: int
    # "fresh" before the first forward pass, "none" before the first backward pass, then "summed" and "reduced"
    gradients: tuple[str, ...]
    in_flight: tuple[int, ...]  # micro-batches between their forward and backward pass, including this one
    finished: tuple[int, ...]  # micro-batches past their backward pass


@cache
def peak_states(schedule: str, degree: int, rank: int, microbatches: int) -> list[ScheduleState]:
    """Returns the states of one round of the schedule in which the memory of `rank` may peak."""
    stages = STAGES_PER_RANK[schedule]
    passes = stages * microbatches
    group = microbatches // max(1, microbatches // degree)  # an interleaved rank changes stage after this many
    warmup = {"GPipe": passes, "1F1B": degree - 1 - rank, "Interleaved1F1B": group + 2 * (degree - 1 - rank)}[schedule]
    in_flight, finished, gradients, started = [0] * stages, [0] * stages, ["fresh"] * stages, 0
    seen: dict[tuple[str, int, tuple[str, ...]], dict[tuple[int, ...], tuple[int, ...]]] = defaultdict(dict)

    def note(action: str, stage: int) -> None:
        seen[action, stage, tuple(gradients)][tuple(in_flight)] = tuple(finished)

    for number in range(passes):
        while started < min(passes, warmup + number + 1):
            stage = started // group % stages
            in_flight[stage] += 1
            note("forward", stage)
            if gradients[stage] == "fresh":
                gradients[stage] = "none"
            started += 1
        stage = stages - 1 - number // group % stages
        note("backward", stage)
        in_flight[stage], finished[stage], gradients[stage] = in_flight[stage] - 1, finished[stage] + 1, "summed"
        if finished[stage] == microbatches:
            note("reduce", stage)
            gradients[stage] = "reduced"
    # Memory is linear in the counts. Among states that differ only in those, the ones with the highest are enough.
    extremes = {
        ScheduleState(*kind, *max(counts.items(), key=lambda pair: (sum(pair[0]), pair[0][own])))
        for kind, counts in seen.items()
        for own in range(stages)
    }
    return sorted(extremes)
