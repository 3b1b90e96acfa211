"""Computes confidence intervals and verdicts from one sample per launch.

Timing noise multiplies a value, so all work is done on logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from scipy.special import bdtr, ndtr, ndtri, stdtrit

ALPHA = 0.05
MARGIN = 0.03
LOSS_MARGIN = 0.005  # of a validation loss; at a loss of 3, it is 1.5% of the perplexity
FIRST_LOOK = 3
OUTLIER_FACTOR = 1.75  # a result that is worse by more than this factor is not explained by one slow launch
SETTLED = 0.8  # the statistical power: the chance that the advised launches decide a comparison

_ENOUGH_FOR_OWN_SPREAD, _ENOUGH_FOR_SPREAD = 5, 200
_SHAMOS_EFFICIENCY = 0.7  # relative to the standard deviation, in small samples
_EXTRA = np.unique(np.geomspace(1, 1e6, 150).round().astype(int))  # the numbers of further launches to consider

Verdict = Literal["better", "worse", "changed", "same", "inconclusive", "incomparable"]
Samples = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None


def typical(samples: Samples, alpha: float = ALPHA) -> Estimate:
    """Returns the median. Its interval comes from order statistics, or from Student's t for too few samples."""
    ordered, n = np.sort(samples), len(samples)
    median = float(np.median(ordered))
    if n < 2:
        return Estimate(median, None)
    if interval := order_interval(ordered, alpha):
        return Estimate(median, interval)
    logs = np.log(ordered)
    half_width = stdtrit(n - 1, 1 - alpha / 2) * logs.std(ddof=1) / math.sqrt(n)
    return Estimate(median, (_exp(logs.mean() - half_width), _exp(logs.mean() + half_width)))


