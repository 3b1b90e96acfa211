"""Reads run records and TorchBench files. A file that cannot count as a measurement is reported as a `Problem`."""

import json
import logging
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeGuard, cast

from titan.results.cluster_records import CLUSTER_KINDS, cluster_metrics, find_damage, is_cluster_rate
from titan.results.folders import result_files
from titan.results.manifest import MANIFEST_NAME, read_manifest
from titan.results.migration import migrate_record
from titan.results.step_parts import find_damage_in_parts
from titan.spec.errors import InputError
from titan.spec.files import read_json
from titan.spec.record import REMEDY, VALIDATION, RunRecord, parse_record
from titan.spec.record_damage import find_damage_in_validated_run
from titan.spec.record_fields import Summary

THROUGHPUT = "tokens_per_s_per_device"
SAMPLE_RATE = "samples_per_s"
STEP_TIME = "step_time_s"
MEMORY = "peak_memory_bytes"
LATENCIES = ("train_latency_median_s", "eval_latency_median_s")  # judged where a run has timed its batches
TORCHBENCH = "torchbench"
EXPORT_NAME = "titan"  # the `name` in a TorchBench file that `titan report` wrote

log = logging.getLogger(__name__)

_RESULT_NAME = re.compile(r"(run(-.+)?|metrics-.+|qualification)\.json")


@dataclass(frozen=True)
class Launch:
    """One run, with one sample of each metric. A TorchBench file is held as a record of the kind "torchbench"."""

    path: Path
    record: RunRecord
    metrics: dict[str, float]

    @property
    def case(self) -> str:
        return case_of(self.record)

    @property
    def sweep(self) -> str | None:
        return sweep_of(self.record)

    @property
    def time(self) -> datetime:
        return parse_time(self.record.started_at)


@dataclass(frozen=True)
class Problem:
    """A result that is missing or cannot be used."""

    path: Path  # the file that cannot be used; for a missing launch, the sweep's manifest
    message: str
    case: str = ""  # empty: it may concern any case
    metric: str = ""  # empty: it concerns every metric


@dataclass
class Results:
    """Everything that was found in a file or folder."""

    launches: list[Launch] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)  # launches with nothing to run: neither results nor problems
    machines: list[tuple[Path, RunRecord]] = field(default_factory=list)  # the records of machines and qualifications
    unfinished: list[Launch] = field(default_factory=list)  # running, stopped or failed; each is also a problem
    stepless: list[Launch] = field(default_factory=list)  # at their target without a step; each is also a skip
    rank_by: list[str] = field(default_factory=list)  # the metrics by which its sweeps pick their winners


def case_of(record: RunRecord) -> str:
    """Returns the name of the sweep case that the run belongs to, or "" for a run outside a sweep."""
    return str(getattr(record, "case", None) or "")


def sweep_of(record: RunRecord) -> str | None:
    """Returns the id of the sweep that the run belongs to, or None."""
    return getattr(record, "sweep", None)


def speed_metric(kind: str) -> str:
    """Returns the name of the metric that gives the speed of a record of this kind."""
    return {"train": THROUGHPUT, "embeddings": SAMPLE_RATE}.get(kind, STEP_TIME)


def higher_is_better(metric: str) -> bool:
    return metric in (THROUGHPUT, SAMPLE_RATE) or is_cluster_rate(metric)


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a finite number. A boolean is not."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def last_line(error: str | None) -> str:
    return (error or "").strip().rpartition("\n")[2]


def load_results(source: Path) -> Results:
    """Returns every result in a file or under a folder, oldest first."""
    if not source.exists():
        raise InputError(f"{source} does not exist; give a result file, or a folder of them")
    results = Results()
    found: dict[tuple[str, ...], Path] = {}
    counts: Counter[tuple[Path, str]] = Counter()
    manifests: list[Path] = []
    exports: list[tuple[Path, RunRecord]] = []
    for path in result_files(source):
        if path.name == MANIFEST_NAME:
            manifests.append(path)
            continue
        try:
            record = _read(path, expected=path == source or bool(_RESULT_NAME.fullmatch(path.name)))
        except InputError as error:
            results.problems.append(Problem(path, str(error)))
            continue
        if record is None or record.kind == VALIDATION:  # a validation run times nothing
            continue
        if record.kind == TORCHBENCH and record.config.get("name") == EXPORT_NAME:
            exports.append((path, record))
            continue
        if manifests:
            counts.update((folder, case_of(record)) for folder in path.parents)
        first = found.setdefault((*path.parts[-2:], record.id, record.started_at, json.dumps(record.summary)), path)
        if first != path:
            log.warning(f"{path} is a copy of {first}, so it counts once")
        elif record.kind in CLUSTER_KINDS and not record.simulated:
            results.machines.append((path, record))
        else:
            add_record(results, path, record)
    # Beside other runs, a machine's record only describes their hardware, and is not a case of its own.
    has_runs = bool(results.launches or results.problems or results.skips or exports or manifests)
    for path, record in results.machines:
        if record.kind == "qualification" or not has_runs:
            _add_machine(results, path, record)
    for path, record in exports:
        if any(launch.record.kind != TORCHBENCH for launch in results.launches):
            log.warning(f"{path} is a report and lies among run records, so only the records count")
        else:
            add_record(results, path, record)
    for path in manifests:
        _add_manifest(results, path, counts)
    if not (results.launches or results.problems or results.skips):
        raise InputError(f"{source} holds no run.json or metrics-*.json; give the folder that a run or a sweep wrote")
    results.launches.sort(key=lambda launch: launch.time)
    return results


