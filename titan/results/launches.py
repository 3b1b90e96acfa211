"""Reads the launches of one run from its dump folder, including those that were killed or are still running."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from titan.results.read import is_number, parse_time
from titan.spec.errors import InputError
from titan.spec.failure import Failure
from titan.spec.progress import PROGRESS_NAME, LaunchProgress
from titan.spec.record import RECORD_NAME, RunRecord, read_logged_windows, read_record
from titan.spec.record_damage import find_damage_in_validated_run
from titan.spec.record_fields import GoodputFigures

log = logging.getLogger(__name__)

_VANISHED = Failure("node_lost", "the launch ended without finishing its record, so all of its processes were killed")


@dataclass(frozen=True)
class RunLaunch:
    """One launch. Without a `progress` file, as in an earlier release, the figures come from its record and log."""

    folder: Path
    record: RunRecord
    progress: LaunchProgress | None

    @cached_property
    def is_running(self) -> bool:
        return self.record.status == "running" and self.progress is not None and self.progress.is_alive()

    @property
    def failure(self) -> Failure | None:
        """Why it ended before the last step, which may be a stop on request."""
        record = self.record
        if record.status == "ok" or self.is_running:
            return None
        if record.status == "running":
            return _VANISHED
        kind: Any = {"oom": "out_of_memory", "interrupted": "interrupted"}.get(record.status, "error")
        return record.failure or Failure(kind, record.error or record.status)

    @property
    def has_failed(self) -> bool:
        return self.failure is not None and self.failure.kind != "interrupted"

    @property
    def goodput(self) -> GoodputFigures | None:
        """Its own account. A failed launch's record also counts steps after the last progress."""
        return self.progress.goodput if self.progress else self.record.summary.get("goodput")

    @property
    def began_at(self) -> float:
        if self.progress:
            return self.progress.began_at
        if self.record.finished_at and self.goodput:
            return parse_time(self.record.finished_at).timestamp() - self.goodput["total_s"]
        return parse_time(self.record.started_at).timestamp()

    @cached_property
    def ended_at(self) -> float:
        """When it ended, as far as is known; now, if it is running."""
        if self.is_running:
            return time.time()
        if self.record.finished_at:
            return parse_time(self.record.finished_at).timestamp()
        if self.progress:
            return self.progress.alive_at
        return max(path.stat().st_mtime for path in self.folder.iterdir())

    @property
    def first_step(self) -> int:
        """0 if it failed before it knew where to start."""
        return self.progress.first_step if self.progress else self.record.applied.get("first_step", 0)

    @property
    def step(self) -> int:
        """The last step that it is known to have trained, or the one that it resumed from."""
        saved = self.progress.step if self.progress else max(self.first_step - 1, 0)
        return max(saved, *self.losses, 0)

    @property
    def timed_step(self) -> int:
        """The step that `goodput` goes up to. The progress file may be a few seconds behind the log."""
        return self.progress.step if self.progress else self.step

    @property
    def saved_step(self) -> int:
        return self.progress.saved_step if self.progress else self.step

    @property
    def ranks(self) -> int:
        return int(self.record.environment.get("world_size", 0))

    @property
    def checkpoint_folder(self) -> str | None:
        """None if it neither saves nor resumes, and so is a run of its own."""
        settings = self.record.config.get("checkpoint", {})
        return str(settings.get("folder")) if settings.get("enable") else None

    @cached_property
    def losses(self) -> dict[int, float]:
        """The loss of each log window, by its last step."""
        found = {}
        for row in read_logged_windows(self.folder):
            with suppress(ValueError, KeyError, TypeError):  # a damaged line has no usable step or loss
                if is_number(row["loss"]):
                    found[int(row["step"])] = row["loss"]
        return found


def launches_of_run(dump_folder: Path) -> list[RunLaunch]:
    """Returns the launches of the folder's newest training run, oldest first. It is empty if there is none."""
    found = [launch for path in sorted(dump_folder.glob(f"runs/*/{RECORD_NAME}")) if (launch := _read(path))]
    found.sort(key=lambda launch: launch.began_at)
    # Repeating the command of a finished run, or a launch that is refused, trains nothing and does not prolong the run.
    while len(found) > 1 and _was_idle(found[-1]):
        found.pop()
    if not found or found[-1].checkpoint_folder is None:
        return found[-1:]
    run: list[RunLaunch] = []
    for launch in reversed([one for one in found if one.checkpoint_folder == found[-1].checkpoint_folder]):
        starter = next((later for later in run if later.first_step), None)
        is_from_scratch = starter is not None and starter.record.applied.get("resumed_from") is None
        if starter and is_from_scratch and not _failed_before_a_checkpoint(launch, starter):
            break
        run.insert(0, launch)
    return run


def _was_idle(launch: RunLaunch) -> bool:
    is_refused = launch.failure is not None and launch.failure.kind == "bad_input"
    return (launch.record.status == "ok" or is_refused) and launch.step < max(launch.first_step, 1)


def _failed_before_a_checkpoint(launch: RunLaunch, later: RunLaunch) -> bool:
    """Whether `later`, which starts at step 1, is another try of `launch`, and not a new run in the same folder."""
    has_saved = launch.saved_step > 0 if launch.progress else not launch.has_failed
    return launch.failure is not None and not has_saved and _job_words(launch) == _job_words(later)


def _job_words(launch: RunLaunch) -> list[str]:
    """Returns the command without the numbers of ranks and restarts, which may change within a run."""
    words = launch.record.command
    options = ("--nproc", "--nnodes", "--max-restarts")
    return [word for before, word in zip(["", *words], words, strict=False) if not {before, word} & set(options)]


def _read(path: Path) -> RunLaunch | None:
    try:
        record = read_record(path)
        parse_time(record.started_at)
        if damage := find_damage_in_validated_run(record):
            raise InputError(f"{path} is damaged: {damage}")
        progress = path.with_name(PROGRESS_NAME)
        launch = RunLaunch(path.parent, record, LaunchProgress.read(progress) if progress.exists() else None)
    except (InputError, ValueError) as error:
        log.warning(f"a launch is left out, and its time counts as lost: {error}")
        return None
    return launch if record.kind == "train" and (record.stand_in or not record.simulated) else None
