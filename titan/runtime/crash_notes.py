"""Explains how a rank ended when its Python code could not: after a fatal signal, or a hang that holds the GIL.

Each rank keeps a crash note, which is a file in memory. `faulthandler` can write to it without the GIL. The other ranks
of the host and the launcher hold the note open, so they can read it after the rank is gone.
"""

import faulthandler
import json
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from titan.spec.failure import Failure

HANG_REMEDY = "if the work really takes that long, raise that setting"
KILL_REMEDY = "check dmesg for an out-of-memory kill, and the scheduler's log"

_NOTE_NAME = "titan-crash-note"
_HEADER_BYTES = 256  # the header says when the hard timeout fires, and for which limit; a crash dump follows it
_SLACK_S = 1.0


class CrashNote:
    """This process's note. It holds the time of the hard timeout, and after a fatal signal the stacks."""

    def __init__(self) -> None:
        in_memory = hasattr(os, "memfd_create")  # which also works when the disk is full
        self._file = open(os.memfd_create(_NOTE_NAME), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self.fileno()}"
        self._close_actions: list[Callable[[], object]] = []
        os.lseek(self.fileno(), _HEADER_BYTES, os.SEEK_SET)
        self._owns_faulthandler = not faulthandler.is_enabled()  # otherwise the user wants the stacks elsewhere
        if self._owns_faulthandler:
            faulthandler.enable(self._file)

    def fileno(self) -> int:
        return self._file.fileno()

    def set_deadline(self, deadline: float, limit: str) -> None:
        os.pwrite(self.fileno(), json.dumps([deadline, limit]).encode().ljust(_HEADER_BYTES), 0)

    def on_close(self, action: Callable[[], object]) -> None:
        self._close_actions.append(action)

    def close(self) -> None:
        """Notes that this process neither crashed nor hung."""
        if self._file.closed:
            return
        self.set_deadline(float("inf"), "")
        if self._owns_faulthandler:
            faulthandler.disable()
        self._file.close()
        for action in self._close_actions:
            action()


class HardTimeout:
    """Prints every thread's stack and exits with code 1, even while native code holds the GIL."""

    def __init__(self, note: CrashNote) -> None:
        self._note = note
        self._lock = threading.Lock()
        self._fires_at = float("inf")
        self._cancelled = False

    def fire_in(self, seconds: float, limit: str) -> None:
        """Moves the timeout to at least `seconds` from now, and at most one second later than that."""
        with self._lock:
            deadline = time.monotonic() + seconds
            # Setting the timer starts a thread, which is too slow to do for every batch.
            if not self._cancelled and not deadline <= self._fires_at <= deadline + _SLACK_S:
                faulthandler.dump_traceback_later(seconds + _SLACK_S, exit=True, file=2)
                self._fires_at = deadline + _SLACK_S
                self._note.set_deadline(deadline, limit)

    def cancel(self) -> None:
        """Turns the timeout off permanently."""
        with self._lock:
            self._cancelled = True
            faulthandler.cancel_dump_traceback_later()


def read_hang(note: int, rank: int, overdue_by_s: float = 0) -> Failure | None:
    """Returns a hang if the rank behind the open note `note` has passed its hard timeout. It must be on this host."""
    try:
        deadline, limit = json.loads(os.pread(note, _HEADER_BYTES, 0))
    except ValueError:  # the rank never got a limit
        return None
    if time.monotonic() < deadline + overdue_by_s:
        return None
    host = socket.gethostname()
    cause = (
        f"the job hung: no progress within {limit}; rank {rank} on {host} was frozen, or stuck in native code that "
        "holds the GIL (then the stacks under `Timeout` show where)"
    )
    return Failure("hang", cause, HANG_REMEDY, [rank], [host])


class LocalRank:
    """The process of a rank on this host, as another rank or the launcher sees it."""

    def __init__(self, rank: int, process: psutil.Process, note_path: str) -> None:
        self.rank, self.process = rank, process
        self._note: IO[str] | None = None
        with suppress(OSError):  # without /proc, the cause of its death stays unknown
            self._note = open(note_path, errors="replace")  # noqa: SIM115

    @classmethod
    def find(cls, process: psutil.Process, rank: int | None = None) -> "LocalRank | None":
        """Opens the crash note of a child process. Returns None if the child has none yet.

        A forked child needs its `rank` given, because /proc shows only the variables that a program began with.
        """
        with suppress(OSError, psutil.Error):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                if os.readlink(link).startswith(f"/memfd:{_NOTE_NAME}"):
                    return cls(int(process.environ()["RANK"]) if rank is None else rank, process, str(link))
        return None

    def is_alive(self) -> bool:
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def kill(self) -> None:
        """Sends SIGKILL, since a frozen process does not react to any other signal."""
        with suppress(psutil.Error):
            self.process.kill()

    def hang(self, overdue_by_s: float = 0) -> Failure | None:
        return None if self._note is None else read_hang(self._note.fileno(), self.rank, overdue_by_s)

    def stacks(self) -> str:
        """Returns what `faulthandler` wrote at a fatal signal, or "" if there was none."""
        if self._note is None:
            return ""
        self._note.seek(_HEADER_BYTES)
        return self._note.read()

    def crash(self) -> Failure | None:
        """Returns the crash, if a fatal signal left stacks in the note."""
        headline = self.stacks().partition("\n")[0]
        if not headline:
            return None
        host = socket.gethostname()
        cause = f"rank {self.rank} on {host} crashed in native code ({headline})"
        remedy = "see its last output and its stacks above. NCCL aborts a rank on a CUDA or network error"
        return Failure("rank_died", cause, remedy, [self.rank], [host])

    def close(self) -> None:
        note, self._note = self._note, None
        if note is not None:
            note.close()
