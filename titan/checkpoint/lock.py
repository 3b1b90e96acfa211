"""Locks a folder of checkpoints, so that a second job cannot save to it."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import psutil

from titan.spec.errors import InputError
from titan.spec.record import JOB_ID_VARIABLE

log = logging.getLogger(__name__)

LEASE_S = 20
# With these mount options of Lustre and NFS, `flock` succeeds but excludes only processes on the same node.
_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Uses `flock`, which ends with the process. If that does not cover every node, it also takes a lease."""
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(open_lock(folder / ".lock"))
        except OSError as error:
            raise _unusable(folder, error) from None
        try:
            take_lock(file)
            is_enough = not _locks_are_local(folder)
        except BlockingIOError:
            raise _taken(folder) from None
        except OSError:
            is_enough = False
        if not is_enough:
            held.enter_context(_leased(folder))
        yield


def open_lock(path: Path) -> TextIO:
    """Opens a lock file. One that an earlier launch of this job has locked is replaced by a new file.

    The launchers have given that launch up. But a frozen node keeps its lock, and NFS keeps that of a dead one a while.
    """
    with suppress(FileNotFoundError):
        if (job := os.environ.get(JOB_ID_VARIABLE)) and path.read_text() == job:
            path.unlink()
    return path.open("a")


def take_lock(file: TextIO) -> None:
    """Locks the file and writes this job's id into it. Raises `BlockingIOError` if another process has the lock."""
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with suppress(OSError):  # on a full disk, the first save says so
        os.ftruncate(file.fileno(), 0)
        os.write(file.fileno(), os.environ.get(JOB_ID_VARIABLE, "").encode())


def _locks_are_local(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and not _LOCAL_LOCKS.isdisjoint(innermost.opts.split(","))


@contextmanager
def _leased(folder: Path) -> Iterator[None]:
    """Holds a lease file and keeps renewing it. The lease of a killed job on another node expires after `LEASE_S`."""
    from filelock import SoftFileLease, Timeout

    lease = SoftFileLease(folder / ".lease", lease_duration=LEASE_S)
    if (folder / ".lease").exists():
        log.info(f"checkpoint: waiting up to {1.5 * LEASE_S:g} s to see whether another job still uses {folder}")
    try:
        lease.acquire(timeout=1.5 * LEASE_S)
    except Timeout:
        raise _taken(folder) from None
    except OSError as error:
        raise _unusable(folder, error) from None
    try:
        yield
    finally:
        lease.release()


def _taken(folder: Path) -> InputError:
    return InputError(f"another job is saving to {folder}; wait for it to end, or choose another job.dump_folder")


def _unusable(folder: Path, error: OSError) -> InputError:
    return InputError(f"cannot write checkpoints to {folder}: {error.strerror}; choose another checkpoint.folder")
