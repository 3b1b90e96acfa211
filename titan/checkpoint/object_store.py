"""A folder of checkpoints in an object store. Its `step-N` counts once the manifest is there, which is written last.

While a step is written or deleted, the object `.step-N.partial` marks it. Only what is so marked is ever cleared away,
because a `step-N` without a manifest may also be another program's, or a copy that is under way.
"""

import logging
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self

from titan.checkpoint.lease import leased, require_lease
from titan.checkpoint.manifest import MANIFEST_NAME, Checkpoint, Manifest
from titan.checkpoint.store import STEP_NAME, BaseStore, find_checkpoint, require_whole
from titan.runtime.agreement import SINGLE_RANK, Ranks
from titan.runtime.remote import Url
from titan.spec.errors import InputError, TitanError

log = logging.getLogger(__name__)

_MARKER = re.compile(r"\.step-([0-9]+)\.partial")


@dataclass(frozen=True)
class ObjectStore(BaseStore):
    folder: Url
    dump_folder: Path = Path()  # of the job that claims it

    def for_saving(self) -> Self:
        return replace(self, folder=self.folder.for_saving())

    def path(self, step: int) -> Url:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        begun = self._begun_steps()
        with ThreadPoolExecutor(8, "listing") as threads:  # a run may keep thousands
            return list(compress(begun, threads.map(self._is_published, begun)))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Takes the folder's lease, and deletes what an interrupted save or deletion left."""
        with leased(self.folder, self.dump_folder):
            for step in [int(match[1]) for name in self.folder.files(".step-") if (match := _MARKER.fullmatch(name))]:
                self._clear(step)
            yield

    def begin(self, step: int, after: int, label: str) -> None:
        """The ranks upload straight to `step-N`, so whatever is there has to make room first."""
        require_lease(self.folder)
        self.set_aside(min(after, step - 1), label)
        self._marker(step).write_bytes(b"")

    @contextmanager
    def staging(self, step: int) -> Iterator[Path]:
        """Yields a local folder for the small files. The tensors never touch the disk."""
        with tempfile.TemporaryDirectory(prefix="titan-checkpoint-") as folder:
            yield Path(folder)

    def commit(self, staged: Path, manifest: Manifest, after: int, label: str) -> None:
        target = self.path(manifest.step)
        for name in manifest.files:
            if (staged / name).is_file():
                (target / name).upload(staged / name)
        Checkpoint(target, manifest).verify(contents=False)  # another node may have uploaded to another endpoint
        require_lease(self.folder)
        (target / MANIFEST_NAME).upload(staged / MANIFEST_NAME)
        with suppress(TitanError):  # the checkpoint counts now, and the next launch removes a marker that stays
            self._marker(manifest.step).without_retries().delete()

    def discard(self, step: int) -> None:
        with suppress(TitanError):  # the next launch clears it then
            impatient = replace(self, folder=self.folder.without_retries())
            require_lease(impatient.folder)
            if impatient._marker(step).is_file():
                impatient._clear(step)

    def delete(self, step: int) -> None:
        self._marker(step).write_bytes(b"")
        (self.path(step) / MANIFEST_NAME).delete()
        self._delete_files(step)
        self._marker(step).delete()

    def set_aside(self, after: int, label: str) -> None:
        """Moves away all steps after `after`, by copying them within the store."""
        for step in reversed([step for step in self._begun_steps() if step > after]):
            target = self._unused(label, step)
            for name in sorted(self.path(step).files(), key=lambda name: name == MANIFEST_NAME):
                (self.path(step) / name).copy_to(target / name)
            self.delete(step)
            log.info(f"checkpoint: moved the former step-{step} to {target.parent}")

    def _unused(self, label: str, step: int) -> Url:
        """Returns a place for a step that is set aside. One launch may go back past the same step several times."""
        target, count = self.folder / f"replaced-{label}" / f"step-{step}", 1
        while target.files():
            count += 1
            target = self.folder / f"replaced-{label}-{count}" / f"step-{step}"
        return target

    def _begun_steps(self) -> list[int]:
        return sorted(int(match[1]) for name in self.folder.folders() if (match := STEP_NAME.fullmatch(name)))

    def _is_published(self, step: int) -> bool:
        return (self.path(step) / MANIFEST_NAME).is_file()

    def _marker(self, step: int) -> Url:
        return self.folder / f".step-{step}.partial"

    def _clear(self, step: int) -> None:
        """Removes a marked step, unless it has its manifest and so is whole."""
        try:
            self.path(step).abort_uploads()
        except InputError as error:  # That takes permissions of its own, and saving works without them.
            log.warning(f"unfinished uploads may remain in {self.path(step)}: {error}")
        if not self._is_published(step):
            self._delete_files(step)
        self._marker(step).delete()

    def _delete_files(self, step: int) -> None:
        for name in self.path(step).files():
            (self.path(step) / name).delete()


def find_checkpoint_at(place: Path | Url, ranks: Ranks = SINGLE_RANK, thorough: bool = True) -> Checkpoint | None:
    """Opens a checkpoint, or the newest one in a folder of checkpoints or a dump folder, on a disk or in a store."""
    if isinstance(place, Path):
        return find_checkpoint(place, ranks, thorough)
    if (place / MANIFEST_NAME).is_file() or (STEP_NAME.fullmatch(place.name) and place.files()):
        return require_whole(place, ranks, thorough)
    return ObjectStore(place).newest(ranks, thorough) or ObjectStore(place / "checkpoint").newest(ranks, thorough)
