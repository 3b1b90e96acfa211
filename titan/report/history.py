"""Renders a history as tables, plots and JSON."""

import math
from typing import Any

from titan.report.document import Block, Code, Heading, Items, Paragraph, Table
from titan.report.plots import Plot, Series
from titan.results.changes import LASTING, Change
from titan.results.groups import Group, differences
from titan.results.history import Trend
from titan.results.quality_history import QualityTrend
from titan.results.read import Launch, Results, higher_is_better
from titan.spec.errors import InputError

MAX_PLOTS = 20
_MOST_TICKS = 8


def as_json(trends: dict[str, Trend], results: Results) -> dict[str, Any]:
    metrics = {
        name: {
            "points": len(trend.values),
            "ended": trend.has_ended,
            "flapping": trend.findings.flap_ratio is not None,
            "flap_ratio": trend.findings.flap_ratio,
            "changes": [_change_json(trend, change) for change in trend.findings.changes],
            "newest": _newest_json(trend),
            "outliers": [trend.indices[index] for index in trend.findings.outliers],
            **({"misses": _misses(trend)} if isinstance(trend, QualityTrend) else {}),
        }
        for name, trend in trends.items()
    }
    return {"metrics": metrics, "problems": [problem.message for problem in results.problems], "skipped": results.skips}


def _misses(trend: QualityTrend) -> list[dict[str, int]]:
    """Returns the points in which runs missed the target or diverged."""
    return [
        {"index": index, "misses": misses, "runs": len(recipe.runs)}
        for index, recipe in zip(trend.indices, trend.recipes, strict=True)
        if (misses := recipe.misses(trend.metric))
    ]


def _miss_table(trends: dict[str, Trend]) -> list[Block]:
    rows = [
        [Code(name), str(index), recipe.describe_misses(trend.metric), Code(recipe.runs[0].last.path)]
        for name, trend in trends.items()
        if isinstance(trend, QualityTrend)
        for index, recipe in zip(trend.indices, trend.recipes, strict=True)
        if recipe.misses(trend.metric)
    ]
    return [Heading("Misses"), Table(["Metric", "Point", "Runs", "First result"], rows)] if rows else []


def _newest_json(trend: Trend) -> dict[str, Any] | None:
    change = trend.newest
    if change is None:
        return None
    return _change_json(trend, change) | {"points": len(trend.values) - change.index}


def _change_json(trend: Trend, change: Change) -> dict[str, Any]:
    return {
        "index": trend.indices[change.index],
        "ratio": trend.true_ratio(change),
        "worse": trend.is_worse(change),
        "path": str(trend.around(change)[1].path),
    }


def as_blocks(trends: dict[str, Trend], results: Results, axis: str | None = None) -> list[Block]:
    """Returns the summary and its plots. `axis` is "date", "commit" or "point"; the default is the date, if known."""
    changed = [name for name, trend in trends.items() if trend.findings.changes]
    flapping: dict[str, float] = {}
    unsettled: dict[str, Change] = {}
    for name, trend in trends.items():
        if trend.findings.flap_ratio:
            flapping[name] = trend.findings.flap_ratio
        if trend.newest:
            unsettled[name] = trend.newest
    counts = f"Metrics: {len(trends)}. With a lasting change: {len(changed)}. Flapping: {len(flapping)}."
    blocks: list[Block] = [Paragraph(counts)]
    if changed:
        rows = [_row(name, trends[name], change) for name in changed for change in trends[name].findings.changes]
        blocks += [
            Heading("Suspected changes"),
            Table(["Metric", "Change", "Point", "First result at the new level", "What else changed there"], rows),
            Paragraph("A change is a suspicion until titan compare --run confirms it with interleaved launches."),
        ]
    if unsettled:
        rows = [_newest_row(name, trends[name], change) for name, change in unsettled.items()]
        blocks += [
            Heading(f"Newest point is off its level (a change must last {LASTING} points)"),
            Table(["Metric", "Change", "Points so far", "First result off the level", "What else changed there"], rows),
        ]
    if flapping:
        rows = [[Code(name), f"{ratio:.2f}x"] for name, ratio in flapping.items()]
        blocks += [Heading("Flapping between two levels"), Table(["Metric", "Distance between the levels"], rows)]
    blocks += _miss_table(trends)
    for title, texts in (
        ("Skipped", results.skips),
        ("Unusable results", [problem.message for problem in results.problems]),
    ):
        if texts:
            blocks += [Heading(title), Items(texts)]
    plotted = list(dict.fromkeys([*changed, *flapping, *unsettled, *trends]))[:MAX_PLOTS]
    return [*blocks, *(_plot(place, name, trends[name], axis) for place, name in enumerate(plotted, 1))]


