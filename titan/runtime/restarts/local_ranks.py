"""This node's ranks in one launch: starts them, stops them, and tells how and at which step they ended."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from titan.runtime import torchrun
from titan.runtime.crash_notes import LocalRank
from titan.runtime.exits import FROZEN_AFTER_S, explain_exits
from titan.runtime.failure_file import FAILURE_VARIABLE, read_reported, report_to_parent
from titan.runtime.progress import FINISHED, SLOT_BYTES, note_step, read_steps, share_steps
from titan.runtime.restarts.fork_server import ForkServer
from titan.spec.failure import Failure, stopped_by

_DYING_S = 60  # a killed rank takes a while to give its GPU back


class LocalRanks:
    def __init__(self, server: ForkServer, scratch: Path) -> None:
        self._server, self._reported, self._steps = server, scratch / "failure", scratch / "steps"
        self.pids: dict[int, int] = {}  # by rank
        self._notes: dict[int, LocalRank] = {}
        self._next_check = 0.0

    def start(self, work: Callable[[], int], variables: Sequence[Mapping[str, str]]) -> None:
        """Starts one rank for each entry of `variables`."""
        self._reported.write_bytes(b"")
        self._steps.write_bytes(bytes(SLOT_BYTES * len(variables)))
        for own in variables:
            environment = {**own, FAILURE_VARIABLE: str(self._reported)}
            self.pids[int(own["RANK"])] = self._server.fork(partial(_run_rank, work, self._steps), environment)

    def send_signal(self, number: int) -> None:
        for pid in self.pids.values():
            self._server.send_signal(pid, number)

    def step(self, ranks: Sequence[int] = ()) -> int:
        """Returns the last step that one of `ranks` began. If none of them is on this node, that of any rank here."""
        steps = self._steps_by_rank()
        return max([steps[rank] for rank in ranks if rank in steps] or steps.values(), default=0)

    def first_step(self) -> int:
        return max(first for first, _ in read_steps(self._steps))

    def have_finished(self) -> bool:
        """Whether the job has reached its last step. A rank learns that in a barrier with all others."""
        return FINISHED in self._steps_by_rank().values()

    def failure(self) -> Failure | None:
        """Returns why a rank has exited, or None if all still run."""
        self._kill_frozen()
        if not (exit_codes := self._exit_codes()) or self.have_finished():
            return None
        return explain_exits(exit_codes, read_reported(self._reported), self._notes.values()).failure

    def stop(self, grace_s: float) -> None:
        """Waits up to `grace_s` for the ranks to end by themselves, and then kills them."""
        self._wait(grace_s)
        self.send_signal(signal.SIGKILL)
        self._wait(_DYING_S)
        while self._notes:
            self._notes.popitem()[1].close()
        self.pids = {}

    def _wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while len(self._exit_codes()) < len(self.pids) and time.monotonic() < end:
            time.sleep(0.01)

    def _exit_codes(self) -> dict[int, int]:
        return {rank: code for rank, pid in self.pids.items() if (code := self._server.exit_code(pid)) is not None}

    def _steps_by_rank(self) -> dict[int, int]:
        return {rank: last for rank, (_, last) in zip(self.pids, read_steps(self._steps), strict=True)}

    def _kill_frozen(self) -> None:
        """Kills a rank that is far past its hard timeout. If it is alone on its node, nobody else would."""
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + 0.5
        for rank, pid in self.pids.items():
            with suppress(psutil.Error):
                if rank not in self._notes and (note := LocalRank.find(psutil.Process(pid), rank)):
                    self._notes[rank] = note
        for note in self._notes.values():
            if note.hang(overdue_by_s=FROZEN_AFTER_S):
                note.kill()


def _run_rank(work: Callable[[], int], steps: Path) -> int:
    share_steps(os.open(steps, os.O_WRONLY), torchrun.place().local_rank)
    code = work()
    if code == 0:
        note_step(FINISHED)
    elif code > 128:
        report_to_parent(stopped_by(code - 128))
    return code
