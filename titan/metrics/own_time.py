"""A rank's own time: its steps, less its waits for other ranks and for a core. Timing it never waits for a device."""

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

from titan.metrics.cores import CoreSeconds, Doubt, computing_threads

# The columns of `stretches`: a count, then seconds. DOUBT is how much of them a lack of cores could still explain.
# A GPU adds its host's seconds outside waits, and the count of steps in which it mostly kept up with that host.
COLUMNS = STEPS, COMPUTE, STALLS, DATA, DOUBT, HOST, HOST_BOUND = range(7)
EXCUSED = -1  # time that is not the rank's own
_MOST_STRETCHES = 40
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class OwnTime(ABC):
    """A lap is a step with what came between it and the one before."""

    def __init__(self) -> None:
        self._kind, self._laps = COMPUTE, 0
        self._stretches: list[np.ndarray] = []
        self._stretch_steps = 1
        self._doubt = Doubt(set())

    @contextmanager
    def spending(self, kind: int) -> Iterator[None]:
        before = self._kind
        if before == EXCUSED:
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
        self._end_lap(counts, self._doubt.take_s())
        self._laps += 1
        if self._laps.bit_count() == 1:  # threads start early, and finding them takes a while
            self._doubt.close()
            self._doubt = Doubt(self._computing_threads())

    def stretches(self) -> np.ndarray:
        """A row for each run of counted laps, the same runs on every rank. Call it when the device is idle."""
        return np.array(self._stretches).reshape(-1, len(COLUMNS))

    def close(self) -> None:
        self._doubt.close()

    def _keep(self, lap: list[float], doubt_s: float, host_s: float = 0, host_bound: bool = False) -> None:
        row = np.array([1, *lap[COMPUTE:DOUBT], doubt_s, host_s, host_bound])
        if self._stretches and self._stretches[-1][STEPS] < self._stretch_steps:
            self._stretches[-1] += row
            return
        if len(self._stretches) == _MOST_STRETCHES:
            self._stretches = [a + b for a, b in zip(self._stretches[::2], self._stretches[1::2], strict=True)]
            self._stretch_steps *= 2
        self._stretches.append(row)

    @abstractmethod
    def _computing_threads(self) -> set[int]:
        """Those whose waits for a core stay in the laps."""

    @abstractmethod
    def _mark(self) -> None:
        """Gives the time since the last mark to the present kind."""

    @abstractmethod
    def _end_lap(self, counts: bool, doubt_s: float) -> None: ...


class ThreadTime(OwnTime):
    """On a CPU. The calling thread computes while it runs, and stalls while it sleeps, is blocked or is stopped."""

    def __init__(self) -> None:
        super().__init__()
        self._no_core, self._lap = CoreSeconds({threading.get_native_id()}), [0.0] * DOUBT
        self._last = self._read()

    def _computing_threads(self) -> set[int]:
        return computing_threads() if torch.get_num_threads() > 1 else set()

    def _read(self) -> tuple[float, float, int]:
        while True:
            no_core, now, running = self._no_core.seconds(), time.perf_counter(), time.thread_time()
            if self._no_core.seconds() == no_core:  # or it lost its core between the readings
                return now - no_core, running, resource.getrusage(_THREAD).ru_nvcsw

    def _mark(self) -> None:
        before, self._last = self._last, self._read()
        if self._kind != EXCUSED:
            passed, running, sleeps = (now - then for now, then in zip(self._last, before, strict=True))
            self._lap[self._kind] += running
            if sleeps:  # otherwise the rest was taken from it, as by a hypervisor or a container's quota
                self._lap[DATA if self._kind == DATA else STALLS] += max(passed - running, 0)

    def _end_lap(self, counts: bool, doubt_s: float) -> None:
        if counts:
            self._keep(self._lap, doubt_s)
        self._lap = [0.0] * DOUBT

    def close(self) -> None:
        super().close()
        self._no_core.close()


class StreamTime(OwnTime):
    """On a GPU, from events in the stream that computes. A slow host counts as far as it leaves that stream idle."""

    def __init__(self, stream: Any, new_event: Callable[[], Any]) -> None:
        super().__init__()
        self._stream, self._new_event = stream, new_event
        self._spare: list[Any] = []
        self._marks: list[tuple[int, Any]] = []
        self._queued: deque[tuple[list[tuple[int, Any]], bool, tuple[float, float, bool]]] = deque()
        self._marked_at, self._host_s, self._kept_up = 0.0, 0.0, 0  # the last is spans in which it did, less the rest
        self._mark()

    def _computing_threads(self) -> set[int]:
        return computing_threads() | {threading.get_native_id()}

    def _mark(self) -> None:
        before, self._marked_at = self._marked_at, time.perf_counter()
        if self._marks and self._kind != EXCUSED:
            self._host_s += self._marked_at - before
            self._kept_up += 1 if self._marks[-1][1].query() else -1
        event = self._spare.pop() if self._spare else self._new_event()
        event.record(self._stream)
        self._marks.append((self._kind, event))

    def _end_lap(self, counts: bool, doubt_s: float) -> None:
        self._queued.append((self._marks, counts, (doubt_s, self._host_s, self._kept_up > 0)))
        self._marks, self._host_s, self._kept_up = self._marks[-1:], 0.0, 0
        self._read_finished()

    def _read_finished(self) -> None:
        while self._queued and self._queued[0][0][-1][1].query():
            marks, counts, of_host = self._queued.popleft()
            if counts:
                lap = [0.0] * DOUBT
                for (_, start), (kind, end) in itertools.pairwise(marks):
                    if kind != EXCUSED:
                        lap[kind] += start.elapsed_time(end) / 1000
                self._keep(lap, *of_host)
            self._spare += [event for _, event in marks[:-1]]  # the last one opens the next lap

    def stretches(self) -> np.ndarray:
        self._read_finished()
        return super().stretches()


def own_time_on(device: torch.device) -> OwnTime:
    if device.type == "cuda":
        return StreamTime(torch.cuda.current_stream(device), lambda: torch.cuda.Event(enable_timing=True))
    return ThreadTime()
