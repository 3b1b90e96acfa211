"""Names a rank that holds the others back.

Step times cannot show it, since every rank waits for the slowest. Each rank's own time can: see `own_time.py`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from titan.metrics.own_time import COMPUTE, DATA, DOUBT, HOST, HOST_BOUND, STALLS, STEPS

SLOWER = 1.25
SLOWER_CORE = 1.6  # for computing on a CPU, where a core's speed depends on what its neighbours do
PARTS, SLOW_PARTS = 5, 4  # of the steady steps
LEAST_SHARE, LEAST_EXCESS_S = 0.03, 0.002  # of a step
_CAUSES = {"compute": COMPUTE, "stalls": STALLS, "data": DATA}
_OWN = list(_CAUSES.values())


class Seat(NamedTuple):
    host: str
    # Counts that the cost of its pipeline stages is some weighted sum of. Ranks with equal counts do equal work.
    work: tuple[float, ...] = (1.0,)


class Finding(NamedTuple):
    straggler: dict[str, Any] | None
    own_s: list[float] | None  # a step, by rank
    waits_s: dict[str, float]  # what all the steps lost, by cause
    slow: Sequence[dict[str, Any]] = ()  # the `rank` and `ratio` of every straggler, the worst too


def find_straggler(stretches: np.ndarray, seats: Sequence[Seat], step_s: float, on_cpu: bool) -> Finding:
    """`stretches` is [rank, stretch, column], and `step_s` the job's time for a steady step."""
    if not (steps := stretches[0, :, STEPS].sum()):
        return Finding(None, None, {})
    own_s = (stretches[..., _OWN].sum((1, 2)) / steps).tolist()
    waits_s = {"data": float(stretches[..., DATA].max(0).sum())}
    if len(seats) < 2 or steps < PARTS:
        return Finding(None, own_s, waits_s)
    parts = np.stack([part.sum(1) for part in np.array_split(stretches, PARTS, axis=1)], axis=1)
    own, usual = parts[..., _OWN], _usual(parts[..., _OWN], seats, on_cpu)
    excess, counts = own - usual, parts[..., STEPS]
    allowed = usual.sum(2) * (SLOWER - 1)
    if on_cpu:  # computing longer counts only beyond the wider limit
        allowed += np.clip(excess[..., 0], 0, usual[..., 0] * (SLOWER_CORE - SLOWER))
    allowed = np.maximum(allowed, counts * max(LEAST_SHARE * step_s, LEAST_EXCESS_S))
    late = excess.sum(2) - parts[..., DOUBT] > allowed
    # Where hosts set the pace, the GPUs of those a little ahead do all their idling within waits, and seem far faster.
    slow_host = parts[..., HOST] - parts[..., DOUBT] > SLOWER_CORE * _usual(parts[..., [HOST]], seats, False)[..., 0]
    slow = (late & (slow_host | (parts[..., HOST_BOUND] <= counts / 2))).sum(1) >= SLOW_PARTS
    ratios = own.sum((1, 2)) / usual.sum((1, 2)).clip(min=1e-9)
    if not (slow := slow & (ratios > SLOWER)).any():
        return Finding(None, own_s, waits_s)
    rank = int(np.where(slow, ratios, 0).argmax())
    by_cause = dict(zip(_CAUSES, excess[rank].sum(0).tolist(), strict=True))
    cause = max(by_cause, key=by_cause.__getitem__)
    waits_s["straggler"] = max(by_cause["compute"] + by_cause["stalls"], 0)
    named = {"rank": rank, "ratio": float(ratios[rank]), "cause": cause, "host": seats[rank].host}
    return Finding(named, own_s, waits_s, [{"rank": int(r), "ratio": float(ratios[r])} for r in slow.nonzero()[0]])


def _usual(own: np.ndarray, seats: Sequence[Seat], on_cpu: bool) -> np.ndarray:
    """What the other ranks would take for each rank's work. Both are [rank, part, cause], with computing first."""
    equals = defaultdict(list)
    for rank, seat in enumerate(seats):
        equals[seat.work].append(rank)
    usual = np.empty_like(own)
    for work, ranks in equals.items():
        if len(ranks) > 1:
            usual[ranks] = _middle(own[ranks])
            continue
        # A stage without an equal. Whatever the weights, it costs at most the largest ratio of counts times another.
        others = np.delete(own, ranks, axis=0)
        counts = np.delete([seat.work for seat in seats], ranks, axis=0)
        others[..., 0] *= (np.array(work) / counts.clip(min=1e-9)).max(1)[:, None]
        usual[ranks] = _middle(others)
        if on_cpu:  # that bound is generous, and must not hide stalls
            usual[ranks, :, 0] = np.minimum(usual[ranks, :, 0], own[ranks, :, 0])
    return usual


def _middle(own: np.ndarray) -> np.ndarray:
    """In each part, the figures of the median rank. Of two, the faster is the norm."""
    middle = own.sum(2).argsort(0)[(len(own) - 1) // 2]
    return own[middle, np.arange(own.shape[1])]
