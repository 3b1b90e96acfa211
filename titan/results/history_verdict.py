"""Judges a history: whether its trends are good, proven worse, or undecided."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import median

from titan.results.attempts import failed_attempts, still_failing
from titan.results.changes import LASTING, MIN_CHANGE, Change
from titan.results.history import Trend, find_trends, series_of
from titan.results.quality import paths_of
from titan.results.quality_history import history_recipes, quality_trends
from titan.results.read import Results, load_results
from titan.results.stats import OUTLIER_FACTOR
from titan.results.verdict import Verdict
from titan.spec.errors import InputError

_MANY_DROPS = 3
_DROP_FACTOR = 2  # larger than the gap of a machine that flaps between two levels


@dataclass(frozen=True)
class JudgedHistory:
    results: Results
    trends: dict[str, Trend]
    failures: list[str]  # lasting regressions, and failed launches that no later one has replaced
    undecided: list[str]

    def verdict(self, gate: bool) -> Verdict:
        """Only a `gate` (`--fail-on worse`) fails. Otherwise a change is a suspicion until a comparison confirms it."""
        return Verdict(self.failures, self.undecided) if gate else Verdict([], [*self.failures, *self.undecided])


def judge_history(folder: Path, patterns: list[str], min_change: float | None, since: datetime | None) -> JudgedHistory:
    """Loads the results under `folder` that began at `since` or later, and judges the metrics of `patterns`.

    Without `min_change`, each metric has its default.
    """
    results = load_results(folder)
    attempts = failed_attempts(results)
    if since:
        attempts = [attempt for attempt in attempts if attempt.time >= since]
        for launches in (results.launches, results.unfinished, results.stepless):
            launches[:] = [launch for launch in launches if launch.time >= since]
        results.problems = [attempt.problem for attempt in attempts]
        if not (results.launches or results.stepless or attempts):
            raise InputError(f"{folder} has no result since {since:%Y-%m-%d %H:%M}; give an earlier --since")
    groups = series_of(results)
    recipes = history_recipes(results, len(groups) > 1)
    known = [(label, metric) for label, recipe in recipes.items() for metric in recipe.metrics]
    of_launches = find_trends(results, groups, patterns, min_change or MIN_CHANGE, known)
    trends = {**of_launches, **quality_trends(results, recipes, patterns, min_change)}
    if patterns and not of_launches:  # for quality alone, a launch that diverged or was continued is no problem
        counted = paths_of(list(recipes.values()))
        attempts = [attempt for attempt in attempts if attempt.problem.path not in counted]
        results.problems = [attempt.problem for attempt in attempts]
    if all(trend.is_optional for trend in trends.values()):
        causes = [problem.message for problem in results.problems] + results.skips
        causes.append("its runs end at their target, so their validation loss says nothing; use tokens_to_target")
        raise InputError(f"{folder} has no usable result: {causes[0]}")
    judged = judge_trends(trends, min_change or MIN_CHANGE)
    failures = [*judged.failures, *still_failing(attempts, results, patterns, [metric for _, metric in known])]
    return JudgedHistory(results, trends, failures, list(judged.undecided))


def judge_trends(trends: Mapping[str, Trend], min_change: float) -> Verdict:
    """Fails each trend with a lasting regression, and lists those that cannot be judged."""
    failures, undecided = [], []
    for name, trend in trends.items():
        if trend.is_optional:
            continue
        if change := trend.regression(min_change) or _lasting_decline(trend):
            text = f"{name} is {trend.describe(change)} since {trend.around(change)[1].path}"
            if cause := trend.other_cause(change):
                undecided.append(f"{text}, but {cause}; move --since past that")
            else:
                failures.append(text)
        elif reason := trend.why_without_level() or _why_undecided(trend):
            undecided.append(f"{name} {reason}")
    return Verdict(failures, undecided)


def _lasting_decline(trend: Trend) -> Change | None:
    """Returns the change in the newest points if enough of them are worse.

    A metric that keeps falling forms no new level, so `Trend.regression` does not find it.
    """
    change = trend.newest
    is_lasting = LASTING <= trend.findings.newest_off < len(trend.values)
    return change if change and is_lasting and trend.is_worse(change) else None


def _why_undecided(trend: Trend) -> str:
    """Returns why a trend without a regression still does not pass, or "" if it passes."""
    if trend.has_ended:
        return f"has no value after {trend.launches[-1].path}; run it again, or move --since past that to retire it"
    if len(trend.values) < 2 * LASTING:
        return f"has {len(trend.values)} of the {2 * LASTING} points that a verdict needs; add results"
    points = trend.findings.newest_off
    if (change := trend.newest) and _is_suspect(trend, change, points):
        unit = "point" if points == 1 else "points"
        return (
            f"is {trend.describe(change)} in its newest {points} {unit}, and a change is proven by "
            f"{LASTING}; add results, or confirm it with `titan compare --run`"
        )
    if (drops := _recent_drops(trend)) >= _MANY_DROPS:
        return (
            f"is far worse than before in {drops} of its newest {2 * LASTING} points; find what comes and goes, or "
            f"add results until {LASTING} in a row are good"
        )
    if (change := trend.oldest) and _is_suspect(trend, change, trend.findings.oldest_off):
        return (
            f"is {trend.describe(change)} since {trend.around(change)[1].path}, with too few points before that to "
            "prove it; add earlier results, or move --since past them"
        )
    return ""


def _recent_drops(trend: Trend) -> int:
    """Returns how many of the newest points are far worse than the earlier ones, or 0 once they have recovered."""
    first = max(len(trend.values) - 2 * LASTING, LASTING)
    changes = [Change(n, trend.values[n] / median(trend.values[:first])) for n in range(first, len(trend.values))]
    dropped = [trend.is_worse(one) and max(one.ratio, 1 / one.ratio) >= _DROP_FACTOR for one in changes]
    return sum(dropped) if any(dropped[-LASTING:]) else 0


def _is_suspect(trend: Trend, change: Change, points: int) -> bool:
    """Whether a few worse points need an explanation. One slightly slow point is common on a healthy machine."""
    return trend.is_worse(change) and (points > 1 or max(change.ratio, 1 / change.ratio) > OUTLIER_FACTOR)
