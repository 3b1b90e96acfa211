"""Finds the commit at which a noisy metric moved."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from titan.bench.interleave import MAX_REPEATS, interleave
from titan.bench.measure import DoesNotRun
from titan.results import stats
from titan.results.loss import CannotJudge, Gap, loss_gap
from titan.spec.record import RunRecord

LEAD = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    status: Literal["confirmed", "ambiguous", "unconfirmed", "no_change"]
    suspects: list[str]  # several only when commits next to the change do not run
    change: stats.Estimate  # across the suspects; without any, between the two ends
    skipped: dict[str, str]


@dataclass
class Bisection:
    commits: list[str]  # oldest first; the first is good and the last bad
    measure: Callable[[str], float]
    lead: int = LEAD
    max_repeats: int = MAX_REPEATS
    margin: float = stats.MARGIN
    skipped: dict[str, str] = field(default_factory=dict)

    def run(self) -> Outcome:
        last = len(self.commits) - 1
        log.info("checking that the two ends differ")
        whole, differ = self._compare(0, last)
        if not differ:
            return Outcome("no_change", [], whole, self.skipped)
        # One wrong turn loses the culprit, and the confirmation shows that. The second search takes more care.
        for lead in (self.lead, 2 * self.lead):
            good, bad = self._search(rises=whole.value > 1, lead=lead)
            log.info(f"confirming {self.commits[bad][:12]} against {self.commits[good][:12]}")
            change, differ = (whole, True) if (good, bad) == (0, last) else self._compare(good, bad)
            suspects = self.commits[good + 1 : bad + 1]
            if differ and (change.value > 1) == (whole.value > 1):
                return Outcome("confirmed" if len(suspects) == 1 else "ambiguous", suspects, change, self.skipped)
        return Outcome("unconfirmed", suspects, change, self.skipped)

    def _sample(self, index: int) -> float:
        """One failure can be the machine's. Two in a row are the commit's."""
        try:
            return self.measure(self.commits[index])
        except DoesNotRun:
            return self.measure(self.commits[index])

    def _compare(self, old: int, new: int) -> tuple[stats.Estimate, bool]:
        turns = interleave(lambda: self._sample(old), lambda: self._sample(new), stats.ALPHA, self.max_repeats)
        for before, after, alpha in turns:
            change = stats.ratio_in_turns(before, after, alpha)
            if (verdict := stats.verdict(change, True, self.margin)) != "inconclusive":
                break
        return change, verdict in ("better", "worse")

    def _search(self, rises: bool, lead: int) -> tuple[int, int]:
        good, bad = 0, len(self.commits) - 1
        while usable := [index for index in range(good + 1, bad) if self.commits[index] not in self.skipped]:
            middle = usable[len(usable) // 2]
            log.info(f"{len(usable) + 1} commits left; trying {self.commits[middle][:12]}")
            match self._is_bad(middle, rises, lead):
                case True:
                    bad = middle
                case False:
                    good = middle
        return good, bad

    def _is_bad(self, index: int, rises: bool, lead: int) -> bool | None:
        """Each round votes for the nearer end, until one end leads by `lead`. None: the commit does not run.

        The ends run again in every round, since the machine's speed may have drifted since they last did.
        """
        votes = 0
        for turn in range(4 * lead + 1):
            try:
                value = self._sample(index)
            except DoesNotRun as error:
                log.warning(f"skipping {error}")
                self.skipped[self.commits[index]] = str(error)
                return None
            ends = [self._sample(end) for end in ((0, -1) if turn % 2 else (-1, 0))]
            votes += 1 if (value > math.sqrt(math.prod(ends))) == rises else -1
            if abs(votes) >= lead:
                break
        return votes > 0


def bisect_loss(commits: list[str], train: Callable[[str], RunRecord]) -> Outcome:
    """Finds the commit at which the loss curve left that of the first. A curve has no noise, so each trains once."""
    record = cache(train)

    @cache
    def gap(commit: str) -> Gap:
        try:
            return loss_gap([record(commits[0])], [record(commit)])
        except CannotJudge as reason:
            raise DoesNotRun(f"{commit[:12]}: its loss cannot be judged against the good commit's: {reason}") from None

    outcome = Bisection(commits, lambda commit: 2 if gap(commit).changed else 1, lead=1).run()
    last = gap((outcome.suspects or commits)[-1])
    return replace(outcome, change=stats.Estimate(last.b / last.a if last.a > 0 else 1, None))
