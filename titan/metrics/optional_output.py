"""Optional outputs, such as TensorBoard and traces. If one fails, the run warns once and goes on without it."""

import logging
from collections.abc import Callable
from pathlib import Path

from titan.spec.errors import WriteError
from titan.spec.files import writing

log = logging.getLogger(__name__)


class OptionalOutput:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.lost: str | None = None  # why the output was given up

    def attempt(self, write: Callable[[], object]) -> None:
        """Writes to disk. After one failure it does nothing, which leaves the remaining space to records and
        checkpoints.
        """
        if self.lost is None:
            try:
                with writing(self.folder):
                    write()
            except WriteError as error:
                self._lose(error.cause)

    def call(self, service: Callable[[], object]) -> None:
        """Like `attempt`, for a call to an external service, which may fail in any way."""
        if self.lost is None:
            try:
                service()
            except Exception as error:
                self._lose(f"cannot reach {self.name}: {type(error).__name__}: {error}")

    def _lose(self, reason: str) -> None:
        self.lost = reason
        log.warning(f"{reason}; the run goes on without {self.name}")
