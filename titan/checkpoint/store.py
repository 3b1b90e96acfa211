"""A folder of checkpoints. Each is written under a hidden name, and becomes `step-N` in one atomic rename."""

import logging
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from titan.checkpoint.lock import locked
from titan.checkpoint.manifest import MANIFEST_NAME, Checkpoint, Damaged, Manifest, open_checkpoint
from titan.runtime.agreement import SINGLE_RANK, Ranks
from titan.runtime.remote import Url
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

STEP_NAME = re.compile(r"step-(0|[1-9][0-9]*)")
_HIDDEN = re.compile(r"\.step-[0-9]+\.partial")
LAST_WEIGHTS = "weights"


class BaseStore(ABC):
    """What a folder on a disk and one in an object store share. A save is `begin`, `staging` and `commit`."""

    folder: Path | Url

    @abstractmethod
    def path(self, step: int) -> Path | Url: ...

    @abstractmethod
    def steps(self) -> list[int]:
        """Returns the steps that are published, in order. They may have been damaged since."""

    @abstractmethod
    def claim(self) -> AbstractContextManager[None]:
        """Keeps other jobs out, and deletes what an interrupted save left."""

    @abstractmethod
    def begin(self, step: int, after: int, label: str) -> None:
        """Prepares a save, on rank 0. This or `commit` sets the steps after `after` aside, under the name `label`."""

    @abstractmethod
    def staging(self, step: int) -> AbstractContextManager[Path]:
        """Yields the local folder that this rank writes to."""

    @abstractmethod
    def commit(self, staged: Path, manifest: Manifest, after: int, label: str) -> None:
        """Publishes a step, on rank 0, once all files and the manifest are written."""

    @abstractmethod
    def discard(self, step: int) -> None:
        """Removes what a failed save has left."""

    @abstractmethod
    def delete(self, step: int) -> None: ...

    def links(self) -> dict[Path, Path]:
        """Returns the user's symlinks, with their targets."""
        return {}

    def newest(self, ranks: Ranks = SINGLE_RANK, thorough: bool = True) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, or None if there is no checkpoint at all.

        Without `thorough`, it checks only file sizes and warns about nothing.
        """
        problems: list[str] = []
        for step in reversed(ranks.gather(self.steps() if ranks.rank == 0 else [])[0]):
            try:
                checkpoint = _open_whole(self.path(step), ranks, thorough)
            except Damaged as problem:
                problems.append(f"{self.path(step)} is damaged ({problem})")
                continue
            if thorough:
                for text in problems:
                    log.warning(f"{text}; using {checkpoint.folder.name} instead")
            return checkpoint
        if problems:
            raise InputError(
                f"no usable checkpoint is left: {'; '.join(problems)}. Restore one from a copy; to start over, "
                f"move {self.folder} away or choose another job.dump_folder"
            )
        return None


@dataclass(frozen=True)
class Store(BaseStore):
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def hidden(self, step: int) -> Path:
        """Returns where a checkpoint is while it is being written or deleted."""
        return self.folder / f".step-{step}.partial"

    def steps(self) -> list[int]:
        try:
            entries = list(self.folder.iterdir()) if self.folder.is_dir() else []
        except OSError as error:
            raise InputError(f"cannot list {self.folder}: {error.strerror}; check its permissions") from None
        return sorted(int(match[1]) for entry in entries if (match := STEP_NAME.fullmatch(entry.name)))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder against other jobs, and deletes what an interrupted save left."""
        with locked(self.folder):
            for entry in list(self.folder.iterdir()):
                if _HIDDEN.fullmatch(entry.name):
                    _remove(entry)
            yield

    def begin(self, step: int, after: int, label: str) -> None:
        """Does nothing, since the hidden folder is in no other step's way."""

    @contextmanager
    def staging(self, step: int) -> Iterator[Path]:
        yield self.hidden(step)

    def commit(self, staged: Path, manifest: Manifest, after: int, label: str) -> None:
        Checkpoint(staged, manifest).verify(contents=False)  # another node may have written to a disk of its own
        self.set_aside(after, label)
        self.publish(manifest.step)

    def publish(self, step: int) -> None:
        _sync(self.hidden(step))
        self.hidden(step).rename(self.path(step))
        _sync(self.folder)

    def discard(self, step: int) -> None:
        shutil.rmtree(self.hidden(step), ignore_errors=True)

    def delete(self, step: int) -> None:
        _remove(self.path(step).rename(self.hidden(step)))

    def links(self) -> dict[Path, Path]:
        """Returns the user's symlinks, such as `best`, in this folder and the two above it, with their targets."""
        entries = [entry for folder in (self.folder, *self.folder.absolute().parents[:2]) for entry in folder.glob("*")]
        return {entry: Path(os.path.realpath(entry)) for entry in entries if entry.is_symlink()}

    def set_aside(self, after: int, label: str) -> None:
        """Moves away the checkpoints after step `after`, so that a run that went back to that step does not mix with
        them.
        """
        later = [step for step in self.steps() if step > after]
        target, count = self.folder / f"replaced-{label}", 1
        while later and target.exists():  # one launch may go back past the same step several times
            count += 1
            target = self.folder / f"replaced-{label}-{count}"
        for step in reversed(later):
            former, links = self.folder.resolve() / f"step-{step}", self.links()
            target.mkdir(exist_ok=True)
            moved = self.path(step).rename(target / f"step-{step}")
            log.info(f"checkpoint: moved the former step-{step} to {target}")
            for link, place in links.items():  # otherwise the link would point to that step's new weights
                if place.is_relative_to(former) and os.access(link.parent, os.W_OK):
                    link.unlink()
                    link.symlink_to(os.path.relpath(moved.resolve() / place.relative_to(former), link.parent.resolve()))


