"""The host's cores: which a rank runs on, and how much other programs take of them. No torch."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

BUSY = 0.15  # of a host's cores, taken by other programs or by the hypervisor


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_wait_s() -> float:
    """How long this thread has been ready to run without a core. It stays 0 where the kernel does not count that."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


@contextmanager
def on_cores(slot: int, count: int) -> Iterator[None]:
    """Keeps this process on the `slot`-th `count` of its cores, so that ranks can be timed on the same ones."""
    cores = usable_cores()
    bind_threads({cores[(slot * count + place) % len(cores)] for place in range(count)})
    try:
        yield
    finally:
        bind_threads(cores)


def bind_threads(cores: Iterable[int]) -> None:
    for thread in psutil.Process().threads() if hasattr(os, "sched_setaffinity") else ():
        with suppress(ProcessLookupError):  # it has ended meanwhile
            os.sched_setaffinity(thread.id, cores)


class Load:
    """What this process's cores have done since it was made, and its own part of that, ended children included."""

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
    """From the `Load` of each of a job's processes: the hosts where others took much of the cores, and how much."""
    own: dict[str, float] = defaultdict(float)
    cores: dict[str, dict[str, float]] = defaultdict(dict)
    for load in loads:
        own[load["host"]] += load["own"]
        cores[load["host"]] |= load["cores"]
    shares = {host: (sum(busy.values()) - own[host]) / max(len(busy), 1) for host, busy in cores.items()}
    return {host: share for host, share in shares.items() if share > BUSY}
