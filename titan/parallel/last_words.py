"""What a rank leaves behind when Python cannot speak. `faulthandler` writes it without the interpreter lock."""

import faulthandler
import os
import tempfile
import threading
import time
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


class Backstop:
    """Prints every thread's stack and exits with 1, even while native code holds the interpreter lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fires_at, self._cancelled = float("inf"), False

    def fire_in(self, seconds: float) -> None:
        """After at least that long, and at most a second more. It replaces the earlier time."""
        with self._lock:
            due = time.monotonic() + seconds
            # Setting the timer starts a thread, which is too dear for every batch.
            if not self._cancelled and not due <= self._fires_at <= due + _SLACK_S:
                faulthandler.dump_traceback_later(seconds + _SLACK_S, exit=True, file=2)
                self._fires_at = due + _SLACK_S

    def cancel(self) -> None:
        """For good."""
        with self._lock:
            self._cancelled = True
            faulthandler.cancel_dump_traceback_later()


class CrashNote:
    """A nameless file, into which this process writes a fatal signal and its stacks."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._is_ours = not faulthandler.is_enabled()  # else the user has asked for the stacks elsewhere
        if self._is_ours:
            faulthandler.enable(self._file)

    def close(self) -> None:
        if self._is_ours and not self._file.closed:
            faulthandler.disable()
        self._file.close()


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

    def crash(self) -> tuple[str, str] | None:
        """The signal that it noted, and its stacks."""
        if self._note is None:
            return None
        self._note.seek(0)
        text = self._note.read()
        return next(((name, text) for words, name in _SIGNALS.items() if words in text.partition("\n")[0]), None)

    def close(self) -> None:
        note, self._note = self._note, None
        if note is not None:
            note.close()
