"""Keeps a launch's `progress.json` up to date from a thread, so that training does not wait for the disk."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from titan.spec.files import write_atomically
from titan.spec.progress import LONGEST_PAUSE_S, Heartbeat, LaunchProgress


class ProgressFile:
    def __init__(self, path: Path, began_at: float) -> None:
        self._path, self._progress = path, LaunchProgress(**dict(Heartbeat.now()), began_at=began_at)
        self._updating, self._writing, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self.write()
        threading.Thread(target=self._keep_writing, name="progress", daemon=True).start()

    def update(self, **fields: Any) -> None:
        with self._updating:
            self._progress = self._progress.model_copy(update=fields)

    def write(self) -> None:
        with self._writing, suppress(OSError):  # on a full disk, the record and the checkpoint report it
            if not self._closed.is_set():
                content = self._progress.model_copy(update={"alive_at": time.time()}).model_dump_json(indent=1)
                write_atomically(self._path, content + "\n")

    def close(self) -> None:
        self.write()
        with self._writing:
            self._closed.set()

    def _keep_writing(self) -> None:
        """The pause stays below 0.5% of a longer launch, so the time of a kill is known that well."""
        while not self._closed.wait(min(max((time.time() - self._progress.began_at) / 200, 1), LONGEST_PAUSE_S)):
            self.write()
