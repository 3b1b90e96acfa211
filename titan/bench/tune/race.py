"""Heats choose one challenger, and a final of new launches compares it with the user's settings.

The fastest of several noisy candidates looks faster than it is. So no launch of the heats counts towards the gain.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median

from titan.bench.interleave import in_turn, interleave
from titan.results import stats
from titan.results.tuning import Entry, Fate, Sample, Tuning

# After each heat: how far behind the leader's median even a challenger's fastest steps must be for it to be dropped.
SLACK = (0.25, 0.05, 0.0)

log = logging.getLogger(__name__)


class Unfit(Exception):
    """An entry does not run, or not as it should."""

    def __init__(self, fate: Fate, reason: str) -> None:
        super().__init__(reason)
        self.fate = fate


def race(
    current: Entry, challengers: Sequence[Entry], top: int, measure: Callable[[Entry], Sample], max_repeats: int
) -> Tuning:
    """The first `top` of `challengers` that run take part."""

    def run(entry: Entry, samples: list[Sample]) -> float:
        try:
            samples.append(measure(entry))
        except Unfit as error:
            entry.fate, entry.reason = error.fate, str(error)
            raise
        entry.fate = "measured"
        return samples[-1].speed

    def heat(entry: Entry) -> None:
        with suppress(Unfit):
            run(entry, entry.heats)

    heat(current)
    for entry in challengers:
        if len(_running(challengers)) < top:
            heat(entry)
    tried = [entry for entry in challengers if entry.fate != "untried"]
    for number, slack in enumerate(SLACK):
        if number and len(left := _running(tried)) > 1:
            for entry in in_turn(left, number):
                heat(entry)
        _drop_losers(_running(tried), slack)

    # Should the leader fail in the final, the next takes its place.
    ranked = [entry for entry in tried if entry.fate in ("measured", "dropped")]
    for finalist in sorted(ranked, key=lambda entry: (entry.fate == "dropped", -_pace(entry))):
        if not current.heats:
            finalist.fate, finalist.reason = "measured", ""
            return Tuning(current, tried, finalist)
        if current.fate == "measured":
            with suppress(Unfit):
                gain = _final(current, finalist, run, max_repeats)
                winner = finalist if stats.verdict(gain, True) == "better" else current
                return Tuning(current, tried, winner, finalist, gain)
    return Tuning(current, tried, current if current.heats else None)


def _running(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.fate == "measured"]


def _pace(entry: Entry) -> float:
    return median(sample.speed for sample in entry.heats)


def _drop_losers(entries: list[Entry], slack: float) -> None:
    """A disturbance only slows a launch, so a loser is judged by its best moment."""
    leader = max(entries, key=_pace, default=None)
    for entry in entries:
        if leader and max(sample.best_speed for sample in entry.heats) < (1 - slack) * _pace(leader):
            entry.fate, entry.reason = "dropped", f"{1 - _pace(entry) / _pace(leader):.0%} slower than {leader.name}"
            log.info(f"dropping {entry.name}: {entry.reason}")


def _final(
    current: Entry, finalist: Entry, run: Callable[[Entry, list[Sample]], float], max_repeats: int
) -> stats.Estimate:
    log.info(f"the final: {finalist.name} against the current settings")
    current.final.clear()
    finalist.reason = ""
    sides = (lambda: run(current, current.final)), (lambda: run(finalist, finalist.final))
    for before, after, alpha in interleave(*sides, stats.ALPHA, max_repeats):
        gain = stats.ratio_in_turns(before, after, alpha)
        # Giving up on a gain that looks too small to matter adds no false claim.
        if stats.verdict(gain, True) != "inconclusive" or gain.value < 1 + stats.MARGIN:
            break
    return gain
