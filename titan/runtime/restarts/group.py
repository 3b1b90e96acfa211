"""Brings a job's launchers together before each launch, and has them agree on its plan."""

import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from titan.runtime.restarts import probe
from titan.runtime.restarts.decide import next_plan
from titan.runtime.restarts.folder import FolderBackend, FolderStore, JobFolder, SharedFolder
from titan.runtime.restarts.plan import LaunchPlan, Member, NodeReport, Policy
from titan.runtime.store_client import WorkerThread

FIRST_LAST_CALL_S = 30  # how long the fewest nodes that suffice wait for more, as in torchrun
_LAST_CALL_S = 3  # the same after a failure, when all nodes that are alive come at once
_REPORT_S = probe.TIMEOUT_S + 3
_MISSED_HEARTBEATS = 4
_MEET_AGAIN = b"meet again"


@dataclass(frozen=True)
class Pace:
    """The launchers' intervals. They are longer in a large job, so that the shared folder is not overloaded."""

    poll_s: float
    heartbeat_s: int

    @classmethod
    def of(cls, nodes: int, train_timeout_s: float) -> "Pace":
        return cls(max(0.05, nodes / 200), max(min(3, round(train_timeout_s / 5)), 1, nodes // 8))

    @property
    def silence_s(self) -> float:
        """After this long without an answer, a node counts as lost."""
        return probe.TIMEOUT_S + _MISSED_HEARTBEATS * self.heartbeat_s


class _Timeouts(RendezvousTimeout):
    last_call_s: float

    @property
    def last_call(self) -> timedelta:
        return timedelta(seconds=self.last_call_s)


class _Meeting(NamedTuple):
    """The launchers that one rendezvous has brought together."""

    folder: SharedFolder
    rank: int
    members: list[Member]


class LauncherGroup:
    """This node's membership in torch's dynamic rendezvous, and its exchange of reports with the other members.

    `check` is called during every wait, and ends it by raising. With `is_first`, the first rendezvous waits
    `FIRST_LAST_CALL_S` for more than the minimum of nodes.
    """

    def __init__(
        self,
        folder: JobFolder,
        me: Member,
        policy: Policy,
        pace: Pace,
        check: Callable[[], None],
        is_first: bool = True,
    ) -> None:
        self._folder, self._me = folder, me
        self._policy, self._pace, self._check = policy, pace, check
        self._backend, self._timeouts = FolderBackend(folder.within("state")), _Timeouts()
        self._last_call_s = max(_LAST_CALL_S, pace.heartbeat_s)
        self._timeouts.last_call_s = FIRST_LAST_CALL_S if is_first else self._last_call_s
        self._store = FolderStore(folder.within("store"), _REPORT_S)
        self._rendezvous = DynamicRendezvousHandler.from_backend(
            "titan",
            self._store,
            self._backend,
            policy.node_counts[0],
            policy.node_counts[-1],
            f"{me.host}-{me.id}",
            self._timeouts,
            keep_alive_interval=pace.heartbeat_s,
            keep_alive_max_attempt=_MISSED_HEARTBEATS,
        )
        self._round: _Meeting | None = None
        self._plans_in_round = 0

    @property
    def has_met(self) -> bool:
        return self._round is not None

    def nodes_waiting(self) -> int:
        """Returns how many nodes have come since the last rendezvous."""
        return self._rendezvous.num_nodes_waiting()

    def meet(self) -> None:
        """Waits until enough nodes have met. A node that stops sending heartbeats is dropped."""
        self._round, self._plans_in_round = None, 0
        with closing(WorkerThread("rendezvous")) as thread:
            while self._round is None:
                joining = thread.submit(self._join)
                while not joining.done():
                    self._check()
                    time.sleep(self._pace.poll_s)
                with suppress(RendezvousError, TimeoutError):  # too few nodes came, or one died at that moment
                    self._round = joining.result()
        self._timeouts.last_call_s = self._last_call_s

    def _join(self) -> _Meeting:
        met = self._rendezvous.next_rendezvous()
        if met.rank == 0:
            met.store.set("folder", f"round-{uuid.uuid4().hex}")
        met.store.set(f"member-{met.rank}", self._me.model_dump_json())
        members = [Member.model_validate_json(met.store.get(f"member-{rank}")) for rank in range(met.world_size)]
        return _Meeting(self._folder.within(met.store.get("folder").decode()), met.rank, members)

    def agree(self, report: NodeReport, on_made: Callable[[LaunchPlan, list[NodeReport]], None]) -> LaunchPlan | None:
        """Returns the next plan, or None if a node has gone or come, so that all must `meet` first.

        While the nodes stay the same, as after a rank's crash, this saves the seconds that a rendezvous takes.
        `on_made` is called on the one launcher that made the plan.
        """
        assert self._round is not None
        current, self._round = self._round, None  # an error below also leads to a new rendezvous
        folder, rank, members = current
        self._plans_in_round += 1
        folder = folder.within(str(self._plans_in_round))
        others = [member for member in members if member.id != self._me.id]
        report = report.model_copy(update={"unreachable": probe.unreachable(others, self._folder.id)})
        folder.create(f"report-{rank}", report.model_dump_json().encode())
        end = time.monotonic() + _REPORT_S
        while "plan" not in (names := folder.names()):
            if rank == 0 and len(names) == len(members):
                self._make_plan(folder, names, on_made)
            elif time.monotonic() > end:
                folder.create("plan", _MEET_AGAIN)
            else:
                time.sleep(self._pace.poll_s / 2)
        if (content := folder.read("plan") or _MEET_AGAIN) == _MEET_AGAIN:
            return None
        self._round = current
        return LaunchPlan.model_validate_json(content)

    def _make_plan(
        self, folder: SharedFolder, names: list[str], on_made: Callable[[LaunchPlan, list[NodeReport]], None]
    ) -> None:
        reports = [NodeReport.model_validate_json((folder.path / name).read_bytes()) for name in names]
        plan = next_plan(reports, self._policy)
        can_grow = len(plan.nodes) < self._policy.node_counts[-1] and not plan.has_ended
        if can_grow and self.nodes_waiting() and not any(report.signal for report in reports):
            folder.create("plan", _MEET_AGAIN)
        elif folder.create("plan", plan.model_dump_json().encode()):
            on_made(plan, reports)

    def close(self) -> None:
        self._backend.is_closed = True
        del self._rendezvous  # which ends its heartbeats
