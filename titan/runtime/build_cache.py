"""Builds a folder once, and atomically: one process does the work while the others wait for it."""

import errno
import hashlib
import json
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from titan.spec.errors import InputError, TitanError
from titan.spec.paths import refuse_url


def cache_folder() -> Path:
    """Returns the folder of titan's caches: tokenized data, and the compiled tensor heap."""
    if chosen := os.environ.get("TITAN_CACHE"):
        refuse_url("TITAN_CACHE", chosen)
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "titan"


def fingerprint_of(*parts: Any) -> str:
    """Returns a short, stable hash of any values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Returns the cache entry `folder`, and calls `build` to fill it if it is missing. It appears whole or not at all.

    The lock only avoids duplicate work. On a shared file system it may hold within one node only, and `folder` may
    seem to be missing for a while after another node has made it. So each builder works in its own scratch folder, and
    the first to finish wins.
    """
    if folder.exists():
        return folder
    with _locked(folder, wait=True):
        if not folder.exists():
            with _scratch_folder(folder) as scratch:
                build(scratch)
                _publish(scratch, folder)
    return folder


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, and renames it to `folder` if the block ends without an error.

    The user chose this name, so it says nothing about the content. Unlike `build_once`, this therefore refuses a folder
    that another process is writing or has written.
    """
    is_published = False
    with _locked(folder, wait=False):
        if not folder.exists():
            with _scratch_folder(folder) as scratch:
                yield scratch
                is_published = _publish(scratch, folder)
    if not is_published:
        raise _already_taken(folder)


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    """Holds the lock of `folder`, and turns an `OSError` in the block into an error with a remedy."""
    lock = folder.with_name(f".{folder.name}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=-1 if wait else 0):
            yield
        # Removing the lock file is safe only here: whoever takes a lock from now on finds the folder.
        lock.unlink(missing_ok=True)
    except Timeout:
        raise _already_taken(folder) from None
    except OSError as error:
        # The builder may also read or write files on another disk.
        failed_path = Path(str(error.filename or folder))
        if not (failed_path.is_relative_to(folder.parent) or folder.is_relative_to(failed_path)):
            raise TitanError(f"cannot use {error.filename}: {error.strerror}; check that path and its disk") from None
        raise TitanError(
            f"cannot write {folder}: {error.strerror or error}; make room there, or choose another folder "
            "(TITAN_CACHE moves the cache)"
        ) from None


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder beside `folder`. It first removes those that killed processes of this host left."""
    prefix = f".{folder.name}.partial"
    host_prefix = f"{prefix}.{socket.gethostname()}"
    scratch = folder.with_name(f"{host_prefix}.{os.getpid()}")
    for entry in list(folder.parent.iterdir()):
        owner, _, pid = entry.name.rpartition(".")
        is_orphan = owner == host_prefix and pid.isdigit() and not psutil.pid_exists(int(pid))
        if is_orphan or entry.name in (prefix, scratch.name):
            shutil.rmtree(entry, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _publish(scratch: Path, folder: Path) -> bool:
    """Renames `scratch` to `folder`. Returns False if another builder was faster."""
    try:
        scratch.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _already_taken(folder: Path) -> InputError:
    return InputError(f"another command is writing {folder}, or has just written it; name another folder")