def _row(name: str, trend: Trend, change: Change) -> list[str]:
    before, after = trend.around(change)
    different = differences(Group("", [before]), Group("", [after]))
    size = trend.describe(change) if trend.true_ratio(change) is None else f"{change.ratio:.3f}x"
    return [
        Code(name),
        f"{size}, {'worse' if trend.is_worse(change) else 'better'}",
        str(trend.indices[change.index]),
        Code(after.path),
        Code("; ".join(f"{key.removeprefix('environment.')}: {a} -> {b}" for key, (a, b) in different.items())),
    ]


def _newest_row(name: str, trend: Trend, change: Change) -> list[str]:
    metric, ratio, _, *where = _row(name, trend, change)
    size = ratio if trend.true_ratio(change) is None else f"{trend.describe(change)}: {ratio}"
    return [metric, size, str(len(trend.values) - change.index), *where]


def _plot(place: int, name: str, trend: Trend, axis: str | None) -> Plot:
    # A TorchBench file without a time in its name is dated at the epoch.
    undated = [launch for launch in trend.launches if launch.time.timestamp() == 0]
    axis = axis or ("point" if undated or len({launch.time for launch in trend.launches}) == 1 else "date")
    x: list[float] = list(trend.indices)
    label, ticks = "Point, oldest first", []
    if axis == "date":
        if undated:
            raise InputError(f"--plot-by date: {undated[0].path} has no time in its name; plot by commit or point")
        x, label = [launch.time.timestamp() / 86400 for launch in trend.launches], "Date, UTC"
    elif axis == "commit":
        label, ticks = "Commit, in the order measured", _commit_ticks(trend)
    series = [Series("measured", x, trend.values, "points"), Series("fitted level", x, trend.findings.levels, "steps")]
    if isinstance(trend, QualityTrend):
        series = _with_misses(trend, x)
    direction = "higher" if higher_is_better(trend.metric) else "lower"
    return Plot(f"history-{place}", name, label, f"{direction} is better", series, ticks, dated=axis == "date")


def _with_misses(trend: QualityTrend, x: list[float]) -> list[Series]:
    """Returns the series of a plot. A miss has no value, so it is drawn apart, above all that have one."""
    reached = [(at, value) for at, value in zip(x, trend.medians, strict=True) if value < math.inf]
    missed = [at for at, value in zip(x, trend.medians, strict=True) if value == math.inf]
    series = [Series("measured", [at for at, _ in reached], [value for _, value in reached], "points")]
    if missed:
        top = 1.1 * (max((value for _, value in reached), default=0) or 1)
        return [*series, Series("missed or diverged", missed, [top] * len(missed), "points")]
    return [*series, Series("fitted level", x, trend.findings.levels, "steps")] if min(trend.medians) else series


def _commit(launch: Launch) -> str:
    environment = launch.record.environment
    return str(environment.get("git_commit") or environment.get("pytorch_git_version") or "")[:8]


def _commit_ticks(trend: Trend) -> list[tuple[float, str]]:
    """Returns as many commit labels for the x axis as stay legible, preferring those where a change began."""
    commits = [_commit(launch) for launch in trend.launches]
    if not any(commits):
        raise InputError(f"--plot-by commit: {trend.launches[0].path} names no commit; plot by date or point")
    changes = [change.index for change in (*trend.findings.changes, trend.newest) if change]
    room, shown = (trend.indices[-1] - trend.indices[0]) / _MOST_TICKS, dict[float, str]()
    for index in (*changes, *range(len(commits))):
        if all(abs(trend.indices[index] - other) >= room for other in shown):
            shown.setdefault(trend.indices[index], commits[index] or "unknown")
    return sorted(shown.items())
