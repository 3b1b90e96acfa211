"""Decides what a job does after a launch: on which nodes it goes on, or why it stops. No torch, and no I/O."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from titan.spec.failure import Failure, FailureKind, stopped_by
from titan.spec.lists import join_limited
from titan.spec.record import RunRecord, new_run_id, now

STRIKES, REMEMBERED_FAULTS = 3, 5  # a node is left out once it is at fault in 3 of the job's last 5 failures
_NEVER_RETRIED = ("bad_input", "loss_spike")
_OFTEN_TRANSIENT = ("rank_died", "hang", "error")  # before the first step, these get a third try

# Takes the number of nodes, and whether it is the job's first launch. Returns what each rank calls, which is pickled.
WorkFor = Callable[[int, bool], Callable[[], int]]


@dataclass(frozen=True)
class Policy:
    max_restarts: int
    node_counts: Sequence[int]  # the numbers of nodes that fit the job's layout and global batch, in rising order

    def nodes_to_use(self, available: int) -> int:
        """Returns how many of the `available` nodes the job can use, or 0 if they are too few."""
        return max((count for count in self.node_counts if count <= available), default=0)


@dataclass(frozen=True)
class RestartingJob:
    """What one node's launcher is asked to run."""

    policy: Policy
    nproc: int
    node_rank: int
    endpoint: str | None  # None in a job of one node
    dump_folder: str
    record: RunRecord  # the record of a launch that fails before its ranks have written one
    init_timeout_s: float
    train_timeout_s: float
    refusal: Failure | None = None  # why this node cannot run the job; it only stays to tell the others


class Member(BaseModel):
    """One node's launcher."""

    id: str  # a node that is started again gets a new one
    host: str
    address: str
    port: int  # where it answers probes
    node_rank: int  # as the user gave it; the launch numbers its nodes in this order
    nproc: int


class LaunchEnd(BaseModel):
    """How a launch ended."""

    launch: str
    failure: Failure | None  # None if it reached the last step
    step: int = 0  # the step that was under way, or 0 before the first
    is_planned: bool = False  # it saved and stopped in order to take a node back


class Fault(BaseModel):
    kind: FailureKind
    step: int
    nodes: list[str]  # the ids of those at fault


class LaunchPlan(BaseModel):
    """The next launch, and all that the job remembers. Every launcher keeps a copy, so it outlives any node."""

    number: int = 0
    job: str = ""  # the id of the job's first launch
    launch: str = ""  # empty if there is none, because the job has ended or has too few nodes
    made_at: str = ""
    nodes: list[Member] = []
    store_port: int = 0  # of the launch's store, on its first node
    restarts: int = 0
    faults: list[Fault] = []
    wanted_above: int = 0  # if the job stopped to take a node back: how many nodes it had then
    futile_stops: int = 0  # how many such stops in a row gained no node
    cause: Failure | None = None  # why the launch before this one ended
    left_out: list[str] = []  # the ids of the nodes that must leave the job now
    has_ended: bool = False
    verdict: Failure | None = None  # why the job has ended, if not at its last step


class NodeReport(BaseModel):
    """What one launcher knows before a launch."""

    member: Member
    plan: LaunchPlan  # the last that it has seen
    outcome: LaunchEnd | None = None
    store_port: int = 0
    unreachable: list[str] = []
    signal: int | None = None  # it was told to stop
    refusal: Failure | None = None  # it cannot run the job


def next_plan(reports: Sequence[NodeReport], policy: Policy) -> LaunchPlan:
    """Returns the plan that follows from the reports of all launchers that are alive."""
    last = newest_plan(reports)
    kept = last.model_dump(include={"job", "restarts", "faults", "wanted_above", "futile_stops"})
    plan = LaunchPlan(number=last.number + 1, made_at=now(), **kept)
    if refusal := _refusal(reports):
        return ended(plan, refusal)
    connected = _connected(reports)
    usable = [report for report in connected if report.signal is None]
    signal = next((report.signal for report in reports if report.signal), None)
    outcome = next((one.outcome for one in reports if one.outcome and one.outcome.launch == last.launch), None)
    if outcome is not None:
        if outcome.failure is None:
            return ended(plan, None)
        plan.cause = _cause(outcome.failure, last, {report.member.id for report in connected})
        if outcome.is_planned:
            plan.wanted_above = len(last.nodes)
        elif not (signal and plan.cause.kind == "interrupted"):
            plan.faults.append(Fault(kind=plan.cause.kind, step=outcome.step, nodes=_at_fault(plan.cause, last)))
            del plan.faults[:-REMEMBERED_FAULTS]
            others = [report for report in usable if report.member.id not in plan.faults[-1].nodes]
            can_leave_out = len(others) < len(usable) and policy.nodes_to_use(len(others)) > 0
            if verdict := reason_to_give_up(plan.cause, plan, policy, can_leave_out):
                return ended(plan, verdict)
            plan.restarts += 1
            if can_leave_out and (suspects := _suspects(plan.faults)):
                plan.left_out = suspects
                usable = [report for report in usable if report.member.id not in suspects]
    count = policy.nodes_to_use(len(usable))
    if count == 0:
        return ended(plan, stopped_by(signal)) if signal else plan
    if plan.wanted_above:
        plan.futile_stops, plan.wanted_above = (0 if count > plan.wanted_above else plan.futile_stops + 1), 0
    plan.launch = new_run_id()
    plan.job = plan.job or plan.launch
    plan.nodes, plan.store_port = [report.member for report in usable[:count]], usable[0].store_port
    return plan


