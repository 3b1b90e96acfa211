"""Watches the other nodes while a launch runs: for one that is lost, and for one that can be taken back."""

import time
from concurrent.futures import Future
from contextlib import suppress

from titan.runtime.restarts import probe
from titan.runtime.restarts.decide import node_lost
from titan.runtime.restarts.folder import JobFolder
from titan.runtime.restarts.group import LauncherGroup, Pace
from titan.runtime.restarts.plan import LaunchEnd, LaunchPlan, Member, Policy
from titan.runtime.store_client import WorkerThread
from titan.spec.failure import Failure

_OUTCOME, _PLANNED, _READY = "outcome", "planned-stop", "ready-"
_FUTILE_WAIT_S = 60  # doubles each time that a stop gains no node


class LaunchWatch:
    """One launcher's view of one launch. A node that trains probes the next one, and a spare node probes all.

    The ranks' watchdog finds a lost node too, but not before it has started, and only after its own timeout.
    """

    def __init__(self, plan: LaunchPlan, me: Member, job: JobFolder, pace: Pace) -> None:
        self._plan, self._me, self._job, self._pace = plan, me, job, pace
        self._folder = job.within(plan.launch)
        self._probed = plan.nodes
        if me in plan.nodes:
            following = plan.nodes[(plan.nodes.index(me) + 1) % len(plan.nodes)]
            self._probed = [following] if following != me else []
        self._thread = WorkerThread("probe")
        self._probing: Future[list[str]] | None = None
        self._began = self._next_probe = self._next_count = time.monotonic()
        self._silent_since: dict[str, float] = {}

    def post(self, outcome: LaunchEnd) -> LaunchEnd:
        """Tells all launchers that the launch has ended. Returns the outcome of whoever noticed first."""
        with suppress(OSError):  # then the others find out from their ranks
            return LaunchEnd.model_validate_json(self._folder.claim(_OUTCOME, outcome.model_dump_json().encode()))
        return outcome

    def posted(self) -> LaunchEnd | None:
        with suppress(OSError):  # training may not need the folder just now
            if content := self._folder.read(_OUTCOME):
                return LaunchEnd.model_validate_json(content)
        return None

    def announce_planned_stop(self) -> None:
        with suppress(OSError):  # then the stop counts as a restart
            self._folder.create(_PLANNED, b"")

    def is_stop_planned(self) -> bool:
        with suppress(OSError):
            return _PLANNED in self._folder.names()
        return False

    def withdraw(self) -> None:
        """Takes back this spare node's offer to train."""
        self._offer(is_ready=False)

    def lost_nodes(self) -> Failure | None:
        """Returns the failure if a node has not answered for too long. It does not block."""
        now = time.monotonic()
        if self._probing is None and self._probed and now >= self._next_probe:
            self._next_probe = now + self._pace.heartbeat_s
            self._probing = self._thread.submit(lambda: probe.unreachable(self._probed, self._job.id))
        if self._probing is None or not self._probing.done():
            return None
        silent, self._probing = self._probing.result(), None
        self._silent_since = {node: self._silent_since.get(node, now) for node in silent}
        lost = {node for node, since in self._silent_since.items() if now - since >= self._pace.silence_s}
        if self._me not in self._plan.nodes:
            self._offer(is_ready=not silent)
            # A spare node may itself be cut off, so it speaks up only if nobody else is left to do so.
            if len(lost) < len(self._plan.nodes) or self._job.seconds_without_heartbeat() < self._pace.silence_s:
                return None
        indexes = [index for index, member in enumerate(self._plan.nodes) if member.id in lost]
        return node_lost(self._plan, indexes) if indexes else None

    def can_grow(self, group: LauncherGroup, policy: Policy) -> bool:
        """Whether enough nodes are ready for a larger launch. It does not ask the folder on every call."""
        now, stops = time.monotonic(), self._plan.futile_stops
        if len(self._plan.nodes) == policy.node_counts[-1] or now < self._next_count:
            return False
        self._next_count = now + self._pace.heartbeat_s
        if stops and now - self._began < _FUTILE_WAIT_S * 2 ** (stops - 1):
            return False
        with suppress(OSError):
            ready = sum(name.startswith(_READY) for name in self._folder.names()) + group.nodes_waiting()
            return policy.nodes_to_use(len(self._plan.nodes) + ready) > len(self._plan.nodes)
        return False

    def _offer(self, is_ready: bool) -> None:
        path = self._folder.path / f"{_READY}{self._me.id}"
        with suppress(OSError):
            if is_ready:
                path.touch()
            else:
                path.unlink(missing_ok=True)

    def close(self) -> None:
        self._thread.close()
