"""Gives the verdict on the judged runs, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from titan.converge.judge import TOKENS, JudgedRun, RangeCheck
from titan.converge.reference import ReferencePoints
from titan.report.document import Block, Items, Paragraph, Table
from titan.spec.layout import Layout


def overall_verdict(judged: Sequence[JudgedRun], problems: Sequence[str]) -> str:
    """`problems` describe the results that could not be read as runs."""
    verdicts = {one.verdict for one in judged}
    if "fail" in verdicts:
        return "fail"
    return "pass" if verdicts == {"pass"} and not problems else "undecided"


def as_json(judged: Sequence[JudgedRun], problems: Sequence[str], reference: ReferencePoints) -> dict[str, Any]:
    runs = [
        {
            "record": str(one.run.last.path),
            "seed": one.run.seed,
            "verdict": one.verdict,
            "reason": one.not_judged or None,
            "checks": [asdict(check) | {"passed": check.passed} for check in one.checks],
        }
        for one in judged
    ]
    return {
        "verdict": overall_verdict(judged, problems),
        "target_loss": reference.target_loss,
        "reference_runs": len(reference.losses),
        "runs": runs,
        "problems": list(problems),
    }


def as_blocks(judged: Sequence[JudgedRun], problems: Sequence[str], reference: ReferencePoints) -> list[Block]:
    blocks: list[Block] = []
    for one in judged:
        if one.not_judged:
            blocks.append(Paragraph(f"{one.run.last.path} is not judged: {one.not_judged}"))
        else:
            rows = [_row(check) for check in one.checks]
            blocks += [Paragraph(_describe(one)), Table(["", "This run", "Healthy runs", ""], rows)]
    if problems:
        blocks.append(Items(problems))
    return [*blocks, Paragraph(_conclusion(judged, problems, reference))]


def _describe(one: JudgedRun) -> str:
    applied = one.run.record.applied
    precision = applied["dtype"] + (" with float8" if applied.get("float8_layers") else "")
    diverged = "; it diverged" if one.run.ending == "diverged" else ""
    return f"{one.run.last.path}: {Layout(**applied['layout']).describe()}, {precision}, seed {one.run.seed}{diverged}"


def _row(check: RangeCheck) -> list[str]:
    form = ",.0f" if check.name == TOKENS else ".3f"
    expected = f"{check.low:{form}} to {check.high:{form}}"
    if check.value is None:
        return [check.name, "-", expected, "missed" if check.name == TOKENS else "ended earlier"]
    outside = "too high" if check.value > check.high else "too low"
    return [check.name, f"{check.value:{form}}", expected, "ok" if check.passed else outside]


def _conclusion(judged: Sequence[JudgedRun], problems: Sequence[str], reference: ReferencePoints) -> str:
    verdict, seeds = overall_verdict(judged, problems), len(reference.losses)
    if verdict == "undecided":
        return "UNDECIDED: not every result could be judged"
    if verdict == "pass":
        who = "it" if len(judged) == 1 else f"all {len(judged)} runs"
        return f"passed: {who} reached a loss of {reference.target_loss:g} as the {seeds} reference runs did"
    failed = sum(one.verdict == "fail" for one in judged)
    who = "it" if len(judged) == 1 else f"{failed} of {len(judged)} runs"
    return (
        f"FAILED: {who} did not learn as the {seeds} reference runs did. Repeat with another --debug.seed to rule out "
        "chance; `titan verify --config converge_small` with the same options looks for a wrong gradient."
    )
