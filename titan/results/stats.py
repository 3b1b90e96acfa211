"""Intervals and verdicts from one sample a launch. Timing noise multiplies, so the work is done on logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from scipy.special import bdtr, ndtri, stdtrit

ALPHA = 0.05
MARGIN = 0.03
FIRST_LOOK = 3

Verdict = Literal["better", "worse", "same", "inconclusive", "incomparable"]
Samples = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None


def typical(samples: Samples, alpha: float = ALPHA) -> Estimate:
    """The median. Its interval comes from order statistics, or from Student's t when there are too few for that."""
    ordered, n = np.sort(samples), len(samples)
    median = float(np.median(ordered))
    if n < 2:
        return Estimate(median, None)
    if depth := int(np.sum(bdtr(np.arange(n // 2), n, 0.5) <= alpha / 2)):
        return Estimate(median, (float(ordered[depth - 1]), float(ordered[-depth])))
    logs = np.log(ordered)
    reach = stdtrit(n - 1, 1 - alpha / 2) * logs.std(ddof=1) / math.sqrt(n)
    return Estimate(median, (_exp(logs.mean() - reach), _exp(logs.mean() + reach)))


def ratio(a: Samples, b: Samples, alpha: float = ALPHA) -> Estimate:
    """b / a by Hodges and Lehmann, which outliers barely move; by Welch when ranks cannot reach `alpha`."""
    x, y = np.log(a), np.log(b)
    pairs = len(x) * len(y)
    if min(len(x), len(y)) < 2:
        return Estimate(_exp(np.median(y) - np.median(x)), None)
    if not (depth := _rank_depth(len(x), len(y), alpha)):
        return _welch(x, y, alpha)
    low, below, above, high = _ordered_differences(x, y, [depth - 1, (pairs - 1) // 2, pairs // 2, pairs - depth])
    return Estimate(_exp((below + above) / 2), (_exp(low), _exp(high)))


def ratio_in_turns(a: Samples, b: Samples, alpha: float = ALPHA) -> Estimate:
    """For at least two rounds, where a[i] and b[i] ran back to back.

    Ratios within rounds cancel a drifting machine, and `ratio` is sharper on a steady one. Each gets half of
    `alpha`, which allows taking whichever interval is narrower.
    """
    estimates = ratio(a, b, alpha / 2), _paired(np.divide(b, a), alpha / 2)
    return min(estimates, key=lambda one: math.log(one.interval[1]) - math.log(one.interval[0]) if one.interval else 0)


def verdict(change: Estimate, higher_is_better: bool, margin: float = MARGIN) -> Verdict:
    if change.interval is None:
        return "inconclusive"
    low, high = change.interval
    if 1 - margin <= low and high <= 1 + margin:
        return "same"
    if low <= 1 <= high:
        return "inconclusive"
    return "better" if (low > 1) == higher_is_better else "worse"


def more_repeats(a: Samples, b: Samples, alpha: float, margin: float) -> int:
    """Further launches a side that settle an inconclusive ratio four times in five, if it and the noise hold."""
    have = min(len(a), len(b))
    change = ratio(a, b, alpha)
    if change.interval is None:
        return FIRST_LOOK - have
    size = abs(math.log(change.value))
    room = max(size, math.log1p(margin) - size)
    spread = math.hypot(_spread(np.log(a)), _spread(np.log(b)))
    # The last term makes up for estimating the spread (Guenther, 1981).
    z = ndtri(1 - alpha / 2)
    return max(math.ceil(((z + ndtri(0.8)) * spread / room) ** 2 + z**2 / 4) - have, 1)


def looks(max_repeats: int) -> list[int]:
    """The repeat counts at which a running comparison is judged. They are few, as each takes a share of alpha."""
    counts, count = [], FIRST_LOOK
    while count * 1.2 < max_repeats:
        counts.append(count)
        count = math.ceil(count * 1.6)
    return [*counts, max_repeats]


def _exp(power: float) -> float:
    # Two launches at a strict alpha can give bounds beyond a float, which JSON could not hold.
    return math.exp(min(max(power, -700), 700))


def _spread(logs: np.ndarray) -> float:
    """A standard deviation that ignores outliers, once there are enough launches to tell them."""
    if len(logs) < 8:
        return float(logs.std(ddof=1))
    return float(np.subtract(*np.percentile(logs, [75, 25]))) / 1.349


def _paired(ratios: np.ndarray, alpha: float) -> Estimate:
    """The interval of Wilcoxon's signed-rank test, or Student's when ranks cannot reach `alpha`."""
    if not (depth := _signed_rank_depth(len(ratios), alpha)):
        return typical(ratios, alpha)
    means = np.sort(np.sqrt(np.outer(ratios, ratios))[np.triu_indices(len(ratios))])
    return Estimate(float(np.median(means)), (float(means[depth - 1]), float(means[-depth])))


@cache
def _signed_rank_depth(n: int, alpha: float) -> int:
    """How many values of the signed-rank sum lie in a tail of at most alpha / 2."""
    chances = np.ones(1)
    for rank in range(1, n + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    return int(np.sum(np.cumsum(chances) <= alpha / 2))


def _welch(x: np.ndarray, y: np.ndarray, alpha: float) -> Estimate:
    shift = y.mean() - x.mean()
    vx, vy = x.var(ddof=1) / len(x), y.var(ddof=1) / len(y)
    reach = 0.0
    if vx + vy > 0:
        freedom = (vx + vy) ** 2 / (vx**2 / (len(x) - 1) + vy**2 / (len(y) - 1))
        reach = stdtrit(freedom, 1 - alpha / 2) * math.sqrt(vx + vy)
    return Estimate(_exp(shift), (_exp(shift - reach), _exp(shift + reach)))


@cache
def _rank_depth(n: int, m: int, alpha: float) -> int:
    """How many values of Mann and Whitney's U lie in a tail of at most alpha / 2."""
    if min(n, m) > 50:
        return max(math.floor(n * m / 2 + 0.5 + ndtri(alpha / 2) * math.sqrt(n * m * (n + m + 1) / 12)), 0)
    # The counts of U are the coefficients of a Gaussian binomial. Python's integers keep them exact.
    few, many = sorted((n, m))
    counts = np.zeros(n * m // 2 + 1, dtype=object)
    counts[0] = 1
    for k in range(1, few + 1):
        counts[many + k :] = counts[many + k :] - counts[: -(many + k)]
        for start in range(k):
            counts[start::k] = np.cumsum(counts[start::k])
    return int(np.sum(np.cumsum(counts) / math.comb(n + m, n) <= alpha / 2))


def _ordered_differences(x: np.ndarray, y: np.ndarray, places: list[int]) -> list[float]:
    """The given places among all differences y[j] - x[i] in rising order."""
    if len(x) * len(y) <= 100_000:
        return np.partition(np.subtract.outer(y, x), places, axis=None)[places].tolist()
    # Listing every pair would take quadratic time and memory, so halve the range and count instead.
    x, y, found = np.sort(x), np.sort(y), []
    for place in places:
        low, high = y[0] - x[-1] - 1, y[-1] - x[0]
        while high - low > 1e-12:
            middle = (low + high) / 2
            if np.searchsorted(y, x + middle, side="right").sum() > place:
                high = middle
            else:
                low = middle
        # Without the rounding, tied samples would differ by the search's last step.
        found.append(round(high, 10))
    return found
