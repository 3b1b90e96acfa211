"""Turns a series of results into a trend for each metric, with its lasting changes and its flapping.

A point is one launch, or all repeats of a case in one sweep.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from statistics import median

from titan.results.changes import Change, Findings, find_changes
from titan.results.compare import check_selection, metric_name, selected
from titan.results.groups import Group, group_launches
from titan.results.loss import LOSS, final_loss, why_losses_differ
from titan.results.read import Launch, Results, higher_is_better


@dataclass(frozen=True)
class Trend:
    """One metric of one case over time."""

    metric: str
    points: list[list[Launch]]  # all points of its case, including those without a usable value
    indices: list[int]  # of the points that have a value
    values: list[float]
    findings: Findings
    has_ended: bool = False  # newer results lack it
    min_change: float | None = None  # its own threshold, in place of the history's
    is_optional: bool = False  # it is shown, and takes no part in the verdict

    def describe(self, change: Change) -> str:
        return f"{abs(change.ratio - 1):.1%} {'higher' if change.ratio > 1 else 'lower'}"

    def true_ratio(self, change: Change) -> float | None:
        """Returns the change's ratio, or None if one of its levels is not a positive number."""
        return change.ratio

    def other_cause(self, change: Change) -> str:
        """Returns a difference in the settings that explains `change` without a regression, or ""."""
        before = self.around(change)[0]
        return why_losses_differ(before.record, self.launches[-1].record) if self.metric == LOSS else ""

    def why_without_level(self) -> str:
        """Returns why no point has a value that could change, or "" if one has."""
        return ""

    def is_worse(self, change: Change) -> bool:
        return (change.ratio > 1) != higher_is_better(self.metric)

    def around(self, change: Change) -> tuple[Launch, Launch]:
        """Returns the last launch at the old level and the first at the new."""
        return self.points[self.indices[change.index - 1]][0], self.points[self.indices[change.index]][0]

    @property
    def launches(self) -> list[Launch]:
        """The first launch of each point that has a value."""
        return [self.points[index][0] for index in self.indices]

    @property
    def newest(self) -> Change | None:
        """The change in the newest points, if they are off the level but too few to form a new one."""
        start = len(self.values) - self.findings.newest_off
        return Change(start, median(self._ratios[start:])) if self.findings.newest_off else None

    @property
    def oldest(self) -> Change | None:
        """The change from the oldest points to the first level, if they are off it but too few to form their own."""
        end = self.findings.oldest_off
        return Change(end, 1 / median(self._ratios[:end])) if 0 < end < len(self.values) else None

    @property
    def _ratios(self) -> list[float]:
        return [value / level for value, level in zip(self.values, self.findings.levels, strict=True)]

    def regression(self, min_change: float) -> Change | None:
        """Returns the decline from the best lasting level to the present one, or None if there is none."""
        standing, ratio, min_change = [], 1.0, self.min_change or min_change
        for change in reversed(self.findings.changes):
            ratio *= change.ratio
            if self.is_worse(since := Change(change.index, ratio)) and max(ratio, 1 / ratio) >= 1 + min_change:
                standing.append(since)
        return max(standing, key=lambda change: max(change.ratio, 1 / change.ratio), default=None)


def series_of(results: Results) -> list[Group]:
    """An edit to a preset can be the very change to find, so it does not start a new series."""
    return group_launches(results.launches, trust_names=True)


def find_trends(
    results: Results,
    groups: list[Group],
    patterns: Sequence[str],
    min_change: float,
    others: Sequence[tuple[str, str]] = (),
) -> dict[str, Trend]:
    """Returns the trend of each metric that `patterns` select, by its full name. They may also select `others`."""
    labels = [group.label for group in groups] if len(groups) > 1 else [""] * len(groups)
    metrics = [[*group.samples, *([LOSS] if _records_loss(group) else [])] for group in groups]
    known = [(label, metric) for label, names in zip(labels, metrics, strict=True) for metric in names]
    check_selection(patterns, [*known, *others])
    trends = {}
    ended = ended_cases(groups, results.launches)
    for label, group, names, case_has_ended in zip(labels, groups, metrics, ended, strict=True):
        points = _points(group)
        for metric in names:
            if selected(patterns, metric, name := metric_name(label, metric)):
                samples = [_values(point, metric) for point in points]
                indices = [index for index, found in enumerate(samples) if found]
                values = [median(samples[index]) for index in indices]
                has_ended = case_has_ended or not samples[-1]
                trends[name] = Trend(metric, points, indices, values, find_changes(values, min_change), has_ended)
    return trends


def ended_cases(groups: Sequence[Group], launches: Sequence[Launch]) -> list[bool]:
    """Returns for each group whether it has stopped running, while others among `launches` go on."""
    times = _start_times(launches)
    all_times = sorted(set(times.values()))
    return [_has_ended([times[point_of(point[0])] for point in _points(group)], all_times) for group in groups]


def _records_loss(group: Group) -> bool:
    return group.record.kind == "train" and any(final_loss(launch.record) for launch in group.launches)


def _values(point: list[Launch], metric: str) -> list[float]:
    is_loss = metric == LOSS and point[0].record.kind == "train"
    found = [final_loss(launch.record) if is_loss else launch.metrics.get(metric) for launch in point]
    return [value for value in found if value is not None]


def point_of(launch: Launch) -> str:
    return str(launch.sweep or launch.path)


def _start_times(launches: Sequence[Launch]) -> dict[str, datetime]:
    """Returns when each point began. All cases of one sweep share its time."""
    times: dict[str, datetime] = {}
    for launch in launches:
        times.setdefault(point_of(launch), launch.time)
    return times


def _has_ended(own_times: list[datetime], all_times: list[datetime]) -> bool:
    """Whether more results have come since a case's last point than its usual interval explains.

    A weekly case among nightly ones has not ended, and one that runs at irregular times gets more slack.
    """
    places = [bisect_left(all_times, time) for time in sorted(own_times)]
    gaps = [later - earlier for earlier, later in pairwise(places)] or [1]
    return len(all_times) - places[-1] > max(2 * max(gaps) - min(gaps), 1)


def _points(group: Group) -> list[list[Launch]]:
    """Returns the points of a group. The repeats of one sweep share the machine's state, so they are one point."""
    points = defaultdict(list)
    for launch in group.launches:
        points[point_of(launch)].append(launch)
    return list(points.values())
