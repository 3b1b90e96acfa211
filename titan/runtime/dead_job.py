"""Finishes the record of a job whose own processes could not. No torch.

Launchers call `finish_dead_job`. Under plain torchrun, titan has no launcher, so rank 0 leaves a helper process behind.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from titan.mlperf.log_file import wants_log, write_log
from titan.runtime.crash_notes import CrashNote, read_hang
from titan.spec.errors import TitanError
from titan.spec.failure import Failure
from titan.spec.record import read_record

_HEAD_START_S = 2  # a rank that is still alive knows more than the helper, so it may write first


def finish_dead_job(path: Path, failure: Failure) -> bool:
    """Writes `failure` into the record at `path`, if that still says "running". Returns whether it did.

    A record that is missing, damaged or on a full disk stays as it is: the caller is about to report `failure`, and
    that matters more.
    """
    with suppress(TitanError):
        record = read_record(path)
        if record.status == "running":
            record.fail(failure)
            record.write(path)
            if wants_log(record):
                with suppress(TitanError):
                    write_log(path.parent)
            return True
    return False


def start_record_helper(record: Path, note: CrashNote) -> None:
    """Makes sure that `record` names the hang if the hard timeout ends this process, which is rank 0.

    Until then, the helper is only a sleeping shell.
    """
    command = [sys.executable, "-m", __name__, str(record), str(note.fileno())]
    shell = subprocess.Popen(
        ["sh", "-c", 'trap "" USR2; read -r _ || exec "$@"', "titan-record-helper", *command],
        stdin=subprocess.PIPE,
        pass_fds=[note.fileno()],
        start_new_session=True,  # torchrun signals a worker's whole process group
    )
    note.on_close(lambda: shell.communicate(b"\n"))


def _run_helper(path: Path, note: int) -> None:
    failure = read_hang(note, rank=0)
    if failure is None:
        return
    time.sleep(_HEAD_START_S)
    if finish_dead_job(path, failure):
        print(f"titan: error: {failure}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    _run_helper(Path(sys.argv[1]), int(sys.argv[2]))
