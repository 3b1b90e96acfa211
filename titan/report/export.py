"""Exports a report's numbers for other programs: as JSON, as CSV, and in TorchBench's result format."""

import csv
import io
import json
from pathlib import Path
from statistics import median
from typing import Any

from titan.report import whole_run
from titan.report.load import Report
from titan.report.runs import repeat_command
from titan.results.compare import metric_name
from titan.results.read import EXPORT_NAME, SAMPLE_RATE, STEP_TIME, THROUGHPUT
from titan.results.stats import typical
from titan.spec.errors import InputError

_DERIVED = ("mfu", "mfu_causal", "mfu_float8", "mfu_causal_float8", "train_latency_p95_s", "eval_latency_p95_s")
_DERIVED_BY_KIND = {
    "optimizer": ("state_bytes", "bytes_per_s", "ceiling_bytes_per_s", "ceiling_share"),
    "embeddings": (STEP_TIME,),
}
_FACTS = ("device_name", "world_size", "torch", "git_commit")
_COLUMNS = ("case", "metric", "launches", "median", "low", "high", *_FACTS, "command")


def _rows(report: Report) -> list[list[Any]]:
    """Returns one row for each case and metric, at full precision."""
    rows = []
    for group in report.groups:
        known: dict[str, Any] = {key: group.facts.get(f"environment.{key}") for key in _FACTS}
        known["world_size"] = group.record.environment.get("world_size")  # a number, and the same in a whole group
        facts = [*known.values(), repeat_command(group)]
        for metric in dict.fromkeys([*group.samples, *_DERIVED_BY_KIND.get(group.record.kind, _DERIVED)]):
            if values := group.values(metric):
                middle = typical(values)
                rows.append(
                    [group.label, metric, len(values), middle.value, *(middle.interval or (None, None)), *facts]
                )
    return rows


def as_json(report: Report) -> dict[str, Any]:
    rows = [dict(zip(_COLUMNS, row, strict=True)) for row in _rows(report)]
    runs = {"whole_runs": {str(source): whole_run.as_json(run) for source, run in report.whole_runs}}
    return {"rows": rows, "problems": report.problems, "skipped": list(report.skips), **runs}


def to_csv(report: Report) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_COLUMNS, *([_inert(cell) for cell in row] for row in _rows(report))])
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """Quotes text that starts like a formula, so that a spreadsheet does not run it."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def refuse_to_replace_record(path: Path) -> None:
    """Raises `InputError` if `path` is a run record, which has the same suffix as a TorchBench export."""
    if path.exists() and '"format_version"' in path.read_text(errors="replace"):
        raise InputError(f"--out {path} is a run record, which the export would replace; choose another name")


def to_torchbench(report: Report) -> str:
    """Returns a TorchBench result file. Lower is better in that format, so throughput is given as its inverse."""
    metrics = {}
    for group in report.groups:
        for metric, values in group.samples.items():
            if metric == THROUGHPUT:
                metrics[metric_name(group.label, "device_ms_per_token")] = 1e3 / median(values)
            elif metric == SAMPLE_RATE:
                metrics[metric_name(group.label, "ms_per_sample")] = 1e3 / median(values)
            elif metric == STEP_TIME and group.record.kind == "optimizer":  # TorchBench's own name and unit
                metrics[group.label] = median(values)
            else:
                metrics[metric_name(group.label, metric)] = median(values)
    names = {
        "pytorch_git_version": "pytorch_git_version",
        "pytorch_version": "torch",
        "device": "device_name",
        "titan_git_version": "git_commit",
    }
    environ = {
        name: ", ".join(sorted({group.facts.get(f"environment.{key}", "unknown") for group in report.groups}))
        for name, key in names.items()
    }
    return json.dumps({"name": EXPORT_NAME, "environ": environ, "metrics": metrics}, indent=2) + "\n"
