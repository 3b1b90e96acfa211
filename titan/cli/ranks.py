"""What the commands that run as several ranks share, so that each failure is told exactly once."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from titan.runtime import torchrun
from titan.runtime.launch import launch
from titan.spec.disks import WriteError
from titan.spec.errors import TitanError
from titan.spec.record import RECORD_NAME, RUN_ID_VARIABLE, new_run_id, read_record, run_folder

_AFTERMATH_S = 5  # after a hang, a process that rank 0 leaves behind ends the record with the cause


@contextmanager
def said_once(kind: type[TitanError] = TitanError) -> Iterator[None]:
    """For checks that fail alike on every rank."""
    try:
        yield
    except kind:
        if torchrun.is_worker() and torchrun.place().local_rank:
            time.sleep(30)  # the first rank says it, and torchrun then ends this one
        raise


def launch_recorded(words: list[str], nproc: int, dump_folder: str, **meeting: Any) -> int:
    """Runs `titan words` on new ranks, and ends their record if none of them lived to."""
    run_id = os.environ.setdefault(RUN_ID_VARIABLE, new_run_id())
    exit_code = launch("titan", words, nproc, **meeting)
    _finish(run_folder(dump_folder, run_id) / RECORD_NAME, exit_code)
    return exit_code


def _finish(path: Path, exit_code: int) -> None:
    end = time.monotonic() + _AFTERMATH_S
    while exit_code == 1 and path.exists() and read_record(path).status == "running" and time.monotonic() < end:
        time.sleep(0.1)
    if exit_code and path.exists() and (record := read_record(path)).status == "running":
        record.finish("interrupted" if exit_code > 128 else "failed", "the ranks ended before they could say why")
        try:
            record.write(path)
        except WriteError:  # which is why the ranks could not, and they have said so
            return
        if exit_code <= 128:
            raise TitanError(
                f"{record.error}; see the signal or the stacks above. Stacks under `Timeout` show where the job hung "
                "beyond its limit. After SIGKILL, see the kernel's log (dmesg) and the scheduler's"
            )
