"""Finds the lasting changes in one series, and tells them apart from outliers and from flapping between two levels.

It works on logarithms. It first removes any flapping, then fits constant levels with capped errors, and finally drops
the levels that are too brief or too close to their neighbour.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from titan.results.stats import Samples

MIN_CHANGE = 0.025
LASTING = 5  # the points at a new level that make a change lasting
_CAP = 3.0  # in a fit, a point's error counts up to this many standard deviations
_LEAST_NOISE = 0.003


@dataclass(frozen=True)
class Change:
    """A step in a series. `index` is the first point at the new level, and `ratio` is the new level / the old."""

    index: int
    ratio: float


@dataclass(frozen=True)
class Findings:
    changes: list[Change]
    outliers: list[int]
    flap_ratio: float | None
    levels: list[float]  # the fitted value of each point
    oldest_off: int = 0  # the number of points at the start that are off their level, all on one side
    newest_off: int = 0  # the same at the end


def find_changes(values: Samples, min_change: float = MIN_CHANGE) -> Findings:
    """Analyzes a series of positive values. A change below the fraction `min_change` is ignored."""
    logs = np.log(values)
    if len(logs) < 2 * LASTING:
        return Findings([], [], None, [float(np.median(values))] * len(logs))
    lift = _flapping(logs)
    flattened = logs - lift
    starts = _lasting(flattened, _segment(flattened, _noise(flattened)), min_change)
    # Differences between neighbours understate slow noise, so fit again with the residuals of the first fit.
    noise = max(_noise(flattened), _deviation(flattened - _levels(flattened, starts)))
    starts = _lasting(flattened, _segment(flattened, noise), min_change)
    levels = _levels(flattened, starts)
    return Findings(
        changes=[Change(start, math.exp(levels[start] - levels[start - 1])) for start in starts],
        outliers=np.flatnonzero(np.abs(flattened - levels) > max(4 * noise, math.log1p(min_change))).tolist(),
        flap_ratio=math.exp(lift.max()) if lift.any() else None,
        levels=np.exp(levels + lift).tolist(),
        oldest_off=_last_points_off((flattened - levels)[::-1], _noise(flattened), min_change),
        newest_off=_last_points_off(flattened - levels, _noise(flattened), min_change),
    )


def _last_points_off(errors: np.ndarray, least_noise: float, min_change: float) -> int:
    """Returns how many points at the end are off their level, all on one side.

    The noise is estimated without them. Otherwise a large drop in a short series would raise its own threshold.
    """
    noise = max(least_noise, _deviation(errors[: 1 - LASTING]))
    is_off = errors * np.sign(errors[-1]) > max(4 * noise, math.log1p(min_change))
    return int(np.cumprod(is_off[::-1]).sum())


def _deviation(errors: np.ndarray) -> float:
    """Returns the standard deviation of the errors, leaving out those far from zero."""
    sizes = np.abs(errors)
    deviation = 1.5 * float(np.quantile(sizes, 0.6))
    for _ in range(3):
        deviation = math.sqrt(np.mean(sizes[sizes <= 3.3 * deviation] ** 2))
    return max(deviation, _LEAST_NOISE)


def _noise(logs: np.ndarray) -> float:
    """Returns the standard deviation of one point, estimated from the differences between neighbours."""
    return _deviation(np.diff(logs) / math.sqrt(2))


def _flapping(logs: np.ndarray) -> np.ndarray:
    """Returns how far flapping lifts each point: the gap between the two levels, or zero."""
    steps, none = np.diff(logs), np.zeros_like(logs)
    # If the series alternates strictly, only points that are two apart show the noise.
    quiet = min(np.quantile(np.abs(steps), 0.25), np.quantile(np.abs(logs[2:] - logs[:-2]), 0.25))
    jumps = np.sort(np.abs(steps)[np.abs(steps) > max(6 * quiet, 0.05)])
    if len(jumps) < 3:
        return none
    # A median weighted by size, so that many small jumps, which are noise, cannot outvote a few large ones.
    gap = float(jumps[np.searchsorted(np.cumsum(jumps**2), np.sum(jumps**2) / 2)])
    upper = _upper_level(steps, gap)
    switches = np.flatnonzero(np.diff(upper))
    residuals = steps - gap * np.diff(upper)
    noise = _deviation(residuals)
    explained = np.abs(residuals) < 3.3 * noise
    alike = switches[explained[switches]]
    # An outlier also makes two equal jumps, so one-point visits count only when there are many of them.
    sustained = len(alike) - 2 * np.sum(np.diff(alike) == 1)
    # One other jump may be a lasting change. More suggest that the equal ones are outliers that happen to match.
    other_jumps = max(int(np.sum(~explained)) - 1, 0)
    repeated = (len(alike) - other_jumps >= 3 and sustained >= 2) or len(alike) - other_jumps >= 8
    both_levels_used = min(upper.sum(), len(upper) - upper.sum()) >= LASTING
    if not (repeated and both_levels_used and gap > 6 * noise and np.median(np.diff(switches)) <= 4 * LASTING):
        return none
    # Whole visits give the gap more exactly than single steps, and its error would look like a change.
    visits = np.split(logs, switches + 1)
    gaps = [abs(np.median(after[:LASTING]) - np.median(before[-LASTING:])) for before, after in pairwise(visits)]
    return upper * float(np.median(gaps))


def _upper_level(steps: np.ndarray, gap: float) -> np.ndarray:
    """Returns 1 for each point on the upper level, chosen so that subtracting `gap` gives the smoothest series."""
    low = high = 0.0
    came_from = []
    for step in steps.tolist():
        to_low = (low + abs(step), high + abs(step + gap))
        to_high = (low + abs(step - gap), high + abs(step))
        came_from.append((to_low[1] < to_low[0], to_high[1] <= to_high[0]))
        low, high = min(to_low), min(to_high)
    path = [high < low]
    for choice in reversed(came_from):
        path.append(choice[path[-1]])
    return np.array(path[::-1], dtype=int)


def _segment(logs: np.ndarray, noise: float) -> list[int]:
    """Returns where new levels start in the best piecewise-constant fit. Each level has a penalty."""
    scaled = logs / noise
    candidates = np.unique(np.round(scaled * 4)) / 4
    penalty = 4 * math.log(max(len(logs), 40))
    # For each candidate level: the cheapest fit that ends on it, and where that fit's last level began.
    cost, began = np.zeros(len(candidates)), np.zeros(len(candidates), dtype=int)
    last_start = [0]
    for index, value in enumerate(scaled):
        fresh = cost.min() + penalty
        began[cost > fresh] = index
        cost = np.minimum(cost, fresh) + np.minimum((value - candidates) ** 2, _CAP**2)
        last_start.append(int(began[cost.argmin()]))
    starts = [len(logs)]
    while start := last_start[starts[-1]]:
        starts.append(start)
    return starts[:0:-1]


def _lasting(logs: np.ndarray, starts: list[int], min_change: float) -> list[int]:
    """Returns `starts` without the levels that are too brief, or too close to the one before."""
    kept: list[int] = []
    level = None
    for start, end in pairwise([0, *starts, len(logs)]):
        here = np.median(logs[start:end])
        if end - start >= LASTING and (level is None or abs(here - level) >= math.log1p(min_change)):
            if level is not None:
                kept.append(start)
            level = here
    # A dropped level joins its neighbour and moves it, which can leave a kept change smaller than it was judged to be.
    while kept:
        sizes = np.abs(np.diff([np.median(part) for part in np.split(logs, kept)]))
        if sizes.min() >= math.log1p(min_change):
            break
        del kept[int(sizes.argmin())]
    return kept


def _levels(logs: np.ndarray, starts: list[int]) -> np.ndarray:
    """Returns for each point the median of its level."""
    return np.concatenate([np.full(len(part), np.median(part)) for part in np.split(logs, starts)])
