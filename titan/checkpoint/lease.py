"""Keeps a second job from saving to a URL. A store has no locks, so the job that saves keeps rewriting one object.

A restart of the holder's job takes the lease at once. Should the former holder still be alive, it finds that out before
it writes or publishes its next checkpoint.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from titan.checkpoint.lock import open_lock, take_lock
from titan.runtime.build_cache import fingerprint_of
from titan.runtime.progress import note_progress
from titan.runtime.remote import Url
from titan.spec.errors import InputError, TitanError
from titan.spec.files import writing
from titan.spec.record import JOB_ID_VARIABLE, LAUNCH_NUMBER_VARIABLE

log = logging.getLogger(__name__)

LEASE_NAME = ".lease"
RENEWAL_S, EXPIRY_S = 5.0, 30.0

_process_names: dict[int, str] = {}  # by process id, so that a forked process gets its own


class _Holder(NamedTuple):
    process: str
    dump_folder: str
    renewed: float | None  # by its own clock, so it only shows that the holder lives; None once it has ended
    host: str = ""
    job: str = ""  # the id of a job that restarts
    launch: int = 0  # its number within that job

    def is_earlier_launch(self) -> bool:
        """Whether it belongs to this process's job, whose launchers have given it up."""
        return self.job == os.environ.get(JOB_ID_VARIABLE) and self.launch < _launch_number()

    def is_followed_by(self, other: "_Holder") -> bool:
        """Whether this holder is known to be gone: its launchers have given it up, or its host's lock was free."""
        return self.is_earlier_launch() or (self.host, self.dump_folder) == (other.host, other.dump_folder)


@contextmanager
def leased(folder: Url, dump_folder: Path) -> Iterator[None]:
    job = os.environ.get(JOB_ID_VARIABLE, "")
    own = _Holder(_this_process(), str(dump_folder.resolve()), None, socket.gethostname(), job, _launch_number())
    with _alone_on_this_host(folder, dump_folder):
        _wait_until_free(folder, own)
        _write(folder, own._replace(renewed=time.time()))
        has_ended = threading.Event()
        renewing = threading.Thread(target=_renew, args=(folder.without_retries(), own, has_ended), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            has_ended.set()
            renewing.join(RENEWAL_S)  # if the store does not answer, the lease expires instead


def require_lease(folder: Url) -> None:
    """Raises if another launch has taken the lease from this process.

    An earlier launch has not: its last renewal has only arrived late, as from a node that was frozen or cut off.
    """
    holder = _read(folder)
    if holder and holder.process != _this_process() and not holder.is_earlier_launch():
        raise InputError(
            f"another job (with job.dump_folder={holder.dump_folder}) has taken over {folder}, so this one stops",
            remedy="give each job its own checkpoint.folder",
        )


def _wait_until_free(folder: Url, own: _Holder) -> None:
    holder = _read(folder)
    if holder is None or holder.renewed is None or holder.is_followed_by(own):
        return
    left_s = EXPIRY_S - (folder / LEASE_NAME).age_s()
    if left_s > 0:
        log.info(f"checkpoint: waiting up to {left_s:.0f} s to see whether another job still uses {folder}")
    deadline = time.monotonic() + left_s
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_S / 5)
        note_progress()
        latest = _read(folder)
        if latest is None or latest.renewed is None:
            return
        if latest != holder:
            raise _taken(folder, latest.dump_folder)


def _renew(folder: Url, own: _Holder, has_ended: threading.Event) -> None:
    """The last write marks the lease as free. Deleting it would let a former holder believe that it still has it."""
    is_last = False
    while not is_last:
        is_last = has_ended.wait(RENEWAL_S)
        with suppress(TitanError):  # the next save reports an outage, or the loss of the lease
            require_lease(folder)
            _write(folder, own._replace(renewed=None if is_last else time.time()))


@contextmanager
def _alone_on_this_host(folder: Url, dump_folder: Path) -> Iterator[None]:
    """Refuses the same job if it is started twice. The lock is this host's alone: that of a lost node could linger."""
    path = dump_folder / f".lock-{fingerprint_of(str(folder), socket.gethostname())}"
    with writing(path):
        dump_folder.mkdir(parents=True, exist_ok=True)
        file = open_lock(path)
    with file:
        try:
            take_lock(file)
        except BlockingIOError:
            raise _taken(folder, str(dump_folder)) from None
        except OSError as error:
            log.info(f"checkpoint: cannot lock {path} ({error.strerror}), so a second launch would take over {folder}")
        yield


def _read(folder: Url) -> _Holder | None:
    try:
        return _Holder(**json.loads((folder / LEASE_NAME).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise InputError(f"{folder / LEASE_NAME} is garbled; delete it if no job saves there") from None


def _write(folder: Url, holder: _Holder) -> None:
    (folder / LEASE_NAME).write_bytes(json.dumps(holder._asdict()).encode())


def _launch_number() -> int:
    return int(os.environ.get(LAUNCH_NUMBER_VARIABLE, 0))


def _this_process() -> str:
    return _process_names.setdefault(os.getpid(), f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")


def _taken(folder: Url, dump_folder: str) -> InputError:
    return InputError(
        f"another job is saving to {folder} (with job.dump_folder={dump_folder}); wait for it to end, or choose "
        "another checkpoint.folder"
    )
