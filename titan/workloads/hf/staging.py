"""Writes an export in a temporary folder so that it appears whole, and cleans up after an export that was killed."""

import json
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from titan.runtime.build_cache import cache_folder
from titan.runtime.remote import Url
from titan.runtime.signals import exit_on_termination
from titan.spec.errors import InputError
from titan.spec.files import read_json_object, write_atomically
from titan.workloads.hf.files import ADAPTER_CONFIG
from titan.workloads.hf.generation import CONFIG

# The journal marks a temporary folder as titan's, and lists the files that are being moved out of it.
_JOURNAL = "titan_export.json"
_LOCK, _MODEL = "lock", "model"
_CONFIGS = (CONFIG, ADAPTER_CONFIG)  # an export has one of them


def check_empty(out: Path | Url, name: str | Path) -> None:
    """Deletes what killed exports to `out` left, and refuses anything else there. `name` is the path as the user gave
    it.
    """
    if isinstance(out, Url):
        if files := out.files():
            raise InputError(f"{name} is not an empty folder (it holds {min(files)}); remove it or choose another")
        return
    pattern = re.compile(rf"\.{re.escape(out.name)}\.[0-9a-f]{{8}}\.partial")
    for parent in (out.parent, out):
        with suppress(OSError):  # a parent may be missing, or unlistable
            for scratch in [entry for entry in parent.iterdir() if pattern.fullmatch(entry.name)]:
                _clear_if_abandoned(scratch, out, name)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        holds = f" (it holds {min(entry.name for entry in out.iterdir())})" if out.is_dir() else ""
        raise InputError(f"{name} exists and is not an empty folder{holds}; remove it or choose another")


def staged(out: Path | Url) -> AbstractContextManager[Path]:
    """Yields an empty folder, whose files become those of `out` if the block ends without an error."""
    return _uploaded(out) if isinstance(out, Url) else _renamed(out)


@contextmanager
def _uploaded(out: Url) -> Iterator[Path]:
    """Uploads the config last, because without it no tool treats the folder as a model."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="export-", dir=cache_folder()) as scratch:
        yield (model := Path(scratch))
        check_empty(out, str(out))
        for file in sorted(filter(Path.is_file, model.rglob("*")), key=lambda file: file.name in _CONFIGS):
            (out / file.relative_to(model).as_posix()).upload(file)


@contextmanager
def _renamed(out: Path) -> Iterator[Path]:
    # An empty folder that exists may be a mount point or someone's working directory, so it is filled, not replaced.
    scratch = (out if out.exists() else out.parent) / f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    with exit_on_termination():
        scratch.mkdir(parents=True)
        try:
            write_atomically(scratch / _JOURNAL, "{}")
            with FileLock(scratch / _LOCK):
                (model := scratch / _MODEL).mkdir()
                yield model
                if scratch.parent == out:
                    _move_files(scratch, out)
                else:
                    model.rename(out)
        finally:
            _remove(scratch, out)


def _move_files(scratch: Path, out: Path) -> None:
    """Moves the config last, because without it no tool treats the folder as a model."""
    files = sorted((scratch / _MODEL).iterdir(), key=lambda file: file.name in _CONFIGS)
    write_atomically(scratch / _JOURNAL, json.dumps({file.name: _stamp(file) for file in files}))
    for file in files:
        if (out / file.name).exists():
            raise InputError(f"{out / file.name} has appeared during the export; choose another folder")
        file.rename(out / file.name)


def _clear_if_abandoned(scratch: Path, out: Path, name: str | Path) -> None:
    if scratch.is_symlink() or not scratch.is_dir():
        return
    if not (scratch / _JOURNAL).is_file():
        # It was killed before it wrote its journal, or while it was being removed.
        if all(entry.name.startswith(f".{_JOURNAL}.") for entry in scratch.iterdir()):
            shutil.rmtree(scratch)
        return
    try:
        with FileLock(scratch / _LOCK, timeout=0):
            pass
    except Timeout:
        raise InputError(f"another export is writing {name}; wait for it, or choose another folder") from None
    _remove(scratch, out)


def _remove(scratch: Path, out: Path) -> None:
    """Removes the temporary folder.

    It also removes the files of an interrupted move, unless they have changed since.
    """
    if (scratch / _JOURNAL).is_file() and any((scratch / _MODEL / name).exists() for name in _CONFIGS):
        moved = read_json_object(scratch / _JOURNAL, f"delete {scratch}")
        for file in list(out.iterdir()) if moved and out.is_dir() else []:
            if moved.get(file.name) == _stamp(file):
                shutil.rmtree(file) if file.is_dir() else file.unlink()
    # The journal is removed last, so that a later attempt can still finish this.
    shutil.rmtree(scratch / _MODEL, ignore_errors=True)
    with suppress(OSError):
        (scratch / _LOCK).unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def _stamp(path: Path) -> list[int]:
    """Returns the file's properties that a rename keeps and a write changes."""
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]
