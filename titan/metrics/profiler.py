"""Profiler traces and CUDA memory snapshots."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from titan.metrics.breakdown import STEP_LABEL, step_breakdown
from titan.metrics.ceiling import synchronize
from titan.spec.config import Profiling
from titan.spec.files import write_atomically

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, settings: Profiling, dump_folder: Path, device: torch.device, rank: int) -> None:
        self._settings, self._folder, self._device, self._rank = settings, dump_folder, device, rank
        self.breakdown: dict[str, float] | None = None
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or every rank announces every trace
        if settings.enable_memory_snapshot:
            torch.cuda.memory._record_memory_history(max_entries=100_000)

    def due(self, step: int) -> bool:
        wanted = self._settings.enable_profiling or self._settings.enable_memory_snapshot
        return wanted and step % self._settings.profile_freq == 0

    def warn_if_idle(self, steps: range) -> None:
        if self._settings.enable_profiling and steps and not any(map(self.due, steps)):
            log.warning(
                f"profiling.profile_freq={self._settings.profile_freq} falls on none of steps {steps[0]} to "
                f"{steps[-1]}, so nothing is profiled; lower it"
            )

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        if self._settings.enable_profiling:
            on_gpu = self._device.type == "cuda"
            activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
            with profile(activities=activities, acc_events=True) as trace, record_function(STEP_LABEL):
                yield
                synchronize(self._device)
            folder = self._folder / self._settings.save_traces_folder / f"iteration_{step}"
            folder.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(folder / f"rank{self._rank}_trace.json"))
            self.breakdown = step_breakdown(trace.events(), on_gpu)
        else:
            yield
        self.snapshot(f"iteration_{step}")

    def snapshot(self, name: str) -> None:
        """Opens at https://pytorch.org/memory_viz."""
        if self._settings.enable_memory_snapshot:
            folder = self._folder / self._settings.save_memory_snapshot_folder / name
            write_atomically(
                folder / f"rank{self._rank}_memory_snapshot.pickle", pickle.dumps(torch.cuda.memory._snapshot())
            )
