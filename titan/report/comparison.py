"""A comparison as tables and as JSON."""

from typing import Any

from titan.report.document import Block, Code, Heading, Items, Paragraph, Table, interval_text, number
from titan.results.compare import Comparison, Rules


def as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "metrics": {name: vars(judgement) for name, judgement in comparison.metrics.items()},
        "differences": {key: {"a": a, "b": b} for key, (a, b) in comparison.differences.items()},
        "problems": comparison.problems,
        "skipped": comparison.skips,
    }


def as_blocks(comparison: Comparison, rules: Rules) -> list[Block]:
    rows = [
        [
            Code(name),
            one.verdict,
            number(one.ratio, ".3f"),
            interval_text(one.interval, ".3f"),
            "{} and {}".format(*one.launches),
            one.reason,
        ]
        for name, one in comparison.metrics.items()
    ]
    blocks: list[Block] = [
        Table(["Metric", "Verdict", "B / A", "Interval", "Launches", "Note"], rows),
        Paragraph(
            f"The intervals hold together with at least {100 * (1 - rules.alpha):g}% confidence. "
            f"A metric is the same when its interval lies within {100 * rules.margin:g}% of 1."
        ),
    ]
    if comparison.differences:
        listed = [[Code(key), Code(a), Code(b)] for key, (a, b) in comparison.differences.items()]
        blocks += [Heading("What differs"), Table(["Setting", "A", "B"], listed)]
    if comparison.skips:
        blocks += [Heading("Skipped"), Items(comparison.skips)]
    if comparison.problems:
        blocks += [Heading("Unusable results"), Items(comparison.problems)]
    return blocks
