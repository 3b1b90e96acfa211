"""Keeps a launch's `progress.json` up to date. Between saves a thread writes it, so no step waits for the disk."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from titan.spec.files import write_atomically
from titan.spec.progress import LONGEST_PAUSE_S, Heartbeat, LaunchProgress
from titan.spec.record_fields import GoodputFigures


class ProgressFile:
    """Every rank has one, and it does nothing unless `open` is called."""

    def __init__(self, began_at: float, goodput_so_far: Callable[[], GoodputFigures | None]) -> None:
        self._progress, self._goodput_so_far = (
            LaunchProgress(**dict(Heartbeat.now()), began_at=began_at),
            goodput_so_far,
        )
        self._path: Path | None = None
        self._is_measured = False
        self._updating, self._writing, self._closed = threading.Lock(), threading.Lock(), threading.Event()

    def open(self, path: Path, is_measured: bool) -> None:
        """Without `is_measured`, as on the stand-in GPU, the file has no goodput and no energy."""
        self._path, self._is_measured = path, is_measured
        self._write()
        threading.Thread(target=self._keep_writing, name="progress", daemon=True).start()

    def start_from(self, step: int) -> None:
        """Notes the checkpoint that the launch has loaded, at its start or in a rollback. It is 0 for a new run."""
        first_step = min(self._progress.first_step or step + 1, step + 1)
        self._update(first_step=first_step, step=step, saved_step=step)
        self._write()

    def note_step(self, step: int) -> None:
        """The meter must have timed all steps up to `step`."""
        self._update(step=step, goodput=self._goodput_so_far() if self._is_measured else None)

    def before_save(self, step: int) -> None:
        """Writes at once, so that the file covers every step that a later launch can resume from."""
        self.note_step(step)
        self._write()

    def note_saved(self, step: int) -> None:
        """Call this once the checkpoint counts. The thread of an async save may."""
        self._update(saved_step=step, saves=self._progress.saves + 1)
        self._write()

    def note_energy(self, joules: float, seconds: float) -> None:
        if self._is_measured:
            self._update(joules=joules, joules_over_s=seconds)

    def close(self, goodput: GoodputFigures | None) -> None:
        if goodput and self._is_measured:
            self._update(goodput=goodput)
        self._write()
        with self._writing:
            self._closed.set()

    def _update(self, **fields: Any) -> None:
        with self._updating:
            self._progress = self._progress.model_copy(update=fields)

    def _write(self) -> None:
        with self._writing, suppress(OSError):  # on a full disk, the record and the checkpoint report it
            if self._path is not None and not self._closed.is_set():
                content = self._progress.model_copy(update={"alive_at": time.time()}).model_dump_json(indent=1)
                write_atomically(self._path, content + "\n")

    def _keep_writing(self) -> None:
        """The pause stays below 0.5% of a longer launch, so the time of a kill is known that well."""
        while not self._closed.wait(min(max((time.time() - self._progress.began_at) / 200, 1), LONGEST_PAUSE_S)):
            self._write()