def add_record(results: Results, path: Path, record: RunRecord) -> None:
    """Adds `record` to `results`: as a launch if it is a measurement, and otherwise as a skip or a problem."""
    record, case = migrate_record(record), case_of(record)
    if record.status == "skipped":
        skip = f"{case or path} was skipped: {record.error}"
        if skip not in results.skips:
            results.skips.append(skip)
        return
    if record.status != "ok":
        cause = f" ({last_line(record.error)})" if record.error else ""
        results.problems.append(Problem(path, f"{path} has status {record.status}{cause}, so it is not a result", case))
        results.unfinished.append(Launch(path, record, {}))
        return
    if record.simulated:
        results.problems.append(Problem(path, why_simulated(path, record), case))
        return
    if record.kind == "train" and record.summary.get("steps") == 0:
        tokens = record.summary.get("tokens_to_target")
        why = "it met its target before the first" if tokens == 0 else "its job had already finished"
        results.skips.append(f"{path} took no step: {why}")
        if is_number(tokens):
            results.stepless.append(Launch(path, record, {}))
        return
    metrics = {}
    timed = [name for name in LATENCIES if name in record.summary]
    for name in record.summary if record.kind == TORCHBENCH else (speed_metric(record.kind), MEMORY, *timed):
        value: Any = record.summary.get(name)
        if is_number(value) and value > 0:
            metrics[name] = float(value)
        else:
            state = "missing or NaN" if value is None else f"{value!r}, not a positive number"
            results.problems.append(Problem(path, f"{path}: {name} is {state}", case, name))
    results.launches.append(Launch(path, record, metrics))


def why_simulated(path: Path, record: RunRecord) -> str:
    return f"{path} {'ran on the stand-in GPU' if record.stand_in else 'is simulated'}, so it is not a measurement"


def _add_machine(results: Results, path: Path, record: RunRecord) -> None:
    """Adds a record of `titan machine` or `titan qualify`, with the rates that it measured as its metrics."""
    if record.status != "ok":
        add_record(results, path, record)
        return
    metrics = cluster_metrics(record)
    if record.summary.get("verdict") == "fail":
        failed = [
            str(check.get("name")) for check in record.summary.get("checks", ()) if check.get("verdict") == "fail"
        ]
        results.problems.append(Problem(path, f"{path} failed {', '.join(failed)}; its figures still count"))
    elif not metrics:
        results.skips.append(f"{path} measured no rate")
    if metrics:
        # The thresholds that it was judged against must not make two records incomparable.
        applied = {key: record.applied[key] for key in ("device", "dtype", "work") if key in record.applied}
        shown = record.model_copy(update={"summary": record.summary | metrics, "applied": applied})
        results.launches.append(Launch(path, migrate_record(shown), metrics))


def _read(path: Path, expected: bool) -> RunRecord | None:
    """Returns the record in `path`, or None for other JSON. `expected` says that the file must be a result.

    A file that does not parse may have been a result, so it raises `InputError`.
    """
    data = read_json(path, REMEDY)
    keys = data.keys() if isinstance(data, dict) else set()
    if "format_version" not in keys and "metrics" in keys and (expected or "environ" in keys):
        return _from_torchbench(data, path)
    if not expected and not {"format_version", "summary"} <= keys:
        return None
    record = parse_record(data, path)
    try:
        parse_time(record.started_at)
    except ValueError:
        raise InputError(f"{path} is damaged: started_at={record.started_at!r} is not an ISO 8601 time") from None
    if record.kind in CLUSTER_KINDS:
        damage: str | None = find_damage(record)
    else:
        damage = find_damage_in_parts(record) or find_damage_in_validated_run(record)
    if damage:
        raise InputError(f"{path} is damaged: {damage}; {REMEDY}")
    return record


def _from_torchbench(data: dict[str, Any], path: Path) -> RunRecord:
    metrics, environ = data["metrics"], data.get("environ", {})
    if not (metrics and isinstance(metrics, dict) and isinstance(environ, dict)):
        raise InputError(f"{path} is damaged: metrics should map names to numbers, and environ names to text")
    try:
        time = datetime.strptime(re.findall(r"\d{14}", path.name)[0], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    except (IndexError, ValueError):
        # Without a time in their names, files stay in name order.
        time = datetime.fromtimestamp(0, UTC)
    names = {"device": "device_name", "pytorch_version": "torch"}
    return RunRecord(
        id=str(path.resolve()),
        kind=TORCHBENCH,
        status="ok",
        started_at=time.isoformat(),
        config={"name": str(data.get("name", ""))},
        environment={names.get(key) or key: value for key, value in environ.items()},
        summary=cast(Summary, metrics),  # its keys are the names of the file's metrics
    )


def parse_time(text: str) -> datetime:
    """Parses an ISO time. One without a time zone is in UTC."""
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _add_manifest(results: Results, path: Path, counts: Counter[tuple[Path, str]]) -> None:
    """Adds the sweep's `rank_by`, and a problem for each case that has fewer launches than it planned."""
    try:
        manifest = read_manifest(path)
    except InputError as error:
        results.problems.append(Problem(path, str(error)))
        return
    if manifest.rank_by:
        results.rank_by.append(manifest.rank_by)
    results.problems += [
        Problem(path, f"{path.parent}: {name} has {have} of its {plan.repeats} launches; run the sweep again", name)
        for name, plan in manifest.cases.items()
        if (have := counts[path.parent, name]) < plan.repeats
    ]
