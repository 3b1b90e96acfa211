"""Passes a `Failure` from a child process to the titan process that started it. No torch.

The parent names an empty file in an environment variable. A child that fails appends one line of JSON. The first line
counts, because the first failure usually causes the later ones.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from titan.spec.failure import Failure

FAILURE_VARIABLE = "TITAN_FAILURE_FILE"


@contextmanager
def failure_file() -> Iterator[Path]:
    """Creates the empty file that a parent names in `FAILURE_VARIABLE`, and removes it afterwards."""
    with tempfile.NamedTemporaryFile(prefix="titan-failure-") as file:
        yield Path(file.name)


def has_titan_parent() -> bool:
    """Whether a titan process started this one, and waits to hear how it ends."""
    return FAILURE_VARIABLE in os.environ


def report_to_parent(failure: Failure) -> None:
    """Tells the parent process why this one fails. It does nothing if the parent is not titan."""
    if not has_titan_parent():
        return
    with suppress(OSError):  # on a full disk, the parent still has the exit code and the log
        descriptor = os.open(os.environ[FAILURE_VARIABLE], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{failure.to_json()}\n".encode())
        finally:
            os.close(descriptor)


def read_reported(path: Path) -> Failure | None:
    """Returns the first failure that a child reported, or None if there is no complete one."""
    try:
        return Failure.from_json(path.read_text().partition("\n")[0])
    except (OSError, ValueError, TypeError):  # the last: a child from another commit has other fields
        return None