def last_weights_store(dump_folder: Path, run_id: str) -> Store:
    """Returns where a launch without `checkpoint.enable` saves its last weights. No other launch writes there."""
    return Store(dump_folder / LAST_WEIGHTS / run_id)


def latest_of(checkpoint: Checkpoint | None, kept: Checkpoint | None) -> Checkpoint | None:
    """Returns the one that was saved by the later launch. Launch ids sort by time."""
    found = [one for one in (checkpoint, kept) if one]
    return max(found, key=lambda one: one.manifest.saved_by, default=None)


def find_last_weights(dump_folder: Path, ranks: Ranks = SINGLE_RANK) -> Checkpoint | None:
    """Returns the newest last weights in a dump folder. Only the sizes of their files are checked."""
    found = ranks.gather(sorted(dump_folder.glob(f"{LAST_WEIGHTS}/*/step-*/{MANIFEST_NAME}")))[0]
    return require_whole(dump_folder.joinpath(*found[-1].parts[-4:-1]), ranks, thorough=False) if found else None


def require_whole(folder: Path | Url, ranks: Ranks = SINGLE_RANK, thorough: bool = True) -> Checkpoint:
    """Opens a checkpoint that was asked for by name. If it is damaged, no other checkpoint may replace it."""
    try:
        return _open_whole(folder, ranks, thorough)
    except Damaged as problem:
        raise InputError(f"{folder} is damaged ({problem}); restore it from a copy, or use another step") from None


def is_checkpoint(path: Path | Url) -> bool:
    """Whether the path is one checkpoint, damaged or not, and not a folder of checkpoints."""
    return (path / MANIFEST_NAME).is_file() or bool(STEP_NAME.fullmatch(path.name))


def find_checkpoint(path: Path, ranks: Ranks = SINGLE_RANK, thorough: bool = True) -> Checkpoint | None:
    """Opens a checkpoint, or the newest one in a folder of checkpoints or a dump folder."""
    if not path.is_dir():
        return None
    if is_checkpoint(path):
        return require_whole(path, ranks, thorough)
    if Store(path).steps():
        return Store(path).newest(ranks, thorough)
    inner = sorted({found.parent.parent for found in path.glob(f"*/step-*/{MANIFEST_NAME}")})
    if len(inner) > 1:
        raise InputError(f"{path} holds several folders of checkpoints ({', '.join(p.name for p in inner)}); name one")
    newest = Store(inner[0] if inner else path / "checkpoint").newest(ranks, thorough)
    latest = latest_of(newest, find_last_weights(path, ranks))
    return latest if latest is newest or latest is None else require_whole(latest.folder, ranks, thorough)


def _open_whole(folder: Path | Url, ranks: Ranks, contents: bool) -> Checkpoint:
    """Opens and verifies a checkpoint. Each rank checks some of the files, and all get the same result."""
    problem = None
    try:
        checkpoint = open_checkpoint(folder)
        checkpoint.verify(slice(ranks.rank, None, ranks.size), contents)
    except Damaged as error:
        problem = f"rank {ranks.rank} finds that {error}" if ranks.rank else str(error)
    if problem := next(filter(None, ranks.gather(problem)), None):
        raise Damaged(problem)
    return checkpoint


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
