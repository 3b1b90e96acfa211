"""Measures a rank's own time: its steps without its waits for other ranks and for a CPU core.

Straggler detection compares these times. Measuring them never synchronizes with the device.
"""

import itertools
import resource
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from titan.metrics.cores import CoreSeconds, RunQueueDelay, computing_threads

# The columns of `intervals`: a number of steps, and then seconds. RUN_QUEUE is how much of those seconds the run-queue
# delay of other threads could explain. A GPU adds HOST, its host's seconds outside waits, and HOST_BOUND, the number of
# steps in which the GPU mostly waited for the host.
COLUMNS = STEPS, COMPUTE, STALLS, DATA, RUN_QUEUE, HOST, HOST_BOUND = range(7)
NOT_OWN = -1  # time that is not the rank's own
_MAX_INTERVALS = 40
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class OwnTime(ABC):
    """Times laps. A lap is a step, together with whatever happened since the step before it."""

    def __init__(self) -> None:
        self._kind, self._laps = COMPUTE, 0
        self._intervals: list[np.ndarray] = []
        self._interval_steps = 1
        self._run_queue = RunQueueDelay(set())

    @contextmanager
    def spending(self, kind: int) -> Iterator[None]:
        before = self._kind
        if before == NOT_OWN:
            yield
            return
        self._mark()
        self._kind = kind
        try:
            yield
        finally:
            self._mark()
            self._kind = before

    def lap(self, counts: bool) -> None:
        self._mark()
        self._end_lap(counts, self._run_queue.take_s())
        self._laps += 1
        if self._laps.bit_count() == 1:  # look for new threads ever more rarely: most start early, and it is slow
            self._run_queue.close()
            self._run_queue = RunQueueDelay(self._computing_threads())

    def intervals(self) -> np.ndarray:
        """Returns a row for each interval of counted laps, the same on every rank. Call it when the device is idle."""
        return np.array(self._intervals).reshape(-1, len(COLUMNS))

    def close(self) -> None:
        self._run_queue.close()

    def _keep(self, lap: list[float], run_queue_s: float, host_s: float = 0, host_bound: bool = False) -> None:
        row = np.array([1, *lap[COMPUTE:RUN_QUEUE], run_queue_s, host_s, host_bound])
        if self._intervals and self._intervals[-1][STEPS] < self._interval_steps:
            self._intervals[-1] += row
            return
        if len(self._intervals) == _MAX_INTERVALS:
            self._intervals = [a + b for a, b in zip(self._intervals[::2], self._intervals[1::2], strict=True)]
            self._interval_steps *= 2
        self._intervals.append(row)

    @abstractmethod
    def _computing_threads(self) -> set[int]:
        """Returns the threads whose run-queue delay is still included in the laps."""

    @abstractmethod
    def _mark(self) -> None:
        """Adds the time since the last mark to the current kind."""

    @abstractmethod
    def _end_lap(self, counts: bool, run_queue_s: float) -> None: ...


class ThreadTime(OwnTime):
    """Own time on a CPU. The calling thread computes while it runs, and stalls while it sleeps, is blocked or is
    stopped.
    """

    def __init__(self) -> None:
        super().__init__()
        self._no_core, self._lap = CoreSeconds({threading.get_native_id()}), [0.0] * RUN_QUEUE
        self._last = self._read()

    def _computing_threads(self) -> set[int]:
        return computing_threads() if torch.get_num_threads() > 1 else set()

    def _read(self) -> tuple[float, float, int]:
        while True:
            no_core, now, running = self._no_core.seconds(), time.perf_counter(), time.thread_time()
            if self._no_core.seconds() == no_core:  # otherwise it was preempted between the readings
                return now - no_core, running, resource.getrusage(_THREAD).ru_nvcsw

    def _mark(self) -> None:
        before, self._last = self._last, self._read()
        if self._kind != NOT_OWN:
            passed, running, sleeps = (now - then for now, then in zip(self._last, before, strict=True))
            self._lap[self._kind] += running
            if sleeps:  # otherwise the rest is stolen time, taken by a hypervisor or a container's CPU quota
                self._lap[DATA if self._kind == DATA else STALLS] += max(passed - running, 0)

    def _end_lap(self, counts: bool, run_queue_s: float) -> None:
        if counts:
            self._keep(self._lap, run_queue_s)
        self._lap = [0.0] * RUN_QUEUE

    def close(self) -> None:
        super().close()
        self._no_core.close()


class StreamTime(OwnTime):
    """Own time on a GPU, from CUDA events on the compute stream. A slow host counts when it leaves that stream idle."""

    def __init__(self, stream: Any, new_event: Callable[[], Any]) -> None:
        super().__init__()
        self._stream, self._new_event = stream, new_event
        self._spare: list[Any] = []
        self._events: list[tuple[int, Any]] = []
        self._queued: deque[tuple[list[tuple[int, Any]], bool, tuple[float, float, bool]]] = deque()
        self._marked_at, self._host_s = 0.0, 0.0
        self._kept_up = 0  # spans in which the GPU kept up with the host, minus those in which it did not
        self._mark()

    def _computing_threads(self) -> set[int]:
        return computing_threads() | {threading.get_native_id()}

    def _mark(self) -> None:
        before, self._marked_at = self._marked_at, time.perf_counter()
        if self._events and self._kind != NOT_OWN:
            self._host_s += self._marked_at - before
            self._kept_up += 1 if self._events[-1][1].query() else -1
        event = self._spare.pop() if self._spare else self._new_event()
        event.record(self._stream)
        self._events.append((self._kind, event))

    def _end_lap(self, counts: bool, run_queue_s: float) -> None:
        self._queued.append((self._events, counts, (run_queue_s, self._host_s, self._kept_up > 0)))
        self._events, self._host_s, self._kept_up = self._events[-1:], 0.0, 0
        self._read_finished()

    def _read_finished(self) -> None:
        while self._queued and self._queued[0][0][-1][1].query():
            events, counts, of_host = self._queued.popleft()
            if counts:
                lap = [0.0] * RUN_QUEUE
                for (_, start), (kind, end) in itertools.pairwise(events):
                    if kind != NOT_OWN:
                        lap[kind] += start.elapsed_time(end) / 1000
                self._keep(lap, *of_host)
            self._spare += [event for _, event in events[:-1]]  # the last one opens the next lap

    def intervals(self) -> np.ndarray:
        self._read_finished()
        return super().intervals()


def own_time_on(device: torch.device) -> OwnTime:
    if device.type == "cuda":
        return StreamTime(torch.cuda.current_stream(device), lambda: torch.cuda.Event(enable_timing=True))
    return ThreadTime()
