"""Decides what a job does after a launch: on which nodes it goes on, or why it stops. No torch, and no I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from titan.runtime.restarts.plan import NEVER_RETRIED, Fault, LaunchEnd, LaunchPlan, NodeReport, Policy
from titan.spec.failure import Failure, stopped_by
from titan.spec.lists import join_limited
from titan.spec.record import new_run_id, now

_STRIKES, _REMEMBERED_FAULTS = 3, 5  # a node is left out once it is at fault in 3 of the job's last 5 failures
_FROM_OUTSIDE = ("node_lost", "interrupted")  # no step and no setting causes these
_OFTEN_BY_CHANCE = ("rank_died", "hang")
_CARRIED = {"job", "restarts", "nproc", "proven", "faults", "wanted_above", "futile_stops"}


def next_plan(reports: Sequence[NodeReport], policy: Policy) -> LaunchPlan:
    """Returns the plan that follows from the reports of all launchers that are alive."""
    last = newest_plan(reports)
    plan = LaunchPlan(number=last.number + 1, made_at=now(), **last.model_dump(include=_CARRIED))
    outcome = next((one.outcome for one in reports if one.outcome and one.outcome.launch == last.launch), None)
    if outcome is not None and outcome.failure is None:
        return _ended(plan, None)
    if outcome is not None and outcome.first_step:
        plan.proven = [member.id for member in last.nodes]
    refusals = _refusals(reports, plan.nproc or reports[0].member.nproc)
    if refusals and not plan.job:
        return _ended(plan, next(iter(refusals.values())))
    plan.left_out = refusals
    connected = _connected(reports)
    plan.contacts = [report.member for report in connected[:3]]
    connected_ids = {report.member.id for report in connected}
    plan.cut_off = [report.member.id for report in reports if report.member.id not in connected_ids]
    signal = next((report.signal for report in reports if report.signal), None)
    usable = [report for report in connected if report.signal is None and report.member.id not in refusals]
    lacking = {report.member.id: report.missing_files for report in usable if report.missing_files}
    if policy.nodes_to_use(len(usable) - len(lacking)):  # otherwise all try again
        plan.left_out |= lacking
    if outcome is not None and outcome.failure is not None:
        lost = [index for index, member in enumerate(last.nodes) if member.id not in connected_ids]
        plan.cause = _cause(outcome.failure, last, lost)
        if outcome.is_planned:
            plan.wanted_above = len(last.nodes)
        elif not (signal and plan.cause.kind == "interrupted"):
            candidates = {report.member.id for report in usable} - plan.left_out.keys()
            if verdict := _judge(plan, plan.cause, outcome, last, candidates, policy):
                return _ended(plan, verdict)
    usable = [report for report in usable if report.member.id not in plan.left_out]
    count = policy.nodes_to_use(len(usable))
    if count == 0:
        return _ended(plan, stopped_by(signal)) if signal else plan
    if plan.wanted_above:
        plan.futile_stops, plan.wanted_above = (0 if count > plan.wanted_above else plan.futile_stops + 1), 0
    plan.launch, plan.nproc = new_run_id(), usable[0].member.nproc
    plan.job = plan.job or plan.launch
    plan.nodes, plan.store_port = [report.member for report in usable[:count]], usable[0].store_port
    return plan


def newest_plan(reports: Sequence[NodeReport]) -> LaunchPlan:
    return max((report.plan for report in reports), key=lambda plan: plan.number)


def _ended(plan: LaunchPlan, verdict: Failure | None) -> LaunchPlan:
    return plan.model_copy(update={"has_ended": True, "verdict": verdict, "launch": "", "nodes": []})


def is_final(outcome: LaunchEnd, plan: LaunchPlan) -> bool:
    """Whether another try cannot mend a launch's failure.

    Input that an earlier launch has trained on is not bad. It is out of reach, as when a mount is lost.
    """
    assert outcome.failure is not None
    is_out_of_reach = outcome.failure.kind == "bad_input" and bool(plan.proven) and not outcome.first_step
    return outcome.failure.kind in NEVER_RETRIED and not is_out_of_reach


def out_of_restarts(failure: Failure, plan: LaunchPlan, policy: Policy) -> Failure | None:
    """Returns the job's verdict if it has used all its restarts."""
    if plan.restarts < policy.max_restarts:
        return None
    return _noting(failure, f"no restart is left of --max-restarts {policy.max_restarts}")


