"""Reads the records that `titan plan --calibrate` names, and builds the cluster that they describe."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from titan.plan.calibrate import calibrate, observe
from titan.plan.cluster import Cluster
from titan.plan.hardware import ManualSpecs, describe_cluster, device_of, named_device
from titan.results.read import THROUGHPUT, load_results
from titan.spec.errors import InputError
from titan.spec.record import RunRecord, read_record

log = logging.getLogger(__name__)

_LARGEST_RECORD_BYTES = 2**25  # larger files are the profiler's traces


def read_measurements(source: Path) -> list[RunRecord]:
    """Returns the machine records and titan's training runs in a file or folder. Warns of what it leaves out."""
    below = (path for path in source.rglob("*.json") if not _is_hidden(path.relative_to(source)))
    found = {path: _machine_record(path) for path in ([source] if source.is_file() else sorted(below))}
    machines = [record for record in found.values() if record]
    if machines and len(machines) == len(found):
        return machines
    try:
        results = load_results(source)
    except InputError as error:
        if not machines:
            raise
        log.warning(str(error))
        return machines
    runs = []
    for launch in results.launches:
        record = launch.record
        if record.kind == "train" and record.applied["trainer"] == "titan":
            if THROUGHPUT in launch.metrics:
                runs.append(record)
        elif record.kind != "machine":
            log.warning(f"{launch.path} is not a run of titan's trainer, so it calibrates nothing")
    if not machines and not runs:
        cause = results.problems[0].message if results.problems else f"{source} holds no run of titan's trainer"
        raise InputError(f"{cause}; give --calibrate what `titan machine --out` or `titan bench` wrote")
    for problem in results.problems:
        log.warning(problem.message)
    return machines + runs


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _machine_record(path: Path) -> RunRecord | None:
    """Returns the record of `titan machine` in `path`, or None. `load_results` reports other unreadable files."""
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_RECORD_BYTES:
            return None
        record = read_record(path)
    except InputError:
        if path.name == "machine.json":
            raise
        return None
    if record.kind == "machine" and record.status != "ok":
        raise InputError(f"{path} has status {record.status}; repeat `titan machine`, or remove the file")
    if record.kind == "machine" and record.simulated:
        return None  # `load_results` says why it is no measurement
    if record.kind == "machine" and "series" in record.summary and "collectives" not in record.summary:
        log.warning(f"{path} is of `titan qualify` or --no-ceilings, so it calibrates nothing")
        return None
    return record if record.kind == "machine" else None


def calibrated_cluster(name: str | None, manual: ManualSpecs, sources: Sequence[Path]) -> Cluster:
    """Returns the cluster, calibrated by the records in `sources`. `name` defaults to the records' device."""
    records = [record for source in sources for record in read_measurements(source)]
    measured = sorted({device_of(record) for record in records})
    if not name and not measured:
        raise InputError("name the hardware, as in --device h100, or give --calibrate a record of `titan machine`")
    name = name or measured[0]
    asked = device.name if (device := named_device(name)) else name
    if others := [other for other in measured if other.lower() != asked.lower()]:
        raise InputError(
            f"a record to calibrate with is from {others[0]}, and the plan is for {asked}; "
            "give records of one device, and leave out --device"
        )
    cluster = describe_cluster(name, manual, [record for record in records if record.kind == "machine"])
    if not (observations := observe([record for record in records if record.kind == "train"])):
        return cluster
    cluster = calibrate(cluster, observations)
    fit = tuple(one.prediction(cluster).step_time_s / one.step_time_s for one in observations)
    worst = max(abs(ratio - 1) for ratio in fit)
    cases = "case" if len(observations) == 1 else "cases"
    note = f"{len(observations)} measured {cases}, fitted to within {worst:.1%}"
    kinds = tuple(one.job.kind for one in observations)
    return replace(cluster, notes=(*cluster.notes, note), fit=fit, fit_kinds=kinds)
