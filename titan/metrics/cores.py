"""Reads from Linux's scheduler how long threads ran, and how long they waited for a core (run-queue delay)."""

import os
import threading
from contextlib import suppress
from pathlib import Path

RUNNING, WAITING = 0, 1
_MAX_DELAY_RATIO = 3  # the most run-queue delay that counts for a thread, as a multiple of its running time
_TASKS = Path("/proc/self/task")


class CoreSeconds:
    """Counts some threads' running time or run-queue delay since it was made. It stays zero unless `counted()`."""

    def __init__(self, threads: set[int], column: int = WAITING) -> None:
        self._column = column
        self._nanoseconds: dict[int, int] = {}  # the latest, by file descriptor
        for thread in threads:
            with suppress(OSError):
                self._nanoseconds[os.open(_TASKS / str(thread) / "schedstat", os.O_RDONLY)] = 0
        self._zero = 0.0
        self._zero = self.seconds()

    def seconds(self) -> float:
        for file in self._nanoseconds:
            with suppress(ProcessLookupError):  # the thread has ended
                self._nanoseconds[file] = int(os.pread(file, 128, 0).split()[self._column])
        return sum(self._nanoseconds.values()) / 1e9 - self._zero

    def close(self) -> None:
        while self._nanoseconds:
            os.close(self._nanoseconds.popitem()[0])


def counted() -> bool:
    """Whether this kernel keeps scheduler statistics."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[2]) > 0
    except OSError:
        return False


def python_threads() -> set[int]:
    """Returns the other Python threads. They can delay the calling thread by holding the GIL, or its next batch."""
    return {thread.native_id for thread in threading.enumerate() if thread.native_id} - {threading.get_native_id()}


def computing_threads() -> set[int]:
    """Returns the threads that share the calling thread's work: autograd's, and OpenMP's, which have the
    caller's name.
    """
    own, names = threading.get_native_id(), {}
    for task in _TASKS.glob("*"):
        with suppress(OSError):
            names[int(task.name)] = (task / "comm").read_text()
    native = {thread for thread, name in names.items() if name == names.get(own) or name.startswith("pt_autograd")}
    return native - python_threads() - {own}


class RunQueueDelay:
    """Measures how much of the calling thread's time could be due to other threads waiting for a core."""

    def __init__(self, computing: set[int]) -> None:
        python = python_threads()
        self._counters = CoreSeconds(computing), CoreSeconds(python), CoreSeconds(python, RUNNING)
        self._last = [0.0] * len(self._counters)

    def take_s(self) -> float:
        before, self._last = self._last, [counter.seconds() for counter in self._counters]
        computing, python, python_running = (now - then for now, then in zip(self._last, before, strict=True))
        # A thread that hardly runs mostly waits just after waking, when it holds nothing that others need.
        return computing + min(python, _MAX_DELAY_RATIO * python_running)

    def close(self) -> None:
        for counter in self._counters:
            counter.close()