def _judge(
    plan: LaunchPlan, failure: Failure, outcome: LaunchEnd, last: LaunchPlan, usable: set[str], policy: Policy
) -> Failure | None:
    """Enters the failure of the `last` launch into `plan`. Returns the job's verdict if it is not retried."""
    if is_final(outcome, plan):
        return failure
    members = [member.id for member in last.nodes]
    if failure.kind == "bad_input":
        newcomers = [node for node in members if node not in plan.proven]
        if plan.left_out.keys() & members:
            return None  # the nodes that lack their files have said so
        if 0 < len(newcomers) < len(members):  # the others have trained with the same settings
            plan.left_out = dict.fromkeys(newcomers, failure) | plan.left_out
            return None
    blamed = list(dict.fromkeys(members[rank // last.nproc] for rank in failure.ranks))
    plan.faults.append(Fault(kind=failure.kind, step=outcome.step, first_step=outcome.first_step, nodes=blamed))
    del plan.faults[:-_REMEMBERED_FAULTS]
    can_do_without = bool(blamed) and policy.nodes_to_use(len(usable - set(blamed))) > 0
    # Going on without a lost node is a change of size, as taking one back is, and uses no restart.
    if not (failure.kind == "node_lost" and can_do_without and usable.isdisjoint(blamed) and policy.is_elastic):
        if verdict := out_of_restarts(failure, plan, policy):
            return verdict
        plan.restarts += 1
    repeats, note = _repeats(plan.faults)
    is_one_nodes_fault = all(fault.nodes == blamed for fault in repeats)
    if failure.kind == "corruption" and not can_do_without:  # that hardware must not compute another step
        return failure
    if repeats and not (can_do_without and is_one_nodes_fault):
        return _noting(failure, f"not restarted, because {len(repeats)} launches in a row failed {note}")
    strikes = Counter(node for fault in plan.faults for node in fault.nodes)
    suspects = [node for node in blamed if repeats or failure.kind == "corruption" or strikes[node] >= _STRIKES]
    if can_do_without:
        cause = f"it keeps failing, or has computed wrong values: {failure.cause}"
        plan.left_out |= dict.fromkeys(suspects, replace(failure, cause=cause, remedy="test it with `titan qualify`"))
    return None


def _repeats(faults: Sequence[Fault]) -> tuple[list[Fault], str]:
    """Returns the last faults if they are too alike to be chance, and words for what they share. Otherwise none."""
    last, alike = faults[-1], list[Fault]()
    for fault in reversed(faults):
        if fault.kind != last.kind or fault.kind in _FROM_OUTSIDE:
            break
        alike.append(fault)
    is_chancy = last.kind in _OFTEN_BY_CHANCE
    tries = 3 if last.step == 0 and (is_chancy or last.kind in ("error", "bad_input")) else 2
    if [fault.step for fault in alike[:tries]] == [last.step] * tries:
        return alike[:tries], f"at step {last.step}" if last.step else "before the first step"
    tries = _REMEMBERED_FAULTS if is_chancy else 3  # as when every save by the clock fails
    if [fault.first_step for fault in alike[:tries]] == [last.first_step] * tries:
        return alike[:tries], "without saving a checkpoint"
    return [], ""


def _noting(failure: Failure, note: str) -> Failure:
    return replace(failure, cause=f"{failure.cause} ({note})")


def _cause(seen: Failure, last: LaunchPlan, lost: Sequence[int]) -> Failure:
    """Blames the nodes that are gone or cut off. The ranks see only symptoms, and a cut-off one blames the others."""
    is_no_symptom = seen.kind in ("interrupted", "corruption", *NEVER_RETRIED)
    return node_lost(last, lost) if lost and not is_no_symptom else seen


def node_lost(plan: LaunchPlan, indexes: Sequence[int]) -> Failure:
    """Returns the failure of a launch whose nodes with these numbers do not answer."""
    names = join_limited([f"node {index} ({plan.nodes[index].host})" for index in indexes], 8, ", ")
    return Failure(
        "node_lost",
        f"{names} died, froze or was cut off",
        "check that node and the network",
        [index * plan.nproc + local_rank for index in indexes for local_rank in range(plan.nproc)],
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


def _refusals(reports: Sequence[NodeReport], nproc: int) -> dict[str, Failure]:
    """Returns the nodes that cannot run the job, by id, with the reason."""
    found = {report.member.id: report.refusal for report in reports if report.refusal}
    for member in (report.member for report in reports if report.member.nproc != nproc):
        cause = f"{member.host} starts {member.nproc} ranks, and another node {nproc}"
        found.setdefault(member.id, Failure("bad_input", cause, "give all nodes the same --nproc", hosts=[member.host]))
    return found
