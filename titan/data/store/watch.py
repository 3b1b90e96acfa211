"""Detects that a token file changes during a run. The file is memory-mapped, so the run would read the new bytes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from titan.spec.errors import TitanError

_FILES_PER_STEP = 16


class WatchedFile:
    """Remembers a file's size and times. If only the times change, its hash decides whether the content did."""

    def __init__(self, path: Path, find_digest: Callable[[], str], digest: str = "") -> None:
        """`find_digest` hashes the file. If `digest` is not known yet, create this first and set it afterwards."""
        self.path, self.digest, self._find_digest = path, digest, find_digest
        self._stamp = self._read_stamp()

    def _read_stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def check(self) -> None:
        """Raises if the content of the file has changed."""
        stamp = self._read_stamp()
        if stamp is None or stamp == self._stamp:  # A deleted file stays readable while it is open.
            return
        if self._stamp is None or stamp[0] != self._stamp[0] or not self._has_same_content():
            raise TitanError(
                f"{self.path} was changed while the job was reading it, so the job stops and saves nothing more; "
                "restore the file, or run again on data that nothing writes to"
            )
        self._stamp = stamp

    def _has_same_content(self) -> bool:
        try:
            return self._find_digest() == self.digest
        except TitanError:
            return False


def check_all(files: Sequence[WatchedFile]) -> None:
    """Raises if one of the files has changed."""
    for file in files:
        file.check()


def check_some(files: Sequence[WatchedFile], step: int) -> None:
    """Checks a few files in each step, in rotation, so that thousands of shards do not slow the step down."""
    first = step * _FILES_PER_STEP
    check_all([files[index % len(files)] for index in range(first, first + min(len(files), _FILES_PER_STEP))])
