"""Picks the winner. Screening runs choose one challenger, and a final comparison tests it against the user's settings.

The fastest of several noisy candidates looks faster than it is. So the gain comes only from the final's new launches.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median

from titan.bench.interleave import in_turn, interleave
from titan.results import stats
from titan.tune.results import CandidateStatus, Entry, Sample, Tuning

# After each screening round, a challenger is dropped if even its fastest steps are this far behind the leader's median.
SLACK = (0.25, 0.05, 0.0)

log = logging.getLogger(__name__)


class Disqualified(Exception):
    """A candidate does not run, or its loss differs from that of the user's settings."""

    def __init__(self, status: CandidateStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def select_winner(
    current: Entry, challengers: Sequence[Entry], top: int, measure: Callable[[Entry], Sample], max_repeats: int
) -> Tuning:
    """Screens the first `top` challengers that run, and compares the best of them with `current`."""

    def run(entry: Entry, samples: list[Sample]) -> float:
        try:
            samples.append(measure(entry))
        except Disqualified as error:
            entry.status, entry.reason = error.status, str(error)
            raise
        entry.status = "measured"
        return samples[-1].speed

    def screen(entry: Entry) -> None:
        with suppress(Disqualified):
            run(entry, entry.screening_runs)

    screen(current)
    for entry in challengers:
        if len(_running(challengers)) < top:
            screen(entry)
    tried = [entry for entry in challengers if entry.status != "untried"]
    for number, slack in enumerate(SLACK):
        if number and len(left := _running(tried)) > 1:
            for entry in in_turn(left, number):
                screen(entry)
        _drop_losers(_running(tried), slack)

    # If the leader fails in the final, the next one takes its place.
    ranked = [entry for entry in tried if entry.status in ("measured", "dropped")]
    for finalist in sorted(ranked, key=lambda entry: (entry.status == "dropped", -_screening_speed(entry))):
        if not current.screening_runs:
            finalist.status, finalist.reason = "measured", ""
            return Tuning(current, tried, finalist)
        if current.status == "measured":
            with suppress(Disqualified):
                gain = _final(current, finalist, run, max_repeats)
                winner = finalist if stats.verdict(gain, True) == "better" else current
                return Tuning(current, tried, winner, finalist, gain)
    return Tuning(current, tried, current if current.screening_runs else None)


def _running(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.status == "measured"]


def _screening_speed(entry: Entry) -> float:
    return median(sample.speed for sample in entry.screening_runs)


def _drop_losers(entries: list[Entry], slack: float) -> None:
    """Drops the clearly slower candidates. A disturbance only slows a launch, so each counts with its best speed."""
    if not entries:
        return
    leader = max(entries, key=_screening_speed)
    leading_speed = _screening_speed(leader)
    for entry in entries:
        if max(sample.best_speed for sample in entry.screening_runs) < (1 - slack) * leading_speed:
            entry.status = "dropped"
            entry.reason = f"{1 - _screening_speed(entry) / leading_speed:.0%} slower than {leader.name}"
            log.info(f"dropping {entry.name}: {entry.reason}")


def _final(
    current: Entry, finalist: Entry, run: Callable[[Entry, list[Sample]], float], max_repeats: int
) -> stats.Estimate:
    log.info(f"final comparison: {finalist.name} against the current settings")
    current.final.clear()
    finalist.reason = ""
    sides = (lambda: run(current, current.final)), (lambda: run(finalist, finalist.final))
    for before, after, alpha in interleave(*sides, stats.ALPHA, max_repeats):
        gain = stats.ratio_in_turns(before, after, alpha)
        # Stopping early for a gain that looks too small to matter cannot cause a false claim.
        if stats.verdict(gain, True) != "inconclusive" or gain.value < 1 + stats.MARGIN:
            break
    return gain
