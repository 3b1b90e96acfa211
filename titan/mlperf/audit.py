"""Checks one run: its log against its records, its log with the official checker, and its records against the rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from titan.mlperf.events import SAMPLES, STATUS, events_of
from titan.mlperf.log_file import COPY_AGAIN, read_log
from titan.mlperf.official import check_compliance
from titan.mlperf.rules import broken_rules
from titan.mlperf.runs import RecordedLaunch, TimedRun
from titan.spec.errors import InputError
from titan.spec.progress import PROGRESS_NAME, LaunchProgress


@dataclass(frozen=True)
class Violation:
    check: Literal["record", "compliance", "rule"]
    name: str  # a key of the log, or for a rule a setting of titan's
    text: str


@dataclass(frozen=True)
class RunAudit:
    run: TimedRun
    outcome: Literal["reached", "missed", "running"]
    violations: list[Violation]
    lines: list[Any] = field(default_factory=list)  # of its log


def audit_run(run: TimedRun) -> RunAudit:
    try:
        rules = [Violation("rule", name, text) for name, text in broken_rules(run).items()]
        if run.last.record.status == "running":  # so there is no log
            return RunAudit(run, "running" if _is_alive(run.last) else "missed", rules)
        expected = [(one.key, one.value, one.time_ms, one.metadata or {}) for one in events_of(run)]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"a record of the run in {run.last.folder} is damaged ({type(error).__name__}: {error})"
        raise InputError(cause, remedy=COPY_AGAIN) from None
    outcome: Literal["reached", "missed"] = "missed" if run.time_to_target_s is None else "reached"
    if outcome == "missed" and not run.log_path.exists():  # as on a full disk; it still counts
        return RunAudit(run, outcome, rules)
    lines = read_log(run.log_path)
    # The official checker says nothing about the run if the log is not the run's, and may crash on such a log.
    violations = list(_first_disagreement(lines, expected)) or list(_objections(run, lines))
    return RunAudit(run, outcome, violations + rules, lines)


def _is_alive(launch: RecordedLaunch) -> bool:
    path = launch.folder / PROGRESS_NAME
    return path.exists() and LaunchProgress.read(path).is_alive()


def _first_disagreement(lines: list[Any], expected: list[tuple[Any, ...]]) -> Iterator[Violation]:
    logged = [(line.key, line.value["value"], line.timestamp, _own_metadata(line)) for line in lines]
    for number, (found, wanted) in enumerate(zip_longest(logged, expected), 1):
        if found != wanted:
            text = (
                f"event {number} of its log is {_describe(found)}, and its records give {_describe(wanted)}; "
                f"{COPY_AGAIN}"
            )
            yield Violation("record", str((wanted or found)[0]), text)
            return


def _own_metadata(line: Any) -> dict[str, Any]:
    """Returns the metadata without the file and the line number that the package adds."""
    metadata = line.value["metadata"]
    return {key: metadata[key] for key in (SAMPLES, STATUS) if isinstance(metadata, dict) and key in metadata}


def _describe(event: tuple[Any, ...] | None) -> str:
    if event is None:
        return "nothing"
    key, value, time_ms, metadata = event
    details = "".join(f", {name} {one}" for name, one in metadata.items())
    return f"{key}{'' if value is None else f' = {value}'} (time_ms {time_ms:.0f}{details})"


def _objections(run: TimedRun, lines: list[Any]) -> Iterator[Violation]:
    """The checker objects to every miss, which the score allows for. So of a miss only the logged values count."""
    objections, has_reached = check_compliance(lines), run.time_to_target_s is not None
    for key in objections.by_key:
        values = " and ".join(str(line.value["value"]) for line in lines if line.key == key)
        if values:
            yield Violation("compliance", key, f"the compliance checker refuses {key} = {values}")
        elif has_reached:
            yield Violation("compliance", key, f"the compliance checker needs {key}, which the log lacks")
    for text in objections.others if has_reached else ():
        yield Violation("compliance", "log", f"the compliance checker says: {text}")
