"""Renders a comparison as tables and as JSON."""

from typing import Any

from titan.report.document import Block, Code, Heading, Items, Paragraph, Table, interval_text, number
from titan.report.quality import bounds_text, value_text
from titan.results.compare import Comparison, Judgement, Rules
from titan.results.quality import VALIDATION_LOSS
from titan.results.quality_compare import QualityJudgement
from titan.results.verdict import Verdict


def as_json(comparison: Comparison, verdict: Verdict) -> dict[str, Any]:
    return {
        **verdict_json(verdict),
        "metrics": {name: vars(judgement) for name, judgement in comparison.metrics.items()},
        "differences": {key: {"a": a, "b": b} for key, (a, b) in comparison.differences.items()},
        "problems": comparison.problems,
        "skipped": comparison.skips,
        "not_judged": comparison.unjudged,
        "optional": comparison.optional,
        "quality_only": comparison.quality_only,
        "more_repeats": comparison.more_repeats,
        "gate_failures": comparison.gate_failures,
    }


def as_blocks(comparison: Comparison, rules: Rules) -> list[Block]:
    rows = [
        [
            Code(name),
            one.verdict,
            number(one.ratio, ".3f"),
            _interval(one),
            "{} and {}".format(*one.launches),
            _note(name, one),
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
    blocks += _quality_notes(comparison, rules)
    if more := comparison.more_repeats:
        blocks.append(Paragraph(_advice(comparison, more)))
    if comparison.differences:
        listed = [[Code(key), Code(a), Code(b)] for key, (a, b) in comparison.differences.items()]
        blocks += [Heading("What differs"), Table(["Setting", "A", "B"], listed)]
    if comparison.skips:
        blocks += [Heading("Skipped"), Items(comparison.skips)]
    if comparison.problems:
        blocks += [Heading("Unusable results"), Items(comparison.problems)]
    return blocks


def _interval(judgement: Judgement) -> str:
    low, high = judgement.interval or (None, None)
    if isinstance(judgement, QualityJudgement) or low is None or high is None:
        return bounds_text(judgement.interval)
    return interval_text((low, high), ".3f")


def _note(name: str, judgement: Judgement) -> str:
    """Returns the reason for a verdict. That of a quality metric begins with both sides' medians."""
    if not isinstance(judgement, QualityJudgement) or None in judgement.medians:
        return judgement.reason
    a, b = (value_text(value or 0, name.rpartition("/")[2]) for value in judgement.medians)
    return f"A {a}, B {b}; {judgement.reason}"


def _quality_notes(comparison: Comparison, rules: Rules) -> list[Block]:
    names = [name for name, one in comparison.metrics.items() if isinstance(one, QualityJudgement)]
    notes = []
    if names:
        notes.append("The intervals of quality are over seeds, and a miss counts as worse than any value.")
    if any(name.endswith(VALIDATION_LOSS) for name in names):
        notes.append(f"The validation loss is the same within {100 * rules.loss_margin:g}%.")
    if any(comparison.metrics[name].verdict in ("inconclusive", "incomparable") for name in comparison.optional):
        notes.append("Unless --metric names it, a metric of quality counts here only if it is worse.")
    if comparison.needs_validation:
        notes.append("To compare what two recipes learn, train both with --validation.enable true.")
    blocks: list[Block] = [Paragraph(" ".join(notes))] if notes else []
    if comparison.quality_only:
        cases = [f"{label}: {how}" if label else how for label, how in comparison.quality_only.items()]
        blocks += [Paragraph("Only the quality is judged where A and B do different work:"), Items(cases)]
    return blocks


def verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {"verdict": verdict.word, "undecided": list(verdict.undecided)}


def verdict_blocks(verdict: Verdict, gate: bool) -> list[Block]:
    """Returns the verdict and its reasons. `gate` says that `--fail-on` was given."""
    ending = {"pass": "passes", "fail": "fails", "undecided": "is undecided"}[verdict.word]
    heading = Heading(f"The gate {ending}" if gate else f"Verdict: {verdict.word}")
    if reasons := [*verdict.failures, *verdict.undecided]:
        return [heading, Items(reasons)]
    return [heading, Paragraph("Every chosen metric was judged, and none is proven worse.")]


def _advice(comparison: Comparison, more: int) -> str:
    launches = f"{more:,} more {'launch' if more == 1 else 'launches'} per side"
    if any(one.more_repeats and not one.interval for one in comparison.metrics.values()):
        return f"One launch does not show the noise, so it takes at least {launches}."
    return f"About {launches} would decide every metric, four times in five. A wider --margin takes fewer."
