"""Ends all ranks with one message when any rank fails, dies or hangs, and names the ranks at fault.

Each rank runs a watchdog thread, because its main thread may be stuck. The threads talk through the rendezvous store:

- The first rank to claim the key "failure" decides what the whole job reports.
- A rank that sees a hang, or an error that a lost node may have caused, first starts a roll call. Every rank answers
  with a report of where it is, so the ranks that stay silent are the ones at fault.
- The store lives on the first node. A node that cannot reach it reports on its own, but lets the first node write the
  record first.

The thread needs the GIL. A rank that hangs while it holds the GIL is ended by a hard timeout: see `crash_notes.py`.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from titan.runtime import torchrun
from titan.runtime.crash_notes import HANG_REMEDY, CrashNote, HardTimeout
from titan.runtime.failure_file import report_to_parent
from titan.runtime.hang import RankReport, diagnose, own_report
from titan.runtime.job_ranks import NODE_REMEDY, JobRanks
from titan.runtime.progress import pieces_done
from titan.runtime.store_client import StoreClient, StoreNotResponding
from titan.runtime.world import World
from titan.spec.failure import Failure
from titan.spec.secrets import redact

# The watchdog explains a hang. PyTorch's own timeouts are this much longer, and only matter if it cannot.
TORCH_TIMEOUT_MARGIN_S = 60

# These times are counted in polls, which take longer in a large job.
_GRACE_POLLS = 10  # from the limit to the hard timeout, for the watchdog thread to notice the hang
_EXPLAINING_POLLS = 120  # from then on, for the watchdog thread to explain it
_ANSWER_POLLS = 6  # for the store to reply, and for the ranks to answer a roll call
_HEAD_START_POLLS = 2 * _ANSWER_POLLS  # for the first node to hold its roll call and write the record
_NO_TIMEOUT = timedelta(days=14)


def print_failure(failure: Failure, first: bool) -> None:
    """Prints the job's one error message, if this rank failed `first`."""
    if first:
        with suppress(OSError):  # the full disk may be the one with the log
            print(f"titan: error: {failure}", file=sys.stderr, flush=True)


def print_traceback(text: str) -> None:
    with suppress(OSError):
        print(redact(text), end="", file=sys.stderr, flush=True)


