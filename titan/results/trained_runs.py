"""Joins the launches of each validated training run, and says how the run ended.

Speed is a figure of one launch. What a model has learnt is a figure of a whole run, which may take several launches.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from titan.results.migration import first_step, run_key
from titan.results.read import Launch, Results, is_number
from titan.spec.record import RunRecord, read_logged_windows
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


def has_started(record: RunRecord) -> bool:
    """Whether the launch got as far as building its model, so that the record says what it applied."""
    return "layout" in record.applied


def ending_of(record: RunRecord) -> Ending:
    kind = record.failure.kind if record.failure else None
    if is_number(record.summary.get("tokens_to_target")) and kind != "corruption":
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
            earlier = _without_older_branches([run for run in open_runs if _continues(launch, run[-1])])
            if launch.record.summary.get("steps") == 0 and any(run[-1].record.status == "ok" for run in earlier):
                continue  # the command of a finished run was given again
            replaced = [run for run in earlier if not _diverged_with_other_settings(run[-1].record, launch.record)]
            open_runs = [run for run in open_runs if not any(run is one for one in replaced)]
            open_runs.append([*sorted((one for run in earlier for one in run), key=lambda one: one.time), launch])
        runs += map(TrainedRun, open_runs)
    return sorted(runs, key=lambda run: run.last.time)


def _without_older_branches(runs: list[list[Launch]]) -> list[list[Launch]]:
    """Keeps the newest of the runs that trained, since a checkpoint comes from one. The others keep their outcomes."""
    trained = [run for run in runs if any(has_started(launch.record) for launch in run)]
    return [run for run in runs if not any(run is older for older in trained[:-1])]


def _diverged_with_other_settings(earlier: RunRecord, later: RunRecord) -> bool:
    """Such a launch is the start of the later one's run, and also stays as the outcome of its own recipe."""
    has_changed = any(earlier.config.get(name) != later.config.get(name) for name in ("optimizer", "lr_scheduler"))
    return has_changed and ending_of(earlier) == "diverged"


def _continues(later: Launch, earlier: Launch) -> bool:
    keys = run_key(later.record), run_key(earlier.record)
    if None in keys:  # a launch that died before it trained has no clock, and nor has an earlier release's
        has_resumed = bool(later.record.applied.get("resumed_from"))
        is_beside = later.path.parent.parent == earlier.path.parent.parent
        is_same_run = has_resumed and is_beside and _may_share_checkpoints(later.record, earlier.record)
    else:
        is_same_run = keys[0] == keys[1]
    if not is_same_run or earlier.record.status != "ok":
        return is_same_run
    # A finished run can be prolonged. A launch that trains the same steps again is a branch, and so a run of its own.
    return first_step(later.record) > _last_step(earlier.record)


def _may_share_checkpoints(later: RunRecord, earlier: RunRecord) -> bool:
    settings, later_settings = (record.config.get("checkpoint", {}) for record in (earlier, later))
    is_saved_there = settings.get("enable") and settings.get("folder") == later_settings.get("folder")
    return bool(is_saved_there) or not has_started(earlier)


def _last_step(record: RunRecord) -> float:
    """Returns where a finished launch ended. `summary.steps` is second choice, as it counts steps that were undone."""
    step = record.windows[-1].get("step") if record.windows else None
    return step if is_number(step) else first_step(record) + (record.summary.get("steps") or 0) - 1


def windows_of(launch: Launch) -> list[WindowRow]:
    """Returns a launch's log windows. A launch that was killed has its windows only in `metrics.jsonl`."""
    if launch.record.status == "ok" or len(launch.record.windows) > 1:
        return launch.record.windows
    return read_logged_windows(launch.path.parent) or launch.record.windows
