"""Ends the record of a job whose ranks all hung so hard that none could write. It runs in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

from titan.runtime.last_words import CrashNote, read_hang
from titan.spec.record import read_record

_OTHERS_FIRST_S = 2  # a rank that is still alive knows more


def finish_after_exit(record: Path, note: CrashNote) -> None:
    """Should the backstop end this process. Until then it costs only a sleeping shell."""
    command = [sys.executable, "-m", __name__, str(record), str(note.fileno())]
    shell = subprocess.Popen(
        ["sh", "-c", 'read -r _ || exec "$@"', "titan-aftermath", *command],
        stdin=subprocess.PIPE,
        pass_fds=[note.fileno()],
        start_new_session=True,  # torchrun signals a worker's whole group
    )
    note.on_release(lambda: shell.communicate(b"\n"))


def _finish(path: Path, note: int) -> None:
    if (cause := read_hang(note, rank=0)) is None:
        return
    time.sleep(_OTHERS_FIRST_S)
    if os.path.exists(path) and (record := read_record(path)).status == "running":
        print(f"titan: error: {cause}", file=sys.stderr, flush=True)
        record.finish("failed", cause)
        record.write(path)


if __name__ == "__main__":
    _finish(Path(sys.argv[1]), int(sys.argv[2]))
