"""Ends a process's children when it dies, even of SIGKILL. A child that is paused or stuck could not notice that."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# Its input ends with the starter. A child that leads a process group takes the group along.
_SCRIPT = """
trap "" HUP INT TERM USR1
while read -r id; do set -- "$id" "$@"; done
while [ "$1" != -- ]; do kill -s KILL -- "-$1" || kill -s KILL "$1"; shift; done 2>/dev/null
shift; "$@"
"""


@dataclass(frozen=True)
class Reaper:
    pipe: int

    def add(self, pid: int) -> None:
        os.write(self.pipe, b"%d\n" % pid)

    @property
    def address(self) -> str:
        """For `enlist`, where a library starts the children and does not tell their ids."""
        return f"{os.getpid()}:{self.pipe}"


@contextmanager
def reaping(last_command: Sequence[str] = ()) -> Iterator[Reaper]:
    """Unless the block reaches its end, the added processes are killed, and then `last_command` runs."""
    command = ["sh", "-c", _SCRIPT, "titan-reaper", "--", *last_command]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        assert shell.stdin is not None
        yield Reaper(shell.stdin.fileno())
        shell.kill()


def enlist(address: str) -> None:
    """Adds this process to its parent's reaper, which takes Linux's /proc. Exits if the parent is gone already."""
    parent, pipe = address.split(":")
    with suppress(OSError), open(os.open(f"/proc/{parent}/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK), "w") as file:
        print(os.getpid(), file=file)
    if os.getppid() != int(parent):
        raise SystemExit(1)
