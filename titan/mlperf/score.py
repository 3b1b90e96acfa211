"""Scores a set of runs by MLPerf's rule, and holds them against its reference convergence points."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from titan.mlperf.audit import RunAudit, audit_run
from titan.mlperf.official import ReferenceCheck, check_convergence
from titan.mlperf.runs import TimedRun
from titan.mlperf.task import RUNS


@dataclass
class TaskResult:
    audits: list[RunAudit]
    failures: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    mean_time_s: float | None = None  # without the fastest and the slowest run
    mean_sequences: float | None = None  # likewise
    reference: ReferenceCheck | None = None

    @property
    def score_s(self) -> float | None:
        """Only runs that pass every check have a score."""
        if self.failures or self.undecided or self.mean_time_s is None or self.reference is None:
            return None
        return self.mean_time_s * self.reference.normalization


def olympic_mean(values: Sequence[float]) -> float:
    """Returns the mean without the lowest and the highest value."""
    return fmean(sorted(values)[1:-1])


def score_runs(runs: list[TimedRun]) -> TaskResult:
    result = TaskResult([audit_run(run) for run in runs])
    result.failures += _violations(result.audits) + _repeated_seeds(runs)
    outcomes = Counter(audit.outcome for audit in result.audits)
    if outcomes["missed"] > 1:
        result.failures.append(f"{outcomes['missed']} runs missed the target, and MLPerf allows one")
    if outcomes["running"]:
        result.undecided.append(f"{outcomes['running']} of the runs still train; ask again when they have ended")
    if len(runs) < RUNS:
        result.undecided.append(f"a score takes {RUNS} runs, not {len(runs)}; add runs with other seeds")
    if outcomes["missed"] > 1 or result.undecided:
        return result
    # A miss counts as the slowest run.
    result.mean_time_s = olympic_mean([run.time_to_target_s or math.inf for run in runs])
    result.mean_sequences = olympic_mean([run.sequences if run.time_to_target_s else math.inf for run in runs])
    if not result.failures:  # the reference says nothing about another task
        _hold_against_reference(result, next(run for run in runs if run.built).built[-1].layout.global_batch_size)
    return result


def _violations(audits: list[RunAudit]) -> list[str]:
    """Returns each distinct violation once, with the runs that have it. Runs are numbered from 1."""
    numbers: dict[str, list[int]] = {}
    for number, audit in enumerate(audits, 1):
        for violation in audit.violations:
            numbers.setdefault(violation.text, []).append(number)
    return [f"{_name_runs(these, len(audits))}: {text}" for text, these in numbers.items()]


def _name_runs(numbers: list[int], count: int) -> str:
    if len(numbers) == 1:
        return f"run {numbers[0]}"
    return "all runs" if len(numbers) == count else f"runs {', '.join(map(str, numbers))}"


def _repeated_seeds(runs: list[TimedRun]) -> list[str]:
    """A seed that missed may be tried again, because its miss still counts."""
    numbers: dict[int, list[int]] = {}
    for number, run in enumerate(runs, 1):
        if run.time_to_target_s is not None:
            numbers.setdefault(run.last.config.debug.seed, []).append(number)
    return [
        f"{_name_runs(these, len(runs))} have debug.seed={seed}, and each run needs its own"
        for seed, these in numbers.items()
        if len(these) > 1
    ]


def _hold_against_reference(result: TaskResult, batch: int) -> None:
    result.reference = reference = check_convergence([audit.lines for audit in result.audits], batch)
    if reference.passed:
        return
    if reference.reference_sequences is None:
        result.undecided.append(
            f"MLPerf has no reference convergence point for a global batch of {batch}; use one of its batch sizes"
        )
        return
    result.failures.append(
        f"the runs converge in {result.mean_sequences:,.0f} sequences, significantly faster than the reference's "
        f"{reference.reference_sequences:,.0f}, which MLPerf takes as a sign of another task; check the data"
    )
