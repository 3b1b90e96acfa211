"""Joins the launches of each validated training run, and says how the run ended.

Speed is a figure of one launch. What a model has learnt is a figure of a whole run, which may take several launches.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

from titan.results.migration import first_step, run_key
from titan.results.read import Launch, Results, is_number
from titan.spec.record import RunRecord
from titan.spec.record_fields import WindowRow

# "finished": it took its last step, without reaching a target. "unusable": its end says nothing about its recipe.
Ending = Literal["reached", "finished", "diverged", "timed out", "unusable"]


@dataclass(frozen=True)
class TrainedRun:
    launches: Sequence[Launch]  # oldest first

    @property
    def last(self) -> Launch:
        return self.launches[-1]

    @property
    def record(self) -> RunRecord:
        return self.last.record

    @property
    def seed(self) -> Any:
        return self.record.config.get("debug", {}).get("seed")

    @property
    def target(self) -> float | None:
        return target_of(self.record)

    @property
    def ending(self) -> Ending:
        return ending_of(self.record)

    def figure(self, key: str) -> float | None:
        """Returns a number of the last launch's summary, or None if it has none."""
        value = self.record.summary.get(key)
        return value if is_number(value) and value >= 0 else None

    @cached_property
    def windows(self) -> list[WindowRow]:
        """The log windows of all launches, without those that a later launch repeated."""
        kept: list[WindowRow] = []
        for launch in self.launches:
            if rows := [row for row in windows_of(launch) if is_number(row.get("step"))]:
                kept = [row for row in kept if row["step"] < first_step(launch.record)] + rows
        return kept


def target_of(record: RunRecord) -> float | None:
    target = record.config.get("validation", {}).get("target_loss")
    return target if is_number(target) else None


def validates(record: RunRecord) -> bool:
    is_on = record.config.get("validation", {}).get("enable") or "validation_loss" in record.summary
    return record.kind == "train" and not record.simulated and bool(is_on)


def ending_of(record: RunRecord) -> Ending:
    kind = record.failure.kind if record.failure else None
    if is_number(record.summary.get("tokens_to_target")):
        return "reached"
    if record.status == "ok":
        is_nan = "validation_loss" in record.summary and not is_number(record.summary["validation_loss"])
        return "diverged" if is_nan else "finished"
    if kind in ("not_finite", "loss_spike"):
        return "diverged"
    return "timed out" if kind == "timeout" and target_of(record) is not None else "unusable"


def trained_runs(results: Results) -> list[TrainedRun]:
    """Returns the runs that validate, oldest first. A launch that a later one continued is a part of that one's run."""
    related = defaultdict(list)
    for launch in sorted([*results.launches, *results.unfinished, *results.stepless], key=lambda one: one.time):
        if validates(launch.record):
            related[launch.case, TrainedRun([launch]).seed].append(launch)
    runs: list[TrainedRun] = []
    for launches in related.values():
        open_runs: list[list[Launch]] = []
        for launch in launches:
            earlier = [run for run in open_runs if _continues(launch, run[-1])]
            if launch.record.summary.get("steps") == 0 and any(run[-1].record.status == "ok" for run in earlier):
                continue  # the command of a finished run was given again
            open_runs = [run for run in open_runs if not any(run is one for one in earlier)]
            open_runs.append([*(one for run in earlier for one in run), launch])
        runs += map(TrainedRun, open_runs)
    return sorted(runs, key=lambda run: run.last.time)


def _continues(later: Launch, earlier: Launch) -> bool:
    keys = run_key(later.record), run_key(earlier.record)
    if None in keys:  # a launch that died before it trained has no clock, and nor has an earlier release's
        has_resumed = bool(later.record.applied.get("resumed_from"))
        is_same_run = has_resumed and later.path.parent.parent == earlier.path.parent.parent
    else:
        is_same_run = keys[0] == keys[1]
    if not is_same_run or earlier.record.status != "ok":
        return is_same_run
    # A finished run can be prolonged. A launch that trains the same steps again is a branch, and so a run of its own.
    return first_step(later.record) >= first_step(earlier.record) + (earlier.record.summary.get("steps") or 0)


def windows_of(launch: Launch) -> list[WindowRow]:
    """Returns a launch's log windows. A launch that was killed has its windows only in `metrics.jsonl`."""
    if launch.record.status == "ok" or len(launch.record.windows) > 1:
        return launch.record.windows
    rows = []
    with suppress(OSError):
        for line in launch.path.with_name("metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # the kill may have cut the last line
                if isinstance(row := json.loads(line), dict):
                    rows.append(cast(WindowRow, row))
    return rows or launch.record.windows