def newest_plan(reports: Sequence[NodeReport]) -> LaunchPlan:
    return max((report.plan for report in reports), key=lambda plan: plan.number)


def ended(plan: LaunchPlan, verdict: Failure | None) -> LaunchPlan:
    return plan.model_copy(update={"has_ended": True, "verdict": verdict, "launch": "", "nodes": []})


def is_final(failure: Failure, restarts: int, policy: Policy) -> bool:
    """Whether a failure ends the job, whichever nodes are left."""
    return failure.kind in _NEVER_RETRIED or restarts >= policy.max_restarts


def reason_to_give_up(failure: Failure, plan: LaunchPlan, policy: Policy, can_leave_out: bool) -> Failure | None:
    """Returns the job's verdict if `failure` is not retried. It is the last of `plan.faults`."""
    if failure.kind in _NEVER_RETRIED:
        return failure
    if is_final(failure, plan.restarts, policy):
        return _noting(failure, f"no restart is left of --max-restarts {policy.max_restarts}")
    if failure.kind == "corruption":  # that hardware must not compute another step
        return None if can_leave_out else failure
    repeats = _repeats(plan.faults)
    if len(repeats) < _tries(repeats[-1]):
        return None
    if can_leave_out and all(fault.nodes == repeats[-1].nodes for fault in repeats):
        return None  # it may be that node's fault, so the others try once without it
    place = f"at step {repeats[-1].step}" if repeats[-1].step else "before the first step"
    return _noting(failure, f"not restarted, because {len(repeats)} launches in a row failed {place}")


def _noting(failure: Failure, note: str) -> Failure:
    return replace(failure, cause=f"{failure.cause} ({note})")


def _repeats(faults: Sequence[Fault]) -> list[Fault]:
    """Returns the last fault, and those just before it of the same kind and step. A step never causes a lost node."""
    repeats = [faults[-1]]
    for fault in reversed(faults[:-1]):
        if fault.kind in ("node_lost", "interrupted") or (fault.kind, fault.step) != (repeats[0].kind, repeats[0].step):
            break
        repeats.insert(0, fault)
    return repeats


def _tries(fault: Fault) -> int:
    return 3 if fault.step == 0 and fault.kind in _OFTEN_TRANSIENT else 2


def _suspects(faults: Sequence[Fault]) -> list[str]:
    """Returns the nodes of the last fault that keep failing, or that have computed wrong values."""
    last = faults[-1]
    if last.kind == "corruption" or len(_repeats(faults)) >= _tries(last):
        return last.nodes
    strikes = Counter(node for fault in faults for node in fault.nodes)
    return [node for node in last.nodes if strikes[node] >= STRIKES]


def _at_fault(failure: Failure, plan: LaunchPlan) -> list[str]:
    return list(dict.fromkeys(plan.nodes[rank // plan.nodes[0].nproc].id for rank in failure.ranks))


def _cause(seen: Failure, last: LaunchPlan, connected: set[str]) -> Failure:
    """Blames the nodes that are gone or cut off. The ranks see only symptoms, and a cut-off one blames the others."""
    lost = [index for index, member in enumerate(last.nodes) if member.id not in connected]
    return node_lost(last, lost) if lost and seen.kind not in ("interrupted", *_NEVER_RETRIED) else seen


def node_lost(plan: LaunchPlan, indexes: Sequence[int]) -> Failure:
    """Returns the failure of a launch whose nodes with these numbers do not answer."""
    nproc = plan.nodes[0].nproc
    names = join_limited([f"node {index} ({plan.nodes[index].host})" for index in indexes], 8, ", ")
    return Failure(
        "node_lost",
        f"{names} died, froze or was cut off",
        "check that node and the network",
        [index * nproc + local_rank for index in indexes for local_rank in range(nproc)],
        [plan.nodes[index].host for index in indexes],
    )


def _connected(reports: Sequence[NodeReport]) -> list[NodeReport]:
    """Drops the node with the most broken links, until all nodes that are left reach each other."""
    left = {one.member.id: one for one in sorted(reports, key=lambda one: (one.member.node_rank, one.member.id))}
    broken = {frozenset((own, other)) for own, one in left.items() for other in one.unreachable if other in left}
    while broken:
        counts = Counter(node for link in broken for node in link)
        worst = max(reversed(left), key=lambda node: counts[node])
        del left[worst]
        broken = {link for link in broken if worst not in link}
    return list(left.values())


def _refusal(reports: Sequence[NodeReport]) -> Failure | None:
    if refusal := next((report.refusal for report in reports if report.refusal), None):
        return refusal
    hosts = {report.member.nproc: report.member.host for report in reports}
    if len(hosts) == 1:
        return None
    found = " and ".join(f"{nproc} on {host}" for nproc, host in sorted(hosts.items()))
    return Failure("bad_input", f"the nodes start different numbers of ranks: {found}", "give all the same --nproc")
