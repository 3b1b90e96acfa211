"""Computes medians and ratios over seeds, for values that may be misses, or known only between two validations.

A miss is infinite, and so worse than any number. Lower is better throughout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from titan.results import stats
from titan.results.stats import Estimate

FEWEST_WITH_MISSES = 3  # with two seeds a side, two misses against none happen by chance one time in eight

# These stand in for 0 and infinity under a logarithm. A result that they have moved lies beyond `_FAR`.
_TINY, _HUGE, _FAR = 1e-140, 1e140, 1e15
_DIVERGED_FACTOR = 2


@dataclass(frozen=True)
class SeedValue:
    """What one seed gave. The true value lies between `least` and `value`.

    For a target that was reached, `least` is the validation before. For a miss, it is where the run gave up, and it
    is infinite if the run diverged.
    """

    seed: object
    value: float
    least: float

    @property
    def is_miss(self) -> bool:
        return self.value == math.inf


@dataclass(frozen=True)
class SeedRatio:
    """B / A. The bounds of its interval may be 0 and infinity."""

    value: float | None  # None if the medians of both sides are misses
    interval: tuple[float, float] | None  # None with one seed on a side
    is_paired: bool = False
    is_coarse: bool = False  # the distance between validations decides the interval's width, not the seeds

    def verdict(self, margin: float) -> stats.Verdict:
        return stats.verdict(Estimate(self.value or 1, self.interval), higher_is_better=False, margin=margin)


def typical_over_seeds(values: Sequence[SeedValue], alpha: float = stats.ALPHA) -> Estimate:
    """Returns the median. Its interval reaches back at least to the validation before, so ties do not narrow it."""
    numbers = [one.value for one in values]
    middle = median(numbers)
    if len(numbers) < 2:
        return Estimate(middle, None)
    if all(0 < number < math.inf for number in numbers):
        interval = stats.typical(numbers, alpha).interval
    else:  # Student's t needs numbers, while order statistics need only enough seeds
        interval = stats.order_interval(numbers, alpha)
    if interval is None:
        return Estimate(middle, None)
    earliest = median(one.value if one.is_miss else one.least for one in values)
    return Estimate(middle, (min(interval[0], earliest), max(interval[1], middle)))


def ratio_over_seeds(a: Sequence[SeedValue], b: Sequence[SeedValue], alpha: float = stats.ALPHA) -> SeedRatio:
    """Returns B / A. If both sides ran the same seeds and none missed, each seed is compared with itself."""
    has_misses = any(one.is_miss for one in (*a, *b))
    fewest = min(len(a), len(b))
    is_paired = fewest > 1 and not has_misses and {one.seed for one in a} == {one.seed for one in b}
    if is_paired:
        by_seed = {one.seed: one for one in b}
        b = [by_seed[one.seed] for one in a]

    def estimate(x: Sequence[float], y: Sequence[float]) -> Estimate:
        xs, ys = np.clip(x, _TINY, _HUGE), np.clip(y, _TINY, _HUGE)
        return stats.ratio_of_pairs(xs, ys, alpha) if is_paired else stats.ratio(xs, ys, alpha)

    x, y = ([one.value for one in side] for side in (a, b))
    is_plain = all(0 < number < math.inf for number in (*x, *y))
    value = estimate(x, y).value if is_plain and fewest > 1 else _divide(median(y), median(x))
    if fewest < 2:
        return SeedRatio(value, None)
    if has_misses and fewest < FEWEST_WITH_MISSES:
        return SeedRatio(value, (0, math.inf))
    worst = max((number for number in (*x, *y) if number < math.inf), default=_TINY)
    # Each bound takes the misses in the way that is least favourable to it. A share of 0.5 is halfway between two
    # validations, which does not favour the side that validates more often.
    over_a = estimate(_numbers(a, 0.5), _numbers(b, 0.5, worst)).interval
    over_b = estimate(_numbers(a, 0.5, worst), _numbers(b, 0.5)).interval
    assert over_a and over_b
    # Seeds that tie show no spread, although each value may be almost a validation interval too high.
    least = estimate(_numbers(a, 1), _numbers(b, 0, worst)).value
    most = estimate(_numbers(a, 0, worst), _numbers(b, 1)).value
    low, high = min(over_a[0], least), max(over_b[1], most)
    interval = _unclip(low), _unclip(high)
    return SeedRatio(value, interval, is_paired, is_coarse=least < over_a[0] and most > over_b[1])


def _numbers(values: Sequence[SeedValue], share: float, worst: float | None = None) -> list[float]:
    """Returns each value at `share` of the way from its `least`. Given `worst`, a miss is as low as it can be.

    That is just above `worst`, the highest value of both sides that is no miss. A higher number would add to the
    spread and so hide a difference. Only if all seeds missed does it matter how far they went.
    """
    all_missed = all(one.is_miss for one in values)

    def number(one: SeedValue) -> float:
        if not one.is_miss:
            return one.least + share * (one.value - one.least)
        if worst is None:
            return math.inf
        went = _DIVERGED_FACTOR * worst if one.least == math.inf else one.least
        return max(worst * (1 + 1e-9), went if all_missed else 0)

    return [number(one) for one in values]


def _divide(b: float, a: float) -> float | None:
    if a == b:
        return None if a == math.inf else 1.0
    return b / a if a else math.inf


def _unclip(ratio: float) -> float:
    if ratio < 1 / _FAR:
        return 0.0
    # Rounding must not move a bound that is exactly 1, as with values one validation apart, off it.
    return math.inf if ratio > _FAR else float(f"{ratio:.12g}")


def finite(value: float | None) -> float | None:
    """Returns None in place of infinity, which strict JSON cannot hold."""
    return None if value == math.inf else value


def finite_interval(interval: tuple[float, float] | None) -> tuple[float, float | None] | None:
    """Returns the interval of a ratio for JSON. An upper bound of None means that there is none."""
    return interval and (min(interval[0], _FAR), finite(interval[1]))
