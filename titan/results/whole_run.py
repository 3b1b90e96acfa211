"""One account of a run over all its launches: its state, its failures, and where its time went."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

from titan.results.launches import RunLaunch, launches_of_run
from titan.results.read import is_number
from titan.results.trained_runs import target_of, validates
from titan.spec.errors import InputError
from titan.spec.progress import LAUNCHERS_FOLDER, Heartbeat
from titan.spec.save_interval import SaveAdvice

State = Literal["running", "restarting", "finished", "stopped", "failed"]

_OF_A_RESTART = ("startup", "restore", "warmup")
_ENOUGH_FAILURES = 3  # for a failure rate


@dataclass(frozen=True)
class WholeRun:
    launches: list[RunLaunch]
    kept_steps: list[range]  # of each launch: those that no later launch had to repeat
    state: State
    total_s: float
    productive_s: float
    lost_s: dict[str, float]  # by cause

    @property
    def is_timed(self) -> bool:
        """Whether its times mean anything. Those of the stand-in GPU do not."""
        return not any(launch.record.stand_in for launch in self.launches)

    @property
    def step(self) -> int:
        return next((launch.step for launch in reversed(self.launches) if launch.first_step), 0)

    @property
    def steps(self) -> int | None:
        """The run's length. With `training.epochs`, it is known only once a launch has read the data."""
        launch = next((one for one in reversed(self.launches) if one.first_step), self.launches[-1])
        training = launch.record.config.get("training", {})
        return training.get("steps") if launch.first_step or not training.get("epochs") else None

    @property
    def target(self) -> dict[str, float | None] | None:
        """The target loss and what it took, which is None until it is reached. None for a run without a target."""
        record = next((one for one in reversed(self.launches) if one.first_step), self.launches[-1]).record
        if not validates(record) or target_of(record) is None:
            return None
        figures = {key: record.summary.get(key) for key in ("tokens_to_target", "time_to_target_s", "joules_to_target")}
        return {"loss": target_of(record), **{key: one if is_number(one) else None for key, one in figures.items()}}

    @property
    def failed(self) -> list[RunLaunch]:
        return [launch for launch in self.launches if launch.has_failed]

    @property
    def goodput(self) -> float:
        return self.productive_s / self.total_s if self.total_s else 0.0

    @property
    def device_hours(self) -> float:
        return sum((launch.ended_at - launch.began_at) * launch.ranks for launch in self.launches) / 3600

    @property
    def kwh(self) -> float | None:
        """The GPUs' measured energy, or None if no launch could read it."""
        joules = [one.progress.joules for one in self.launches if one.progress and one.progress.joules is not None]
        return sum(joules) / 3.6e6 if joules else None

    @property
    def kwh_share(self) -> float:
        """The share of the device-hours that `kwh` covers. A killed launch is measured only up to its last save."""
        hours = sum(one.progress.joules_over_s * one.ranks for one in self.launches if one.progress) / 3600
        return min(hours / self.device_hours, 1) if self.device_hours else 0.0

    @property
    def losses(self) -> dict[int, float]:
        """The run's loss curve, without the steps that were repeated."""
        kept = zip(self.launches, self.kept_steps, strict=True)
        return {step: loss for launch, steps in kept for step, loss in launch.losses.items() if step in steps}

    def save_advice(self) -> SaveAdvice | None:
        """Returns advice from this run's own failures and saves, or None if it has had too few."""
        saves = sum(launch.progress.saves for launch in self.launches if launch.progress)
        restarts_s = [
            later.began_at - launch.ended_at + sum(later.goodput["lost_s"][cause] for cause in _OF_A_RESTART)
            for launch, later in zip(self.launches, self.launches[1:], strict=False)
            if launch.has_failed and later.goodput
        ]
        if len(restarts_s) < _ENOUGH_FAILURES or not saves or not self.lost_s.get("checkpoint"):
            return None
        mtbf_s = (self.total_s - self.lost_s["between_launches"]) / len(self.failed)
        return SaveAdvice(mtbf_s, self.lost_s["checkpoint"] / saves, max(median(restarts_s), 0))