class Watchdog:
    """Watches the job from one rank. It is inactive in a job of one rank.

    Before they exit, the rank that failed first and rank 0 call `report(failure, first)`.
    """

    def __init__(self, world: World, report: Callable[[Failure, bool], None] = print_failure) -> None:
        self._world, self._report = world, report
        self._deadline = float("inf")
        self._seconds, self._setting, self._limit = 0.0, "", ""
        self._own_pieces, self._all_pieces = pieces_done(), 0
        self._deadline_lock = threading.RLock()  # both threads move the deadline
        self._stopped, self._ending = threading.Event(), threading.Lock()
        self._has_answered = False
        self.active = world.host_group is not None
        if not self.active:
            return
        self._poll_s = 0.5 * max(1, world.size / 256)
        self._store = StoreClient(world.store, "watchdog", _ANSWER_POLLS * self._poll_s)
        self.note = CrashNote()
        self._hard_timeout = HardTimeout(self.note)
        self._ranks = JobRanks(world, self.note)
        world.barrier()  # no rank may close its crash note before the others have opened it
        # Ranks wait in this group while another tokenizes or downloads, which may take any time.
        self._set_host_timeout(_NO_TIMEOUT)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def allow(self, seconds: float, setting: str) -> None:
        """Sets the longest time between two signs of progress. `setting` names the limit in the message."""
        with self._deadline_lock:
            self._seconds, self._setting, self._limit = seconds, setting, f"{setting}={seconds:.10g}"
            self.progress()

    @contextmanager
    def allowing_at_least(self, seconds: float, setting: str) -> Iterator[None]:
        """Raises the limit for one wait. The previous limit then starts again."""
        before = self._seconds, self._setting
        if seconds > self._seconds:
            self.allow(seconds, setting)
        yield
        self.allow(*before)

    def progress(self) -> None:
        """Restarts the limit."""
        with self._deadline_lock:
            self._deadline = time.monotonic() + self._seconds
            if self.active and not self._ending.locked():
                self._hard_timeout.fire_in(self._seconds + _GRACE_POLLS * self._poll_s, self._limit)

    def stop(self) -> None:
        self._stopped.set()
        if self.active:
            self._hard_timeout.cancel()
            self.note.close()
            self._set_host_timeout(self._world.timeout)

    def fail(self, failure: Failure, stack: str = "") -> NoReturn:
        """Ends the job because of an error on this rank, unless that error turns out to be another rank's fault.

        `stack` is the traceback of an unexpected error. Only such an error, or a signal, can come from a lost peer.
        """
        self._begin_ending()
        try:
            if stack or failure.kind == "interrupted":
                symptom, failure = failure, self._find_root_cause(failure, unexpected=bool(stack))
                if failure is not symptom:
                    stack = self._ranks.crash_stacks()
        finally:
            self._end_job(failure, stack)

    def _set_host_timeout(self, timeout: timedelta) -> None:
        assert self._world.host_group is not None
        self._world.host_group.set_timeout(timeout)

    # Watching, on the watchdog thread.

    def _watch(self) -> None:
        while not self._stopped.wait(self._poll_s):
            stack = ""
            try:
                failure = self._poll()
            except StoreNotResponding as error:  # training does not need the store, so it may go on
                failure = self._first_node_lost(error) if self._is_overdue() else self._ranks.find_dead_local_rank()
            except dist.DistError as error:
                failure = self._first_node_lost(error)
            except Exception as error:  # a job must not go on unwatched
                failure, stack = Failure("error", f"the watchdog failed: {error!r}"), traceback.format_exc()
            if failure and not self._stopped.is_set():
                self._begin_ending()
                self._end_job(failure, stack or self._ranks.crash_stacks())
        self._store.close()
        for other in self._ranks.local.values():
            other.close()

    def _poll(self) -> Failure | None:
        if self._store.has("failure"):
            return Failure.from_json(json.loads(self._store.get("failure"))[1])
        if self._any_rank_progressed() and self._limit:
            self.progress()
        if self._is_overdue():
            return self._explain_hang()
        if not self._has_answered and self._store.has("roll-call"):
            self._answer_roll_call()
        return self._ranks.find_dead_local_rank()

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def _any_rank_progressed(self) -> bool:
        """Whether any rank called `note_progress` since the last poll. One rank often works while the others wait."""
        own = pieces_done()
        total = self._store.add("progress", own - self._own_pieces)
        has_grown = total > self._all_pieces
        self._own_pieces, self._all_pieces = own, total
        return has_grown

    # Finding the ranks at fault.

    def _find_root_cause(self, symptom: Failure, unexpected: bool) -> Failure:
        """Returns what caused this rank's error. A lost peer shows here as a transport error, or as a signal."""
        was_overdue = unexpected and self._is_overdue()
        time.sleep(0.2)  # for a dying process to be gone
        if not was_overdue and (death := self._ranks.find_dead_local_rank()):
            return death
        if unexpected and len(self._ranks.local) + 1 < self._world.size:
            try:
                lost = self._find_lost_nodes()
            except RuntimeError as error:
                lost = self._first_node_lost(error)
            if lost:
                return replace(lost, cause=f"{lost.cause} (as a result, {symptom.cause})")
        if was_overdue:
            rank = [self._world.rank]
            return self._hang(f"the other ranks gave up waiting for {self._ranks.name(rank)}", rank)
        return symptom

    def _find_lost_nodes(self) -> Failure | None:
        """Holds a roll call, and blames the nodes on which no rank answers."""
        self._store.claim("roll-call", str(self._world.rank))
        self._answer_roll_call()
        answered = self._collect_answers()
        if answered is None:
            return None
        if lost := self._ranks.first_node_cut_off(answered) or self._ranks.silent_nodes(answered):
            return lost
        if len(answered) < self._world.size:  # the dead rank's own node knows more, and is about to say it
            self._wait_for(["failure"], 3 * self._poll_s)
        return None

    def _explain_hang(self) -> Failure | None:
        self._hard_timeout.fire_in(_EXPLAINING_POLLS * self._poll_s, self._limit)
        self._answer_roll_call()
        rank = str(self._world.rank)
        if self._store.claim("roll-call", rank) != rank and self._wait_for(["failure"], 20 * self._poll_s):
            return None  # the rank that started the roll call has explained it, and the next poll reads that
        answered = self._collect_answers()
        if answered is None:
            return None
        reports: dict[int, RankReport] = {rank: json.loads(self._store.get(f"report-{rank}")) for rank in answered}
        failure = self._ranks.first_node_cut_off(answered) or self._hang(*diagnose(reports, self._ranks.hosts))
        self._claim(failure)
        for silent in self._ranks.local.keys() - reports.keys():
            self._ranks.local[silent].kill()
        return failure

    def _answer_roll_call(self) -> None:
        self._has_answered = True
        self._store.set(f"report-{self._world.rank}", json.dumps(own_report()))

    def _collect_answers(self) -> list[int] | None:
        """Returns the ranks that answer the roll call in time, or None if another reports the failure meanwhile."""
        keys = [f"report-{rank}" for rank in range(self._world.size)]
        end = time.monotonic() + _ANSWER_POLLS * self._poll_s
        while not self._store.has(*keys):
            if self._store.has("failure"):  # waiting on could outlast the store, which ends with the first node
                return None
            if time.monotonic() > end:
                return [rank for rank, key in enumerate(keys) if self._store.has(key)]
            time.sleep(self._poll_s / 10)
        return list(range(self._world.size))

    def _first_node_lost(self, error: RuntimeError) -> Failure:
        """Returns the failure for a store that has closed or does not reply."""
        ranks = self._ranks.of_first_node
        if isinstance(error, StoreNotResponding):
            finding = f"{error}, so the first node ({self._ranks.name(ranks)}) is frozen or cannot be reached"
        else:
            finding = f"the first node ({self._ranks.name(ranks)}) closed the rendezvous store, so it has died"
        if self._is_overdue():
            finding = f"the job hung: no progress within {self._limit}; {finding}"
        return self._ranks.blame("node_lost", ranks, finding, NODE_REMEDY)

    def _hang(self, finding: str, ranks: Sequence[int]) -> Failure:
        cause = f"the job hung: no progress within {self._limit}; {finding}"
        return self._ranks.blame("hang", ranks, cause, HANG_REMEDY)

    # Ending the job.

    def _begin_ending(self) -> None:
        self._ending.acquire()  # never released: if the other thread fails too, it waits here for the exit
        self._hard_timeout.fire_in(_EXPLAINING_POLLS * self._poll_s, self._limit)

    def _end_job(self, failure: Failure, stack: str) -> NoReturn:
        try:
            try:
                first_rank, failure = self._claim(failure)
            except RuntimeError:  # the store is gone
                self._report_without_store(failure, stack)
            else:
                self._report_with_store(failure, stack, first=first_rank == self._world.rank)
        finally:
            with suppress(OSError):
                self.stop()
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(failure.exit_code)  # a clean exit would wait for collectives that can never finish

    def _claim(self, failure: Failure) -> tuple[int, Failure]:
        """Offers `failure` as that of the job. Returns the rank that came first, and its failure."""
        rank, text = json.loads(self._store.claim("failure", json.dumps([self._world.rank, failure.to_json()])))
        return rank, Failure.from_json(text)

    def _report_with_store(self, failure: Failure, stack: str, first: bool) -> None:
        report_to_parent(failure)
        self._store.set(f"informed-{self._ranks.nodes[self._world.rank]}", "")
        if first:
            print_traceback(stack)
        if first or self._world.rank == 0:
            self._report(failure, first)
        if first:
            self._store.set("reported", "")
        else:
            self._wait_for(["reported"], 10)
        if self._world.rank in self._ranks.of_first_node:
            # The store ends with this node. A node that had not read the failure by then would blame this one.
            self._wait_for([f"informed-{node}" for node in set(self._ranks.nodes)], 3 * self._poll_s)

    def _report_without_store(self, failure: Failure, stack: str) -> None:
        if failure.kind == "node_lost" and self._world.rank not in self._ranks.of_first_node:
            # This node may be the one that is cut off. The first node can tell, so it gets to write the record.
            time.sleep(_HEAD_START_POLLS * self._poll_s)
        report_to_parent(failure)
        if self._prints_for_node():
            print_traceback(stack)
            self._report(failure, True)

    def _prints_for_node(self) -> bool:
        """Whether this rank prints errors for its node.

        The node's first rank does. The others wait until it has exited, or the launcher would stop it too early.
        """
        first = self._ranks.local.get(self._world.rank - torchrun.place().local_rank)
        end = time.monotonic() + 2 * _GRACE_POLLS * self._poll_s
        while first is not None and first.is_alive() and time.monotonic() < end:
            time.sleep(self._poll_s / 10)
        return first is None or first.is_alive()

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        return self._store.wait_for(keys, seconds, self._poll_s / 10)
