"""Profiler traces and CUDA memory snapshots."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from titan.metrics.breakdown import STEP_LABEL, step_breakdown
from titan.metrics.ceiling import synchronize
from titan.metrics.optional_output import OptionalOutput
from titan.spec.config import Profiling
from titan.spec.files import write_atomically, writing
from titan.torch_private import memory_snapshot, record_memory_history

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, settings: Profiling, dump_folder: Path, device: torch.device, rank: int) -> None:
        self._settings, self._device, self._rank = settings, device, rank
        self.traces = OptionalOutput("traces", dump_folder / settings.save_traces_folder)
        self.snapshots = OptionalOutput("memory snapshots", dump_folder / settings.save_memory_snapshot_folder)
        self.breakdown: dict[str, float] | None = None
        self._steps = range(0)
        self._trace: profile | None = None
        self._recording = False
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise every rank prints a line for every trace
        if settings.enable_memory_snapshot:
            record_memory_history(max_entries=100_000)

    def close(self) -> None:
        if self._settings.enable_memory_snapshot:
            record_memory_history(enabled=None)

    def due(self, step: int) -> bool:
        """Whether this step is profiled.

        Profiled steps end at a multiple of the frequency, if the run gets that far.
        """
        settings, ahead = self._settings, -step % self._settings.profile_freq
        traced = settings.profiler_warmup + settings.profiler_active if settings.enable_profiling else 0
        return ahead < max(traced, settings.enable_memory_snapshot) and step + ahead in self._steps

    @contextmanager
    def during(self, steps: range) -> Iterator[None]:
        self._steps = steps
        if self._settings.enable_profiling and steps and not any(map(self.due, steps)):
            log.warning(
                f"profiling.profile_freq={self._settings.profile_freq} falls on none of steps {steps[0]} to "
                f"{steps[-1]}, so nothing is profiled; lower it"
            )
        try:
            yield
        finally:
            if self._trace is not None:  # the run stopped while profiling; an open trace would block the next profiler
                self._advance(recording=True)
                self._stop()

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        ahead = -step % self._settings.profile_freq
        if not self._settings.enable_profiling:
            yield
        elif ahead:
            self._advance(recording=ahead < self._settings.profiler_active)
            yield
        else:
            self._advance(recording=True)
            synchronize(self._device)  # the breakdown is of this step alone
            with record_function(STEP_LABEL):
                yield
                synchronize(self._device)
            trace = self._stop()
            path = self.traces.folder / f"iteration_{step}" / f"rank{self._rank}_trace.json"
            self.traces.attempt(lambda: _export(trace, path))
            self.breakdown = step_breakdown(trace.events(), self._device.type == "cuda")
        if not ahead:
            self.snapshot(f"iteration_{step}")

    def _advance(self, recording: bool) -> None:
        if self._trace is None:
            activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._device.type == "cuda" else [])]
            self._trace = profile(activities=activities, acc_events=True)
            self._trace.prepare_trace()
        if recording and not self._recording:
            self._trace.start_trace()
            self._recording = True

    def _stop(self) -> profile:
        assert self._trace is not None
        trace, self._trace, self._recording = self._trace, None, False
        trace.stop_trace()
        return trace

    def snapshot(self, name: str) -> None:
        """Saves a CUDA memory snapshot, which opens at https://pytorch.org/memory_viz."""
        if self._settings.enable_memory_snapshot:
            path = self.snapshots.folder / name / f"rank{self._rank}_memory_snapshot.pickle"
            self.snapshots.attempt(lambda: write_atomically(path, pickle.dumps(memory_snapshot())))


def _export(trace: profile, path: Path) -> None:
    """Writes a trace, or raises an error with the cause.

    When Kineto fails, it leaves the trace under its temporary name. It raises nothing, or from torch 2.16 on an error
    without the cause.
    """
    scratch = path.with_name(f"{path.name}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with suppress(RuntimeError):
            trace.export_chrome_trace(str(path))
        if not path.exists():
            try:
                with scratch.open("ab") as file:
                    file.write(bytes(2**20))  # fails as Kineto did, but with the cause
            finally:
                scratch.unlink(missing_ok=True)
            raise OSError("the profiler did not finish writing it")
