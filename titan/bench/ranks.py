"""A trainer's processes, which are paused, resumed and ended together, and never outlive their starter."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from titan.runtime.reaper import reaping
from titan.spec.errors import InputError


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class RankProcesses:
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def send(self, number: signal.Signals) -> None:
        """Also reaches the children of each rank, such as a compiler."""
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    @property
    def exit_codes(self) -> list[int | None]:
        return [process.poll() for process in self.processes]


@contextmanager
def start_ranks(commands: Sequence[Command], output: IO[bytes]) -> Iterator[RankProcesses]:
    ranks = RankProcesses()
    with reaping() as reaper:
        try:
            for command in commands:
                ranks.processes.append(_start(command, output))
                reaper.add(ranks.processes[-1].pid)
            yield ranks
        finally:
            ranks.send(signal.SIGKILL)
            for process in ranks.processes:
                process.wait()


def reserve_port() -> socket.socket:
    """While it is open, the system gives its port to nobody else, yet a rendezvous store can listen there."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def _start(command: Command, output: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.words,
            env={**os.environ, **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    except OSError as error:
        raise InputError(f"cannot start a rank: {error}; check that path and its permissions") from None
