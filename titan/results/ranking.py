"""Ranks the cases of a sweep by speed, and tests whether the fastest is significantly faster than each other one."""

from collections.abc import Sequence
from dataclasses import dataclass

from titan.results import stats
from titan.results.groups import Group, took_turns, why_incomparable
from titan.results.read import TORCHBENCH, higher_is_better, speed_metric


@dataclass(frozen=True)
class Ranking:
    metric: str
    cases: list[str]  # by their medians, the fastest first
    close: list[str]  # the cases that the first is not significantly faster than
    lead: stats.Estimate  # the speed of the first divided by that of the second

    @property
    def winner(self) -> str | None:
        return None if self.close else self.cases[0]


def rank_cases(groups: Sequence[Group]) -> list[Ranking]:
    """Returns a ranking for each set of two or more cases that did the same work on the same hardware."""
    sets: list[list[Group]] = []
    for group in groups:
        if group.record.kind != TORCHBENCH and speed_metric(group.record.kind) in group.samples:
            if rivals := next((one for one in sets if not why_incomparable(one[0], group)), None):
                rivals.append(group)
            else:
                sets.append([group])
    return [_rank(rivals) for rivals in sets if len(rivals) > 1]


def _rank(groups: list[Group]) -> Ranking:
    metric = speed_metric(groups[0].record.kind)

    def speeds(group: Group) -> list[float]:
        return [value if higher_is_better(metric) else 1 / value for value in group.samples[metric]]

    first, *others = sorted(groups, key=lambda group: -stats.typical(speeds(group)).value)
    leads = []
    for other in others:
        x, y = speeds(other), speeds(first)
        paired = took_turns(other, first) and len(x) == len(y) == len(first.launches)
        leads.append((stats.ratio_in_turns if paired else stats.ratio)(x, y, stats.ALPHA / len(others)))
    close = [other.label for other, lead in zip(others, leads, strict=True) if stats.verdict(lead, True) != "better"]
    return Ranking(metric, [group.label for group in (first, *others)], close, leads[0])
