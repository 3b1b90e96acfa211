"""A series of results in, the lasting changes and the flapping of each metric out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from titan.results.changes import Change, Findings, find_changes
from titan.results.compare import check_selection, metric_name, selected
from titan.results.groups import Group, group_launches
from titan.results.read import Launch, Results, higher_is_better


@dataclass(frozen=True)
class Trend:
    metric: str
    points: list[list[Launch]]  # all of its case, also those without a usable value
    indices: list[int]  # of the points that have one
    values: list[float]
    findings: Findings

    def is_worse(self, change: Change) -> bool:
        return (change.ratio > 1) != higher_is_better(self.metric)

    def around(self, change: Change) -> tuple[Launch, Launch]:
        """The last launch at the old level and the first at the new."""
        return self.points[self.indices[change.index - 1]][0], self.points[self.indices[change.index]][0]

    @property
    def launches(self) -> list[Launch]:
        """One for each value."""
        return [self.points[index][0] for index in self.indices]

    @property
    def newest(self) -> Change | None:
        """The newest points that lie off the level on one side, too few yet to tell a change from outliers."""
        ratios = [value / level for value, level in zip(self.values, self.findings.levels, strict=True)]
        start = len(ratios)
        while start - 1 in self.findings.outliers and (ratios[start - 1] > 1) == (ratios[-1] > 1):
            start -= 1
        return Change(start, median(ratios[start:])) if start < len(ratios) else None

    def regression(self, min_change: float) -> Change | None:
        """From the best lasting level to the present one, unless later changes have made up for it."""
        standing, ratio = [], 1.0
        for change in reversed(self.findings.changes):
            ratio *= change.ratio
            if self.is_worse(since := Change(change.index, ratio)) and max(ratio, 1 / ratio) >= 1 + min_change:
                standing.append(since)
        return max(standing, key=lambda change: max(change.ratio, 1 / change.ratio), default=None)


def find_trends(results: Results, patterns: Sequence[str], min_change: float) -> dict[str, Trend]:
    # An edit to a preset can be the very change to find, so it must not start a new series.
    groups = group_launches(results.launches, trust_names=True)
    labels = [group.label for group in groups] if len(groups) > 1 else [""] * len(groups)
    check_selection(patterns, [(label, m) for label, group in zip(labels, groups, strict=True) for m in group.samples])
    trends = {}
    for label, group in zip(labels, groups, strict=True):
        points = _points(group)
        for metric in group.samples:
            if selected(patterns, metric, name := metric_name(label, metric)):
                samples = [[one.metrics[metric] for one in point if metric in one.metrics] for point in points]
                indices = [index for index, found in enumerate(samples) if found]
                values = [median(samples[index]) for index in indices]
                trends[name] = Trend(metric, points, indices, values, find_changes(values, min_change))
    return trends


def _points(group: Group) -> list[list[Launch]]:
    """The repeats of one sweep share that hour's luck, so together they are one point."""
    points = defaultdict(list)
    for launch in group.launches:
        points[str(getattr(launch.record, "sweep", None) or launch.path)].append(launch)
    return list(points.values())