def order_interval(samples: Samples, alpha: float = ALPHA) -> tuple[float, float] | None:
    """Returns the median's interval from order statistics, or None if there are too few samples for one."""
    ordered, n = np.sort(samples), len(samples)
    depth = int(np.sum(bdtr(np.arange(n // 2), n, 0.5) <= alpha / 2))
    return (float(ordered[depth - 1]), float(ordered[-depth])) if depth else None


def ratio(a: Samples, b: Samples, alpha: float = ALPHA) -> Estimate:
    """Returns b / a by the Hodges-Lehmann estimator, which resists outliers, or by Welch's t for too few samples."""
    x, y = np.log(a), np.log(b)
    pairs = len(x) * len(y)
    if min(len(x), len(y)) < 2:
        return Estimate(_exp(np.median(y) - np.median(x)), None)
    if not (depth := _rank_depth(len(x), len(y), alpha)):
        return _welch(x, y, alpha)
    low, below, above, high = _ordered_differences(x, y, [depth - 1, (pairs - 1) // 2, pairs // 2, pairs - depth])
    return Estimate(_exp((below + above) / 2), (_exp(low), _exp(high)))


def ratio_in_turns(a: Samples, b: Samples, alpha: float = ALPHA) -> Estimate:
    """Returns b / a for at least two rounds, where a[i] and b[i] ran back to back.

    Paired ratios cancel a drifting machine, while `ratio` is more precise on a steady one. Each gets half of `alpha`,
    so that the narrower interval may be taken.
    """
    estimates = ratio(a, b, alpha / 2), _paired(np.divide(b, a), alpha / 2)
    return min(estimates, key=lambda one: math.log(one.interval[1]) - math.log(one.interval[0]) if one.interval else 0)


def ratio_of_pairs(a: Samples, b: Samples, alpha: float = ALPHA) -> Estimate:
    """Returns b / a for at least two pairs, by Wilcoxon's signed-rank test, or by the paired t for too few."""
    logs, n = np.log(b) - np.log(a), len(a)
    if depth := _signed_rank_depth(n, alpha):
        means = np.sort(np.add.outer(logs, logs)[np.triu_indices(n)] / 2)
        return Estimate(_exp(np.median(means)), (_exp(means[depth - 1]), _exp(means[-depth])))
    half_width = stdtrit(n - 1, 1 - alpha / 2) * logs.std(ddof=1) / math.sqrt(n)
    return Estimate(_exp(logs.mean()), (_exp(logs.mean() - half_width), _exp(logs.mean() + half_width)))


def verdict(change: Estimate, higher_is_better: bool, margin: float = MARGIN) -> Verdict:
    """Returns "same" if the interval lies within `margin` of 1, and "inconclusive" if it otherwise includes 1."""
    if change.interval is None:
        return "inconclusive"
    low, high = change.interval
    if 1 - margin <= low and high <= 1 + margin:
        return "same"
    if low <= 1 <= high:
        return "inconclusive"
    return "better" if (low > 1) == higher_is_better else "worse"


def more_repeats(a: Samples, b: Samples, alpha: float, margin: float) -> int:
    """Returns the further launches per side that decide an inconclusive ratio four times in five.

    A single launch says nothing about the noise, so then it returns the number that a first test needs.
    """
    return more_repeats_for_all([(a, b)], alpha, margin)


def more_repeats_for_all(pairs: Sequence[tuple[Samples, Samples]], alpha: float, margin: float) -> int:
    """Returns the further launches per side that decide all of several ratios four times in five."""
    if (have := min(len(side) for pair in pairs for side in pair)) < 2:
        return FIRST_LOOK - have
    logs = [(np.log(a), np.log(b)) for a, b in pairs]
    spreads = _shrink_spreads(np.array([_spread(x, y) for x, y in logs]), degrees_of_freedom=2 * have - 2)
    each = [_chances_to_settle(x, y, spread, alpha, margin) for (x, y), spread in zip(logs, spreads, strict=True)]
    chances = np.prod(each, axis=0)
    # The chance can dip on the way, so the answer is where it stays high.
    too_few = np.flatnonzero(chances[:-1] < SETTLED)
    return int(_EXTRA[too_few[-1] + 1 if len(too_few) else 0])


def looks(max_repeats: int) -> list[int]:
    """Returns the repeat counts at which a running comparison is tested.

    Each takes a share of alpha, so they are few.
    """
    counts, count = [], FIRST_LOOK
    while count * 1.2 < max_repeats:
        counts.append(count)
        count = math.ceil(count * 1.6)
    return [*counts, max_repeats]


def _exp(power: float) -> float:
    # Two launches at a strict alpha can give bounds beyond a float, which JSON could not hold.
    return math.exp(min(max(power, -700), 700))


def _spread(x: np.ndarray, y: np.ndarray) -> float:
    """Returns one launch's standard deviation by Shamos's estimator, which ignores outliers."""
    sides = (x[-_ENOUGH_FOR_SPREAD:], y[-_ENOUGH_FOR_SPREAD:])
    distances = [np.abs(side[:, None] - side)[np.triu_indices(len(side), 1)] for side in sides]
    # With a quiet side and a noisy one, each must count.
    few = min(map(len, sides)) < _ENOUGH_FOR_OWN_SPREAD
    typical_distance = np.median(np.concatenate(distances)) if few else math.hypot(*map(np.median, distances)) / 2**0.5
    return max(float(typical_distance / (2**0.5 * ndtri(0.75))), 1e-9)


def _shrink_spreads(spreads: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Shrinks the spreads towards their mean, as James and Stein do. Among many, one looks noisiest by chance."""
    logs = np.log(spreads)
    if len(logs) < 4 or not logs.var():
        return spreads
    chance_variance = (len(logs) - 3) / (2 * _SHAMOS_EFFICIENCY * degrees_of_freedom)
    kept = max(1 - chance_variance / (len(logs) * logs.var()), 0)
    return np.exp(logs.mean() + kept * (logs - logs.mean()))


def _chances_to_settle(x: np.ndarray, y: np.ndarray, spread: float, alpha: float, margin: float) -> np.ndarray:
    """Returns, for each count in `_EXTRA`, the chance that the interval then excludes 1 or is within the margin.

    It takes the lower of two chances: if the shift so far is real, and if it is only noise.
    """
    have = np.array([[len(x)], [len(y)]])
    total = have + _EXTRA
    half_width = spread * _half_width_in_errors(len(x) + len(y) - 2, alpha) * np.sqrt((1 / total).sum(0))
    inside = np.clip(math.log1p(margin) - half_width, 0, half_width)
    shift = np.median(y) - np.median(x)
    chances = []
    for mean, variance in (
        (shift, 1 / have - 1 / total),
        (shift * have.min() / total.min(0), _EXTRA / total**2),
    ):
        deviation = spread * np.sqrt(variance.sum(0))
        still_open = sum(ndtr((half_width - at) / deviation) - ndtr((inside - at) / deviation) for at in (mean, -mean))
        chances.append(1 - still_open)
    return np.min(chances, axis=0)


@cache
def _half_width_in_errors(degrees_of_freedom: int, alpha: float) -> np.ndarray:
    """Returns an interval's half-width in standard errors, for each count in `_EXTRA`.

    The last factor is there because rank tests are 95% as efficient as the t-test.
    """
    return stdtrit(degrees_of_freedom + 2 * _EXTRA, 1 - alpha / 2) * math.sqrt(math.pi / 3)


def _paired(ratios: np.ndarray, alpha: float) -> Estimate:
    """Returns the interval of Wilcoxon's signed-rank test, or Student's for too few samples."""
    if not (depth := _signed_rank_depth(len(ratios), alpha)):
        return typical(ratios, alpha)
    means = np.sort(np.sqrt(np.outer(ratios, ratios))[np.triu_indices(len(ratios))])
    return Estimate(float(np.median(means)), (float(means[depth - 1]), float(means[-depth])))


@cache
def _signed_rank_depth(n: int, alpha: float) -> int:
    """Returns how many values of the signed-rank sum lie in a tail of at most alpha / 2."""
    chances = np.ones(1)
    for rank in range(1, n + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    return int(np.sum(np.cumsum(chances) <= alpha / 2))


def _welch(x: np.ndarray, y: np.ndarray, alpha: float) -> Estimate:
    shift = y.mean() - x.mean()
    vx, vy = x.var(ddof=1) / len(x), y.var(ddof=1) / len(y)
    half_width = 0.0
    if vx + vy > 0:
        degrees_of_freedom = (vx + vy) ** 2 / (vx**2 / (len(x) - 1) + vy**2 / (len(y) - 1))
        half_width = stdtrit(degrees_of_freedom, 1 - alpha / 2) * math.sqrt(vx + vy)
    return Estimate(_exp(shift), (_exp(shift - half_width), _exp(shift + half_width)))


@cache
def _rank_depth(n: int, m: int, alpha: float) -> int:
    """Returns how many values of the Mann-Whitney U lie in a tail of at most alpha / 2."""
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
    """Returns the elements at `places` of all differences y[j] - x[i] in ascending order."""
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
