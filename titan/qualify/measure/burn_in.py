"""The burn-in: it keeps all ranks under load with work whose every result is checked, and reads the GPUs' sensors."""

import operator
import time
from functools import reduce
from statistics import fmean
from typing import Any

import torch

from titan.metrics.ceiling import synchronize
from titan.metrics.corruption import Mismatch, Work, find_mismatches, make_works
from titan.metrics.telemetry import NoTelemetry, Telemetry, open_telemetry
from titan.qualify.measure.probes import matmul_size
from titan.qualify.measure.rounds import on_slot
from titan.results.cluster_records import Samples
from titan.runtime import torchrun
from titan.runtime.cores import core_wait_s
from titan.runtime.progress import note_progress
from titan.runtime.world import World

INTERVALS = 30
_SLICE_S = 1.0  # the time between two barriers, and between two readings of a GPU


class _Watch:
    """Collects the sensor readings of one GPU, until its first error."""

    def __init__(self, device: torch.device) -> None:
        self.problem: str | None = None
        self._card: Telemetry | None = None
        self._readings: list[dict[str, Any]] = []
        self.intervals: list[dict[str, Any]] = []
        try:
            self._card = open_telemetry(device)
        except NoTelemetry as error:
            self.problem = str(error)

    def read(self) -> None:
        try:
            if self._card and not self.problem:
                self._readings.append(self._card.read())
        except NoTelemetry as error:
            self.problem = str(error)

    def end_interval(self) -> None:
        combine: dict[str, Any] = {"sm_clock_mhz": fmean, "power_w": fmean, "clock_events": _union}
        if readings := self._readings:
            known = {key: [one[key] for one in readings if one[key] is not None] for key in readings[0]}
            self.intervals.append({key: combine.get(key, max)(seen) if seen else None for key, seen in known.items()})
        self._readings = []


def _union(masks: list[int]) -> int:
    return reduce(operator.or_, masks)


def burn_in(
    world: World, dtype: torch.dtype, seconds: float
) -> tuple[list[Samples], list[Mismatch], list[dict[str, Any]]]:
    """Returns each rank's matmul rate in each interval, the wrong results, and each GPU's readings."""
    size, watch = matmul_size(world), _Watch(world.device)
    matmul, *others = works = make_works(world, dtype, 0, size)
    slices = max(1, round(seconds / INTERVALS / _SLICE_S))
    # The first calls load kernels and set up NCCL, so they come before the clock starts.
    for work in works:
        work.repeat()
    synchronize(world.device)
    world.barrier()
    rates, waits, start = [], [], time.perf_counter()
    for interval in range(INTERVALS):
        timed = []
        for number in range(interval * slices, (interval + 1) * slices):
            world.barrier()
            note_progress()
            with on_slot(world, number + torchrun.place().local_rank):
                timed.append(_repeat_until(start + seconds * (number + 1) / slices / INTERVALS, matmul, world.device))
            _queue(matmul, world.device)
            watch.read()  # while the card is at work, and outside the timing
            for work in others:
                work.repeat()
            synchronize(world.device)
        calls, busy_s, waited_s = map(sum, zip(*timed, strict=True))
        rates.append(2 * size**3 * calls / busy_s)
        waits.append(min(waited_s / busy_s, 1.0))
        watch.end_interval()
    own = Samples(measure="sustained_matmul", ranks=[world.rank], values=rates, core_waits=waits)
    cards = world.gather({"problem": watch.problem, "intervals": watch.intervals})
    return world.gather(own), find_mismatches(world, works), cards


def _queue(work: Work, device: torch.device) -> None:
    for _ in range(16 if device.type == "cuda" else 1):
        work.repeat()


def _repeat_until(end: float, work: Work, device: torch.device) -> tuple[float, float, float]:
    """Repeats `work` until the time `end`. Returns the repeats, their seconds, and the run-queue delay within those."""
    repeats, began, waited_s = work.repeats, time.perf_counter(), core_wait_s()
    while work.repeats == repeats or time.perf_counter() < end:
        _queue(work, device)
        synchronize(device)
    return work.repeats - repeats, time.perf_counter() - began, core_wait_s() - waited_s
