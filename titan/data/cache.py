"""Work that is done once and kept: one process builds an entry while the others wait for it."""

import errno
import hashlib
import json
import logging
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from titan.spec.errors import InputError, TitanError
from titan.spec.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

_FINDINGS_VERSION = 1  # raise it when what any `study` returns changes


def fingerprint_of(*parts: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """`folder`, filled by `build` unless it exists. It appears whole or not at all.

    The lock only saves work. On a shared file system it may hold within one node alone, and `folder` may seem to be
    missing for a while after another node has made it. So each builder works apart, and the first to finish wins.
    """
    if folder.exists():
        return folder
    stem = f".{folder.name}.partial"
    of_this_host = f"{stem}.{socket.gethostname()}"
    scratch = folder.with_name(f"{of_this_host}.{os.getpid()}")
    lock = folder.with_name(f".{folder.name}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if not folder.exists():
                # A process that was killed leaves its scratch folder behind.
                for entry in list(folder.parent.iterdir()):
                    owner, _, pid = entry.name.rpartition(".")
                    is_orphan = owner == of_this_host and pid.isdigit() and not psutil.pid_exists(int(pid))
                    if is_orphan or entry.name in (stem, scratch.name):
                        shutil.rmtree(entry, ignore_errors=True)
                scratch.mkdir()
                try:
                    build(scratch)
                    _publish(scratch, folder)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
        # Safe only now: whoever gets a lock from here on finds the folder.
        lock.unlink(missing_ok=True)
    except OSError as error:
        raise TitanError(
            f"cannot write {folder}: {error.strerror or error}; make room there, or choose another folder "
            "(TITAN_CACHE moves the cache)"
        ) from None
    return folder


def _publish(scratch: Path, folder: Path) -> None:
    try:
        scratch.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def remembered(path: Path, topic: str, study: Callable[[], Any]) -> Any:
    """What `study` finds out about a large file. It runs again only after the file has changed."""
    status = path.stat()
    stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    folder = cache_folder() / "files" / fingerprint_of(_FINDINGS_VERSION, topic, str(path.resolve()), stamp)

    def write(into: Path) -> None:
        if status.st_size > 10**9:
            log.info("Checking %s (%.1f GB), once", path, status.st_size / 1e9)
        write_atomically(into / "found.json", json.dumps(study()))

    found = build_once(folder, write) / "found.json"
    try:
        return json.loads(found.read_bytes())
    except (ValueError, FileNotFoundError):  # damaged, or taken by a cleaner of old files
        write(folder)
        return json.loads(found.read_bytes())


def content_hash(path: Path) -> str:
    def study() -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None

    return str(remembered(path, "sha256", study))
