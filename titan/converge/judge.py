"""Holds a run's validation losses and gradient norms against the reference runs'.

Each figure must lie in its prediction interval: the range in which a further healthy run, with a new seed, is expected.
The intervals are two-sided, because a model that sees its answers learns too fast.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from statistics import fmean, stdev
from typing import Literal

from scipy.special import stdtrit

from titan.converge.reference import Curve, ReferencePoints, RunCurves, curves_of
from titan.converge.task import PRESET, differences
from titan.results.trained_runs import TrainedRun
from titan.spec.layout import Layout

# The chance that healthy runs fail, shared between all figures of all runs that are judged together.
FALSE_ALARMS = 0.01
TOKENS = "tokens to the target"
_LAYOUT_KEYS = {field.name for field in fields(Layout)}


@dataclass(frozen=True)
class RangeCheck:
    name: str
    value: float | None  # None if the run did not get there
    low: float
    high: float

    @property
    def passed(self) -> bool:
        return self.value is not None and self.low <= self.value <= self.high


@dataclass(frozen=True)
class JudgedRun:
    run: TrainedRun
    checks: Sequence[RangeCheck] = ()
    not_judged: str = ""  # the reason

    @property
    def verdict(self) -> Literal["pass", "fail", "undecided"]:
        if self.not_judged:
            return "undecided"
        return "pass" if all(check.passed for check in self.checks) else "fail"


def judge_runs(runs: Sequence[TrainedRun], reference: ReferencePoints) -> list[JudgedRun]:
    """Judges each run by itself, so that healthy runs cannot hide a faulty one."""
    reasons = [_why_not_judged(run, reference) for run in runs]
    alpha = FALSE_ALARMS / max(reasons.count(""), 1)
    return [
        JudgedRun(run, not_judged=reason)
        if reason
        else JudgedRun(run, check_curves(curves_of(run.windows), reference, alpha))
        for run, reason in zip(runs, reasons, strict=True)
    ]


def check_curves(curves: RunCurves, reference: ReferencePoints, alpha: float = FALSE_ALARMS) -> list[RangeCheck]:
    """Returns the checks of one run. A healthy one fails any of them with a chance of at most `alpha`."""
    figures, healthy = _figures(curves, reference), [_figures(run, reference) for run in reference.runs]
    checks = []
    for name, value in figures.items():
        values = [figure for run in healthy if (figure := run[name]) is not None]
        assert len(values) == len(healthy), "every reference run reaches the target"
        checks.append(RangeCheck(name, value, *prediction_interval(values, alpha / len(figures))))
    return checks


def _figures(curves: RunCurves, reference: ReferencePoints) -> dict[str, float | None]:
    """The steps end well before any healthy run reaches the target."""

    def mean(curve: Curve, first: int, last: int) -> float | None:
        steps = [step for step in reference.steps if first <= step <= last]
        return fmean(curve[step] for step in steps) if all(step in curve for step in steps) else None

    return {
        "mean validation loss, steps 10 to 80": mean(curves.losses, 10, 80),
        "mean validation loss, steps 90 to 160": mean(curves.losses, 90, 160),
        # Adam hides a gradient of the wrong size from the loss.
        "mean gradient norm, steps 10 to 160": mean(curves.grad_norms, 10, 160),
        TOKENS: tokens_to_target(curves.losses, reference),
    }


def tokens_to_target(curve: Curve, reference: ReferencePoints) -> float | None:
    """Returns where the loss first crosses the target, interpolated between two validations."""
    points, target = sorted(curve.items()), reference.target_loss
    if points and points[0][1] <= target:
        return points[0][0] * reference.tokens_per_step
    for (earlier, above), (later, below) in pairwise(points):
        if below <= target:
            return (earlier + (later - earlier) * (above - target) / (above - below)) * reference.tokens_per_step
    return None


def prediction_interval(values: Sequence[float], alpha: float) -> tuple[float, float]:
    """Returns the range that a further value leaves with chance `alpha`, if their logarithms are normal."""
    logs, count = [math.log(value) for value in values], len(values)
    half_width = stdtrit(count - 1, 1 - alpha / 2) * stdev(logs) * math.sqrt(1 + 1 / count)
    return math.exp(fmean(logs) - half_width), math.exp(fmean(logs) + half_width)


def _why_not_judged(run: TrainedRun, reference: ReferencePoints) -> str:
    record = run.record
    for launch in run.launches:
        if different := differences(launch.record.config):
            return f"it is not the recipe of {PRESET}: {different[0]}"
    if run.ending in ("unusable", "timed out"):
        return f"it did not finish, and has status {record.status}; run it again"
    data = record.applied.get("data_fingerprint"), record.applied.get("validation_fingerprint")
    if data != (reference.data_fingerprint, reference.validation_fingerprint):
        return "its data is not the reference's; judge it with the release that trained it"
    if not any(launch.record.applied.get("first_step") == 1 for launch in run.launches):
        return "it resumed a launch that is not among these results; give the run's whole dump folder"
    if "dtype" not in record.applied or record.applied.get("layout", {}).keys() != _LAYOUT_KEYS:
        return "its record is damaged, and lacks its layout or precision; run it again"
    return ""
