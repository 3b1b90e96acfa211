"""Exports a report's numbers for other programs: as JSON, as CSV, and in TorchBench's result format."""

import csv
import io
import json
from pathlib import Path
from statistics import median
from typing import Any

from titan.report import ranking, whole_run
from titan.report.load import Report
from titan.report.quality import shown_metrics
from titan.report.runs import repeat_command
from titan.results.compare import metric_name
from titan.results.groups import Group
from titan.results.quality import QUALITY_METRICS, VALIDATION_LOSS, Recipe
from titan.results.read import EXPORT_NAME, SAMPLE_RATE, STEP_TIME, THROUGHPUT
from titan.results.seed_stats import finite, typical_over_seeds
from titan.results.stats import typical
from titan.spec.errors import InputError

_DERIVED = ("mfu", "mfu_causal", "mfu_float8", "mfu_causal_float8", "train_latency_p95_s", "eval_latency_p95_s")
_DERIVED_BY_KIND = {
    "optimizer": ("state_bytes", "bytes_per_s", "ceiling_bytes_per_s", "ceiling_share"),
    "embeddings": (STEP_TIME,),
}
_FACTS = ("device_name", "world_size", "torch", "git_commit")
_COLUMNS = ("case", "metric", "launches", "median", "low", "high", *_FACTS, "command")
_QUALITY_COLUMNS = ("seeds", "misses")


def _rows(report: Report) -> list[list[Any]]:
    """Returns one row for each case and metric, at full precision."""
    rows = []
    for group in report.groups:
        facts = _facts(group)
        for metric in dict.fromkeys([*group.samples, *_DERIVED_BY_KIND.get(group.record.kind, _DERIVED)]):
            if values := group.values(metric):
                middle = typical(values)
                rows.append(
                    [group.label, metric, len(values), middle.value, *(middle.interval or (None, None)), *facts]
                )
    for recipe in report.recipes:
        facts = _facts(recipe.group)
        for metric in _exported(recipe):
            middle = typical_over_seeds(seeds := recipe.values(metric))
            figures = map(finite, (middle.value, *(middle.interval or (None, None))))
            rows.append([recipe.label, metric, len(recipe.runs), *figures, *facts, len(seeds), recipe.misses(metric)])
    return rows


def _facts(group: Group) -> list[Any]:
    known: dict[str, Any] = {key: group.facts.get(f"environment.{key}") for key in _FACTS}
    known["world_size"] = group.record.environment.get("world_size")  # a number, and the same in a whole group
    return [*known.values(), repeat_command(group)]


def _exported(recipe: Recipe) -> list[str]:
    """Returns the metrics that have values. The loss of runs that ended at their target is not a result."""
    shown = [metric for metric in shown_metrics(recipe) if recipe.values(metric)]
    return [metric for metric in shown if not (metric == VALIDATION_LOSS and recipe.reached)]


def as_json(report: Report) -> dict[str, Any]:
    rows = [dict(zip(_COLUMNS + _QUALITY_COLUMNS, row, strict=False)) for row in _rows(report)]
    runs = {"whole_runs": {str(source): whole_run.as_json(run) for source, run in report.whole_runs}}
    rankings = {"rankings": ranking.winners_json(report)} if report.rank_by else {}
    return {"rows": rows, "problems": report.problems, "skipped": list(report.skips), **runs, **rankings}


def to_csv(report: Report) -> str:
    text = io.StringIO()
    columns = _COLUMNS + _QUALITY_COLUMNS if report.recipes else _COLUMNS
    rows = [[*map(_inert, row), *[None] * (len(columns) - len(row))] for row in _rows(report)]
    csv.writer(text).writerows([columns, *rows])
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
    metrics: dict[str, float | None] = {}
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
        name: ", ".join(sorted({group.facts.get(f"environment.{key}", "unknown") for group in report.all_groups}))
        for name, key in names.items()
    }
    for recipe in report.recipes:
        # A speed benchmark that also validates keeps its metrics, as a gate on these files is undecided on a new one.
        if recipe.has_target or recipe.seeds > 1 or set(report.rank_by) & set(QUALITY_METRICS):
            for metric in _exported(recipe):
                name = metric_name(recipe.label, metric)
                metrics[name] = finite(median(one.value for one in recipe.values(metric)))
                if recipe.misses(metric):
                    environ[name] = recipe.describe_misses(metric)
    return json.dumps({"name": EXPORT_NAME, "environ": environ, "metrics": metrics}, indent=2) + "\n"
