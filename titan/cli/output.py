"""Writes standard output and the log. Either may be a file on a disk that fills up."""

import logging
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

from titan.runtime import torchrun
from titan.runtime.failure_file import report_to_parent
from titan.spec.errors import WriteError
from titan.spec.failure import Failure
from titan.spec.files import writing
from titan.spec.secrets import redact


class RedactedOutput:
    """A stream that hides the credentials in URLs, even if a library prints them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)


class NamedOutput(RedactedOutput):
    """Standard output. If a write fails, the error names the file behind it."""

    def write(self, text: str) -> int:
        self._call("write", redact(text))
        return len(text)

    def flush(self) -> None:
        self._call("flush")

    def _call(self, method: str, *args: str) -> Any:
        try:
            with writing("standard output"):
                return getattr(self._stream, method)(*args)
        except WriteError as error:
            with suppress(OSError):
                error.filename = f"{os.readlink(f'/proc/self/fd/{self._stream.fileno()}')} (standard output)"
            discard_output(self._stream)
            raise


def discard_output(stream: TextIO) -> None:
    """Sends the stream to /dev/null, so that Python does not fail again when it flushes at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str) -> None:
    """Prints to standard error. If that fails, there is nowhere to report it, and no reason to stop."""
    try:
        print(redact(text), file=sys.stderr, flush=True)
    except OSError:
        discard_output(sys.stderr)


def say_error(failure: Failure) -> None:
    """Prints why the command fails, and tells the titan process that started it, if there is one."""
    report_to_parent(failure)
    say(f"titan: error: {failure}")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_log() -> None:
    """Sends titan's log to standard error. Only the ranks in LOG_RANK show notices, so that each appears once."""
    log = logging.getLogger("titan")
    shown = str(torchrun.place().rank) in os.environ.get("LOG_RANK", "0").replace(" ", "").split(",")
    log.setLevel(logging.INFO if shown or not torchrun.is_worker() else logging.ERROR)
    if not log.handlers:
        log.addHandler(_StandardError())
