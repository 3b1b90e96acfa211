"""What a rank leaves behind when Python cannot speak. `faulthandler` writes it without the interpreter lock."""

import faulthandler
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import psutil

# As `faulthandler` names them.
_SIGNALS = {
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_SLACK_S = 1.0
_HEAD_BYTES = 256  # of a note: when its backstop fires, and for which limit


class Backstop:
    """Prints every thread's stack and exits with 1, even while native code holds the interpreter lock."""

    def __init__(self, note: "CrashNote") -> None:
        self._note, self._lock = note, threading.Lock()
        self._fires_at, self._cancelled = float("inf"), False

    def fire_in(self, seconds: float, limit: str) -> None:
        """After at least that long, and at most a second more. It replaces the earlier time."""
        with self._lock:
            due = time.monotonic() + seconds
            # Setting the timer starts a thread, which is too dear for every batch.
            if not self._cancelled and not due <= self._fires_at <= due + _SLACK_S:
                faulthandler.dump_traceback_later(seconds + _SLACK_S, exit=True, file=2)
                self._fires_at = due + _SLACK_S
                self._note.expect_end(due, limit)

    def cancel(self) -> None:
        """For good."""
        with self._lock:
            self._cancelled = True
            faulthandler.cancel_dump_traceback_later()


class CrashNote:
    """A nameless file that tells how this process ended: when its backstop was due, or a signal and its stacks."""

    def __init__(self) -> None:
        in_memory = hasattr(os, "memfd_create")  # which no full disk can spoil
        self._file = open(os.memfd_create("note"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self.fileno()}"
        self._on_release: list[Callable[[], object]] = []
        os.lseek(self.fileno(), _HEAD_BYTES, os.SEEK_SET)
        self._is_ours = not faulthandler.is_enabled()  # else the user has asked for the stacks elsewhere
        if self._is_ours:
            faulthandler.enable(self._file)

    def fileno(self) -> int:
        return self._file.fileno()

    def expect_end(self, due: float, limit: str) -> None:
        os.pwrite(self.fileno(), json.dumps([due, limit]).encode().ljust(_HEAD_BYTES), 0)

    def on_release(self, call: Callable[[], object]) -> None:
        self._on_release.append(call)

    def close(self) -> None:
        """For a process that ends of its own accord."""
        if not self._file.closed:
            self.expect_end(float("inf"), "")
            if self._is_ours:
                faulthandler.disable()
            self._file.close()
            for call in self._on_release:
                call()


def read_hang(note: int, rank: int) -> str | None:
    """Of a process on this machine that has just ended: the hang, if that is what ended it."""
    with suppress(ValueError):  # it was never given a limit
        due, limit = json.loads(os.pread(note, _HEAD_BYTES, 0))
        if time.monotonic() >= due:
            return (
                f"the job hung: no progress within {limit}; rank {rank} was stopped, or stuck in native code with "
                "Python's interpreter lock, and its stacks under `Timeout` show where. If the work really takes that "
                "long, raise that setting"
            )
    return None


class Neighbour:
    """Another rank on this machine. Only its parent learns how it ended, so its crash note is held open from here."""

    def __init__(self, process: psutil.Process, note_path: str) -> None:
        self.process = process
        self._note: IO[str] | None = None
        with suppress(OSError):  # without /proc, the signal stays unknown
            self._note = open(note_path, errors="replace")  # noqa: SIM115

    def is_alive(self) -> bool:
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def hang(self, rank: int) -> str | None:
        return None if self._note is None else read_hang(self._note.fileno(), rank)

    def crash(self) -> tuple[str, str] | None:
        """The signal that it noted, and its stacks."""
        if self._note is None:
            return None
        self._note.seek(_HEAD_BYTES)
        text = self._note.read()
        return next(((name, text) for words, name in _SIGNALS.items() if words in text.partition("\n")[0]), None)

    def close(self) -> None:
        note, self._note = self._note, None
        if note is not None:
            note.close()
