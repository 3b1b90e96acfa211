"""The words and the JSON of `titan mlperf`."""

from dataclasses import asdict
from typing import Any

from titan.mlperf import task
from titan.mlperf.audit import RunAudit
from titan.mlperf.runs import RecordedLaunch
from titan.mlperf.score import TaskResult

TITLE = f"MLPerf Training {task.RULESET}, Llama 3.1 8B. {task.NOTICE}"
HEADER = ("Run", "Seed", "Target", "Minutes", "Sequences", "Last loss", "Checks", "Folder")


def as_json(result: TaskResult, unstarted: list[RecordedLaunch], verdict: str) -> dict[str, Any]:
    reference = result.reference
    return {
        "notice": task.NOTICE,
        "benchmark": task.BENCHMARK,
        "ruleset": task.RULESET,
        "verdict": verdict,
        "score_s": result.score_s,
        "mean_time_s": result.mean_time_s,
        "mean_sequences": result.mean_sequences,
        "reference_sequences": reference.reference_sequences if reference else None,
        "normalization": reference.normalization if reference and reference.passed else None,
        "failures": result.failures,
        "undecided": result.undecided,
        "runs": [_run_figures(audit) for audit in result.audits],
        "unstarted": [str(launch.folder) for launch in unstarted],
    }


def _run_figures(audit: RunAudit) -> dict[str, Any]:
    run = audit.run
    return {
        "folder": str(run.last.folder),
        "seed": run.last.config.debug.seed,
        "launches": len(run.launches),
        "outcome": audit.outcome,
        "time_to_target_s": run.time_to_target_s,
        "sequences": run.sequences,
        "validation_loss": run.validations[-1]["validation_loss"] if run.validations else None,
        "violations": [asdict(violation) for violation in audit.violations],
    }


def rows(result: TaskResult) -> list[list[str]]:
    return [[str(number), *_cells(audit)] for number, audit in enumerate(result.audits, 1)]


def _cells(audit: RunAudit) -> list[str]:
    figures = _run_figures(audit)
    seconds, loss = figures["time_to_target_s"], figures["validation_loss"]
    checks = "pass" if audit.lines else "no log"
    return [
        str(figures["seed"]),
        audit.outcome,
        "-" if seconds is None else f"{seconds / 60:,.2f}",
        f"{figures['sequences']:,}",
        "-" if loss is None else f"{loss:.4f}",
        "fail" if audit.violations else checks,
        figures["folder"],
    ]


def lists(result: TaskResult, unstarted: list[RecordedLaunch]) -> dict[str, list[str]]:
    """Returns the lists of messages that follow the table, by their titles."""
    every = {
        "These launches belong to no run, because they have not opened the data, or found it finished:": [
            f"{launch.folder}: {launch.record.error or launch.record.status}" for launch in unstarted
        ],
        "Without the fastest and the slowest run:": _means(result),
        "Failed:": result.failures,
        "Undecided:": result.undecided,
    }
    return {title: messages for title, messages in every.items() if messages}


def _means(result: TaskResult) -> list[str]:
    if result.mean_time_s is None:
        return []
    lines = [f"the mean is {result.mean_time_s / 60:,.2f} minutes and {result.mean_sequences:,.0f} sequences"]
    if (reference := result.reference) is None:
        return lines
    if reference.reference_sequences is not None:
        lines.append(f"the reference converges in {reference.reference_sequences:,.0f} sequences at this batch size")
    if reference.passed and reference.normalization > 1:
        lines.append(f"the runs converge faster, so their time is multiplied by {reference.normalization:.4f}")
    return lines


def last_line(result: TaskResult, verdict: str) -> str:
    score = "no score" if result.score_s is None else f"an unofficial score of {result.score_s / 60:,.2f} minutes"
    return f"Verdict: {verdict}, with {score}"
