"""Times several CPU trainers in short turns, so that all see the machine in the same state. Linux only.

They start and warm up together. Then one runs at a time while the rest are paused, and each has a clock that counts
only its own turns.
"""

import os
import re
import select
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from titan.bench.launcher import ProcessExit
from titan.runtime.reaper import reaping
from titan.spec.errors import InputError
from titan.spec.files import writing

TURN_S = 0.1
_STEP = re.compile(rb"step +(\d+)(/\d+ +loss|$)")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class RankProcesses:
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def send(self, number: signal.Signals) -> None:
        """Sends a signal to every rank and its children, such as a compiler."""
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
    """Reserves a port. While the socket is open nobody else gets the port, but a rendezvous store can listen on it."""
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


@dataclass(frozen=True)
class Side:
    """A trainer that does not end by itself. After each step, `speakers` of its ranks print the line "step N"."""

    commands: Sequence[Command]
    log: Path
    speakers: int = 1


@dataclass
class SideResult:
    failure: str = ""  # if set, the other fields mean nothing
    untimed_steps: int = 0  # those that ended before the turns
    step_ends_s: list[float] = field(default_factory=list)  # on the side's own clock, which starts with the turns
    timed_s: float = 0.0  # the same for all sides
    peak_bytes: list[int] = field(default_factory=list)  # resident, for each rank

    @property
    def timed_steps(self) -> float:
        """Returns the timed steps. The last, unfinished one counts in part, so every side covers the same time."""
        return self.timed_share(range(self.untimed_steps + len(self.step_ends_s) + 1))

    def timed_share(self, totals: Sequence[int]) -> float:
        """Returns how much a count grew during the timed period. `totals[n]` is its value after step n."""
        at_ends = totals[self.untimed_steps :][: len(self.step_ends_s) + 1]
        return float(np.interp(self.timed_s, [0, *self.step_ends_s], at_ends)) - at_ends[0]


class _Contender:
    def __init__(self, side: Side, warmup_steps: int, cleanup: ExitStack) -> None:
        self.side, self.outcome, self._warmup_steps = side, SideResult(), warmup_steps
        self.clock_s = 0.0
        self._said: Counter[int] = Counter()
        self.steps, self._unfinished_line = 0, b""
        side.log.parent.mkdir(parents=True, exist_ok=True)
        self._log = cleanup.enter_context(side.log.open("wb", buffering=0))
        self.pipe, theirs = os.pipe()
        cleanup.callback(os.close, self.pipe)
        # Holding the ranks' end open too keeps `select` quiet once they are gone.
        self.ranks = cleanup.enter_context(start_ranks(side.commands, cleanup.enter_context(os.fdopen(theirs, "wb"))))

    @property
    def warm(self) -> bool:
        return self.steps >= self._warmup_steps

    @property
    def last_end_s(self) -> float:
        return max(self.outcome.step_ends_s, default=0.0)

    def read(self) -> int:
        """Logs the waiting output, and returns the number of steps that it completes."""
        data = os.read(self.pipe, 2**16)
        with writing(self.side.log):
            self._log.write(data)
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        self._said.update(int(found[1]) for line in lines if (found := _STEP.match(line)))
        before = self.steps
        while self._said[self.steps + 1] >= self.side.speakers:
            self.steps += 1
        return self.steps - before

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.ranks.send(signal.SIGCONT)
        while (left := began + TURN_S - time.perf_counter()) > 0:
            if _readable([self.pipe], left):
                self.outcome.step_ends_s += [self.clock_s + time.perf_counter() - began] * self.read()
        self.ranks.send(signal.SIGSTOP)
        self.clock_s += time.perf_counter() - began

    def stays_in(self, waited_s: float, timeout_s: float) -> bool:
        """Whether the side goes on. It ends a side that has lost a rank, or has waited too long."""
        codes = [code for code in self.ranks.exit_codes if code is not None]
        if not codes and waited_s <= timeout_s:
            return True
        self.ranks.send(signal.SIGKILL)
        while _readable([self.pipe], 0):
            self.read()
        exited = ProcessExit(max(codes, key=abs, default=None), self.side.log, timeout_s)
        self.outcome.failure = (
            str(exited.failure) if exited.failure else "it ended before the duel did; give it more steps"
        )
        return False


def duel(sides: Sequence[Side], seconds: float, warmup_steps: int, timeout_s: float) -> list[SideResult]:
    """Times each side for at least `seconds` of its own. One that fails drops out, and the others go on.

    `timeout_s` limits the warm-up, and then each step.
    """
    with ExitStack() as cleanup:
        everyone = [_Contender(side, warmup_steps, cleanup) for side in sides]
        _warm_up(everyone, timeout_s)
        active = [one for one in everyone if not one.outcome.failure]
        while any(one.last_end_s < seconds for one in active):
            for one in active:
                one.take_turn()
            active = [one for one in active if one.stays_in(one.clock_s - one.last_end_s, timeout_s)]
        for one in active:
            one.outcome.untimed_steps = one.steps - len(one.outcome.step_ends_s)
            one.outcome.timed_s = min(other.last_end_s for other in active)
            one.outcome.peak_bytes = [_peak_resident_bytes(process.pid) for process in one.ranks.processes]
        return [one.outcome for one in everyone]


def _warm_up(contenders: Sequence[_Contender], timeout_s: float) -> None:
    """Runs the warm-up. Each side is paused as its last warm-up step ends, so its clock starts between two steps."""
    began = time.monotonic()
    while contenders:
        ready = _readable([one.pipe for one in contenders], TURN_S)
        for one in contenders:
            if one.pipe in ready and one.read() and one.warm:
                one.ranks.send(signal.SIGSTOP)
        contenders = [one for one in contenders if not one.warm and one.stays_in(time.monotonic() - began, timeout_s)]


def _readable(pipes: list[int], wait_s: float) -> list[int]:
    return select.select(pipes, [], [], wait_s)[0]


def _peak_resident_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
