"""A history as tables, plots and JSON."""

from typing import Any

from titan.report.document import Block, Code, Heading, Items, Paragraph, Table
from titan.report.plots import Plot, Series
from titan.results.changes import LASTING, Change
from titan.results.groups import Group, differences
from titan.results.history import Trend
from titan.results.read import Results, higher_is_better

MAX_PLOTS = 20


def as_json(trends: dict[str, Trend], results: Results) -> dict[str, Any]:
    metrics = {
        name: {
            "points": len(trend.values),
            "flapping": trend.findings.flap_ratio is not None,
            "flap_ratio": trend.findings.flap_ratio,
            "changes": [
                {
                    "index": trend.indices[change.index],
                    "ratio": change.ratio,
                    "worse": trend.is_worse(change),
                    "path": str(trend.around(change)[1].path),
                }
                for change in trend.findings.changes
            ],
            "outliers": [trend.indices[index] for index in trend.findings.outliers],
        }
        for name, trend in trends.items()
    }
    return {"metrics": metrics, "problems": [problem.message for problem in results.problems], "skipped": results.skips}


def as_blocks(trends: dict[str, Trend], results: Results) -> list[Block]:
    changed = [name for name, trend in trends.items() if trend.findings.changes]
    flapping = {name: ratio for name, trend in trends.items() if (ratio := trend.findings.flap_ratio)}
    unsettled = [name for name, trend in trends.items() if trend.unsettled]
    short = [name for name, trend in trends.items() if len(trend.values) < 2 * LASTING]
    counts = f"Metrics: {len(trends)}. With a lasting change: {len(changed)}. Flapping: {len(flapping)}."
    blocks: list[Block] = [Paragraph(counts)]
    if changed:
        rows = [_row(name, trends[name], change) for name in changed for change in trends[name].findings.changes]
        blocks += [
            Heading("Suspected changes"),
            Table(["Metric", "Change", "Point", "First result at the new level", "What else changed there"], rows),
            Paragraph("A change is a suspicion until titan compare --run confirms it with interleaved launches."),
        ]
    if flapping:
        rows = [[Code(name), f"{ratio:.2f}x"] for name, ratio in flapping.items()]
        blocks += [Heading("Flapping between two levels"), Table(["Metric", "Distance between the levels"], rows)]
    for title, texts in (
        (f"Newest point is off its level (a change must last {LASTING} points)", unsettled),
        (f"Too short to judge (under {2 * LASTING} points)", short),
        ("Skipped", results.skips),
        ("Unusable results", [problem.message for problem in results.problems]),
    ):
        if texts:
            blocks += [Heading(title), Items(texts)]
    plotted = list(dict.fromkeys([*changed, *flapping, *unsettled, *trends]))[:MAX_PLOTS]
    return [*blocks, *(_plot(place, name, trends[name]) for place, name in enumerate(plotted, 1))]


def _row(name: str, trend: Trend, change: Change) -> list[str]:
    before, after = trend.around(change)
    different = differences(Group("", [before]), Group("", [after]))
    return [
        Code(name),
        f"{change.ratio:.3f}x, {'worse' if trend.is_worse(change) else 'better'}",
        str(trend.indices[change.index]),
        Code(after.path),
        Code("; ".join(f"{key.removeprefix('environment.')}: {a} -> {b}" for key, (a, b) in different.items())),
    ]


def _plot(place: int, name: str, trend: Trend) -> Plot:
    series = [
        Series("measured", trend.indices, trend.values, "points"),
        Series("fitted level", trend.indices, trend.findings.levels, "steps"),
    ]
    direction = "higher" if higher_is_better(trend.metric) else "lower"
    return Plot(f"history-{place}", name, "Point, oldest first", f"{direction} is better", series)
