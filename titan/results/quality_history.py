"""Turns a series of validated runs into a trend for each quality metric. A point is the median over its seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from titan.results.changes import LASTING, MIN_CHANGE, Change, find_changes
from titan.results.compare import metric_name, selected
from titan.results.history import Trend, ended_cases, point_of
from titan.results.quality import (
    VALIDATION_LOSS,
    Recipe,
    find_obstacle,
    find_recipes,
    resolution,
)
from titan.results.quality_compare import asks_for
from titan.results.read import Results
from titan.results.stats import LOSS_MARGIN

# The search for levels needs positive numbers, so a miss and a zero stand this many times beyond all other points.
_BEYOND = 3


@dataclass(frozen=True)
class QualityTrend(Trend):
    recipes: list[Recipe] = field(default_factory=list)  # the runs of each point that has a value
    medians: list[float] = field(default_factory=list)  # as `values`, but a miss is infinite and a zero is 0

    def _sides(self, change: Change) -> tuple[float, float]:
        before, after = self.medians[: change.index][-LASTING:], self.medians[change.index :][:LASTING]
        return median(before or after), median(after)

    def true_ratio(self, change: Change) -> float | None:
        return change.ratio if all(0 < side < math.inf for side in self._sides(change)) else None

    def describe(self, change: Change) -> str:
        if self.true_ratio(change) is not None:
            return super().describe(change)
        miss = "diverging" if self.metric == VALIDATION_LOSS else "missing the target"
        before, after = self._sides(change)
        if math.inf in (before, after):
            return miss if after == math.inf else f"no longer {miss}"
        return "0" if after == 0 else "no longer 0"

    def other_cause(self, change: Change) -> str:
        runs = [*self.recipes[change.index - 1].runs, *self.recipes[-1].runs]
        reason = find_obstacle(runs, self.metric, any_model=True)
        return f"the runs have {reason.cause}" if reason else ""

    def why_without_level(self) -> str:
        if min(self.medians) < math.inf:
            return ""
        return f"has no point with a value, and the newest {self.recipes[-1].describe_misses(self.metric)}"


def history_recipes(results: Results, has_several_cases: bool) -> dict[str, Recipe]:
    """Returns the series by label. A named case stays one series when its optimizer, batch or precision changes."""
    recipes = find_recipes(results, trust_names=True, work=("kind", "applied.shape."))
    return {recipe.label if has_several_cases or len(recipes) > 1 else "": recipe for recipe in recipes}


def quality_trends(
    results: Results, recipes: dict[str, Recipe], patterns: Sequence[str], min_change: float | None
) -> dict[str, QualityTrend]:
    """Returns the trend of each quality metric that `patterns` select. Without `min_change`, each has its default."""
    launches = [*results.launches, *(run.last for recipe in recipes.values() for run in recipe.runs)]
    ended = ended_cases([recipe.group for recipe in recipes.values()], launches)
    trends = {}
    for (label, recipe), has_ended in zip(recipes.items(), ended, strict=True):
        runs = defaultdict(list)
        for run in sorted(recipe.runs, key=lambda run: run.last.time):
            runs[point_of(run.last)].append(run)
        points = [Recipe(label, found) for found in runs.values()]
        for metric in recipe.metrics:
            name = metric_name(label, metric)
            is_asked = asks_for(patterns, label, metric) or metric in results.rank_by
            is_loss = metric == VALIDATION_LOSS
            least = min_change or (LOSS_MARGIN if is_loss and is_asked else MIN_CHANGE)
            # A speed benchmark that also validates is not held up by its validation loss.
            trend = _trend(metric, points, least, has_ended, is_optional=is_loss and not is_asked)
            if trend and selected(patterns, metric, name):
                trends[name] = trend
    return trends


def _trend(metric: str, points: list[Recipe], least: float, has_ended: bool, is_optional: bool) -> QualityTrend | None:
    samples = [[] if metric == VALIDATION_LOSS and point.reached else point.values(metric) for point in points]
    indices = [index for index, found in enumerate(samples) if found]
    if not indices or (metric == VALIDATION_LOSS and is_optional and any(point.reached for point in points)):
        return None
    medians = [median(one.value for one in samples[index]) for index in indices]
    numbers = [value for value in medians if 0 < value < math.inf] or [1]
    values = [min(max(value, min(numbers) / _BEYOND), max(numbers) * _BEYOND) for value in medians]
    # A step of one validation interval may be a change of almost nothing, so it takes more than that.
    least = max(least, 1.5 * resolution([one for found in samples for one in found]))
    return QualityTrend(
        metric,
        [point.group.launches for point in points],
        indices,
        values,
        find_changes(values, least),
        has_ended=has_ended or not samples[-1],
        min_change=least,
        is_optional=is_optional,
        recipes=[points[index] for index in indices],
        medians=medians,
    )
