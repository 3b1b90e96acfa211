"""Binds ranks to CPU cores, and measures how much of the cores other programs use. No torch."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

BUSY = 0.15  # a host is busy if other programs or the hypervisor take more than this share of its cores


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_wait_s() -> float:
    """Returns this thread's run-queue delay: how long it was ready but had no core. 0 if the kernel hides it."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


@contextmanager
def on_cores(slot: int, count: int) -> Iterator[None]:
    """Binds this process to the `slot`-th group of `count` cores, so that ranks are timed on the same ones."""
    cores = usable_cores()
    bind_threads({cores[(slot * count + place) % len(cores)] for place in range(count)})
    try:
        yield
    finally:
        bind_threads(cores)


def bind_threads(cores: Iterable[int]) -> None:
    """Binds every thread of this process to `cores`."""
    for thread in psutil.Process().threads() if hasattr(os, "sched_setaffinity") else ():
        with suppress(ProcessLookupError):  # it has ended meanwhile
            os.sched_setaffinity(thread.id, cores)


class Load:
    """Measures the use of this process's cores from now on: in total, and by this process and its ended children."""

    def __init__(self) -> None:
        self._began, self._own_s, self._busy_s = time.monotonic(), sum(os.times()[:4]), _busy_s()

    def read(self) -> dict[str, Any]:
        seconds = max(time.monotonic() - self._began, 1e-3)
        return {
            "host": socket.gethostname(),
            "own": (sum(os.times()[:4]) - self._own_s) / seconds,
            "cores": {str(core): (busy - self._busy_s.get(core, busy)) / seconds for core, busy in _busy_s().items()},
        }


def _busy_s() -> dict[int, float]:
    times = dict(enumerate(psutil.cpu_times(percpu=True)))
    kinds = ("user", "nice", "system", "steal")
    return {core: sum(getattr(times[core], kind, 0) for kind in kinds) for core in usable_cores() if core in times}


def busy_hosts(loads: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Returns the busy hosts, each with the share that other programs took. `loads` has one for each process."""
    own: dict[str, float] = defaultdict(float)
    cores: dict[str, dict[str, float]] = defaultdict(dict)
    for load in loads:
        own[load["host"]] += load["own"]
        cores[load["host"]] |= load["cores"]
    shares = {host: (sum(busy.values()) - own[host]) / max(len(busy), 1) for host, busy in cores.items()}
    return {host: share for host, share in shares.items() if share > BUSY}