def read_whole_run(dump_folder: Path) -> WholeRun | None:
    """Returns the account of the folder's newest training run, or None if it holds none."""
    if not (launches := launches_of_run(dump_folder)):
        return None
    state, waited_until = _state(launches, dump_folder)
    kept_steps = _kept_steps(launches)
    productive_s, lost_s = 0.0, defaultdict[str, float](float, redone=0.0, failure=0.0, between_launches=0.0)
    clock = launches[0].began_at
    for launch, kept in zip(launches, kept_steps, strict=True):
        lost_s["between_launches"] += max(launch.began_at - clock, 0)
        # Launches overlap if the nodes' clocks differ, or if a second job was refused meanwhile.
        seconds = max(launch.ended_at - max(launch.began_at, clock), 0)
        clock = max(clock, launch.ended_at)
        own_s, own_lost_s = _split(launch, kept)
        scale = min(seconds / max(own_s + sum(own_lost_s.values()), 1e-9), 1)
        productive_s += scale * own_s
        for cause, lost in own_lost_s.items():
            lost_s[cause] += scale * lost
    lost_s["between_launches"] += max(waited_until - clock, 0)
    return WholeRun(launches, kept_steps, state, productive_s + sum(lost_s.values()), productive_s, dict(lost_s))


def _state(launches: list[RunLaunch], dump_folder: Path) -> tuple[State, float]:
    """Returns the state, and until when a launcher has been waiting for the next launch."""
    last = launches[-1]
    if any(launch.is_running for launch in launches):
        return "running", 0
    if last.failure is None:
        return "finished", 0
    for path in dump_folder.glob(f"{LAUNCHERS_FOLDER}/[!.]*"):
        with suppress(InputError):  # it has just ended
            if Heartbeat.read(path).is_alive():
                return "restarting", time.time()
    return "failed" if last.has_failed else "stopped", 0


def _kept_steps(launches: list[RunLaunch]) -> list[range]:
    kept: list[range] = []
    limit: int | None = None  # the earliest step that a later launch has resumed from
    for launch in reversed(launches):
        last = launch.step
        if limit is not None:
            last = min(last, limit)
        elif launch.has_failed:  # the steps after its last save will have to be repeated
            last = min(last, launch.saved_step)
        kept.insert(0, range(launch.first_step, last + 1) if launch.first_step else range(0))
        if launch.first_step:
            limit = launch.first_step - 1 if limit is None else min(limit, launch.first_step - 1)
    return kept


def _split(launch: RunLaunch, kept: range) -> tuple[float, dict[str, float]]:
    """Returns a launch's productive seconds, and its lost ones by cause."""
    seconds, own = launch.ended_at - launch.began_at, launch.goodput
    if own is None:  # it never trained, or it was killed under a release that wrote no progress
        return 0, {"startup" if launch.step < max(launch.first_step, 1) else "other": max(seconds, 0)}
    lost_s = dict(own["lost_s"])
    # A launch alone counts the steps that it repeats. Here they count where their work was lost, which is exact.
    trained_s = own["productive_s"] + lost_s.get("redone", 0)
    timed_steps = max(launch.timed_step - launch.first_step + 1, 1)
    productive_s = trained_s * min(len(kept) / timed_steps, 1)
    lost_s["redone"] = trained_s - productive_s
    if launch.is_running:  # its current log window has no figures yet
        return productive_s, lost_s
    rest_s = max(seconds - own["total_s"], 0)
    logged_later_s = min(trained_s * (launch.step - launch.timed_step) / timed_steps, rest_s)
    lost_s["redone"] += logged_later_s
    cause = "failure" if launch.has_failed else "other"
    return productive_s, lost_s | {cause: lost_s.get(cause, 0) + rest_s - logged_later_s}
