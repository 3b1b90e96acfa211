"""`progress.json`: how far a launch has got, and whether it is alive. It is what a killed launch leaves behind."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel

from titan.spec.files import parse_format, read_json_object
from titan.spec.record_fields import GoodputFigures

FORMAT_VERSION = 1
PROGRESS_NAME = "progress.json"
LAUNCHERS_FOLDER = ".launchers"  # in a dump folder: the heartbeat of each launcher of a job that restarts
LONGEST_PAUSE_S = 30  # between two heartbeats
_SILENCE_S = 4 * LONGEST_PAUSE_S


class Heartbeat(BaseModel):
    """A process's last sign of life. Times are seconds since 1970."""

    format_version: int = FORMAT_VERSION
    machine: str
    pid: int
    process_ticks: int  # when the process began, which tells it from a later one with its id
    alive_at: float

    @classmethod
    def now(cls) -> "Heartbeat":
        return Heartbeat(machine=_machine(), pid=os.getpid(), process_ticks=_ticks(os.getpid()), alive_at=time.time())

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "remove the file"
        return parse_format(cls, FORMAT_VERSION, read_json_object(path, remedy), path, remedy)

    def is_alive(self) -> bool:
        """On the process's own machine, its death shows at once. Elsewhere, it shows after two minutes."""
        if self.machine == _machine() and _ticks(self.pid) != self.process_ticks:
            return False
        return time.time() - self.alive_at < _SILENCE_S


class LaunchProgress(Heartbeat):
    began_at: float
    first_step: int = 0  # 0 until the launch knows where it starts
    step: int = 0
    saved_step: int = 0  # the last step that it has saved, or that the launch resumed from
    saves: int = 0
    goodput: GoodputFigures | None = None  # up to `step`
    joules: float | None = None  # that all ranks' GPUs drew, up to the last save
    joules_over_s: float = 0


def _machine() -> str:
    """Names the machine and, as containers have their own, its set of process ids."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _ticks(pid: int) -> int:
    """Returns the hundredths of a second from the machine's start to the process's, or -1 if it has ended."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round(100 * (process.create_time() - psutil.boot_time()))
    return -1
