"""Times the steps of a microbenchmark, and computes the figures that all of them report."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass

from titan.metrics.memory import take_peak
from titan.micro.timing import time_calls
from titan.runtime.world import World
from titan.spec.micro import Timing
from titan.spec.record_fields import Applied, Summary, WindowRow

_WINDOW_S = 0.2


@dataclass(frozen=True)
class Measurement:
    """The parts of a run record that a benchmark fills."""

    applied: Applied
    summary: Summary
    windows: list[WindowRow]


class Skip(Exception):
    """This device or this release of torch does not support the variant. The message says why."""


def time_window(step: Callable[[], object], steps: int, world: World) -> float:
    """Returns the slowest rank's wall time for `steps` steps that all ranks start together."""
    return max(world.gather(time_calls(step, steps, world)))


def warm_up(
    step: Callable[[], object], world: World, timing: Timing, after: Callable[[], None] = lambda: None
) -> tuple[float, int]:
    """Runs the warm-up steps. Returns their total seconds, and how many steps will fill a window."""
    seconds = []
    for _ in range(timing.warmup_steps):
        seconds.append(time_window(step, 1, world))
        after()
    return sum(seconds), math.ceil(min(_WINDOW_S, timing.seconds) / min(seconds))


def time_windows(
    step: Callable[[], object], steps: int, world: World, timing: Timing, after: Callable[[], None] = lambda: None
) -> list[WindowRow]:
    """Times windows of `steps` steps until they add up to `timing.seconds`. `after` runs after each, untimed."""
    windows: list[WindowRow] = []
    total = 0.0
    gc.freeze()  # a full collection of torch's own objects would take longer than many steps
    try:
        while total < timing.seconds:
            seconds = time_window(step, steps, world)
            after()
            windows.append({"steps": steps, "seconds": seconds})
            total += seconds
    finally:
        gc.unfreeze()
    return windows


def summarize(windows: list[WindowRow], warmup_s: float, world: World) -> Summary:
    steps, seconds = sum(window["steps"] for window in windows), sum(window["seconds"] for window in windows)
    peaks = world.gather(take_peak(world.device).peak_bytes)
    return {
        "steps": steps,
        "seconds": seconds,
        "step_time_s": seconds / steps,
        "warmup_s": warmup_s,
        "peak_memory_bytes": max(peaks),
        "peak_memory_bytes_by_rank": peaks,
    }
