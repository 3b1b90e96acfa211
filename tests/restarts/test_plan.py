"""What a job does after each kind of failure. No process runs here."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from titan.runtime.restarts.decide import next_plan
from titan.runtime.restarts.plan import LaunchEnd, LaunchPlan, Member, NodeReport, Policy
from titan.spec.failure import Failure, stopped_by


class Job:
    """Nodes a, b, c and so on, with two ranks each."""

    def __init__(self, names="abcd", counts=(2, 3, 4), max_restarts=20):
        self.policy, self.plan = Policy(max_restarts, counts), LaunchPlan()
        self.after(None, alive=names)

    @property
    def nodes(self):
        return "".join(member.id for member in self.plan.nodes)

    def after(self, failure, step=0, alive=None, is_planned=False, first_step=None, **own):
        """Ends the launch. `own` has, by node, the fields that only its report has."""
        first_step = step if first_step is None else first_step
        outcome = LaunchEnd(
            launch=self.plan.launch, failure=failure, step=step, first_step=first_step, is_planned=is_planned
        )
        reports = [
            NodeReport(
                member=Member(id=name, host=f"host-{name}", address="", port=0, node_rank=ord(name), nproc=2),
                plan=self.plan,
                outcome=outcome if self.plan.launch else None,
                store_port=ord(name),
            ).model_copy(update=own.get(name, {}))
            for name in reversed(alive or self.nodes)
        ]
        self.plan = LaunchPlan.model_validate_json(next_plan(reports, self.policy).model_dump_json())
        return self.plan


def died(rank, kind="rank_died"):
    return Failure(kind, f"rank {rank} died", ranks=[rank])


def test_a_crash_restarts_on_the_same_nodes_until_no_restart_is_left():
    job = Job(max_restarts=2)
    first = job.plan.launch
    assert [job.after(died(2 * n), 10 * n + 1).restarts for n in range(2)] == [1, 2]
    assert (job.nodes, job.plan.job) == ("abcd", first) and job.plan.launch != first
    verdict = job.after(died(7), 30).verdict
    assert (verdict.kind, verdict.ranks, job.plan.launch) == ("rank_died", [7], "")
    assert "no restart is left of --max-restarts 2" in verdict.message


def test_the_last_step_ends_the_job_well():
    plan = Job().after(None)
    assert plan.has_ended and plan.verdict is None


@pytest.mark.parametrize("kind", ["bad_input", "loss_spike"])
def test_a_failure_that_another_try_cannot_mend_is_not_retried(kind):
    assert Job().after(Failure(kind, "why"), 5).verdict == Failure(kind, "why")


@pytest.mark.parametrize(
    ("kind", "step", "launches"), [("not_finite", 7, 2), ("error", 7, 2), ("out_of_memory", 0, 2), ("rank_died", 0, 3)]
)
def test_a_failure_that_repeats_at_a_step_ends_the_job(kind, step, launches):
    job = Job(counts=[4])
    assert [job.after(died(1, kind), step).has_ended for _ in range(launches)] == [False] * (launches - 1) + [True]
    assert f"{launches} launches in a row failed" in job.plan.verdict.message


def test_a_repeat_on_one_node_gets_one_more_try_without_that_node():
    job = Job()
    job.after(died(2), 7)
    assert (list(job.after(died(3), 7).left_out), job.nodes) == (["b"], "acd")
    assert job.after(died(2), 7).has_ended


def test_a_node_that_keeps_failing_is_left_out_only_if_the_job_can_go_on_without_it():
    for counts, nodes in (((3, 4), "bcd"), ((4,), "abcd")):
        job = Job(counts=counts)
        for step, rank in enumerate([0, 5, 1, 0], 1):
            assert job.nodes == "abcd"
            job.after(died(rank), step)
        assert job.nodes == nodes


def test_hardware_that_computes_wrong_values_never_trains_again():
    assert list(Job().after(died(4, "corruption"), 9, alive="acd").left_out) == ["c"]
    assert Job(counts=[4]).after(died(4, "corruption"), 9).verdict.kind == "corruption"


def test_a_lost_first_node_is_blamed_whatever_the_ranks_saw():
    job = Job(max_restarts=1)
    for _ in range(3):  # at one step, which is no reason to give up
        lost = job.plan.nodes[0].host
        plan = job.after(died(5, "hang"), 7, alive=job.nodes[1:])
        assert (plan.cause.kind, plan.cause.ranks, plan.cause.hosts) == ("node_lost", [0, 1], [lost])
        assert not plan.has_ended
    assert (plan.launch, plan.restarts) == ("", 1)  # one node is too few, so it waits, and only that uses a restart
    plan = job.after(None, alive="de")
    assert (job.nodes, plan.store_port, plan.restarts) == ("de", ord("d"), 1)


def test_a_node_that_does_not_fit_the_batch_stands_by():
    job = Job(counts=[2, 4])
    job.after(died(0), 3, alive="abd")
    assert job.nodes == "ab"


def test_a_new_node_learns_the_jobs_history_and_taking_it_in_is_no_restart():
    job = Job("abc")
    job.after(died(0), 3)
    plan = job.after(stopped_by(10), alive="abcd", is_planned=True, d={"plan": LaunchPlan(), "outcome": None})
    assert (job.nodes, plan.restarts, plan.futile_stops) == ("abcd", 1, 0)
    assert job.after(stopped_by(10), is_planned=True).futile_stops == 1


def test_a_signal_takes_one_node_out_and_stops_a_job_that_needs_it():
    job = Job(counts=[3, 4])
    assert (job.after(stopped_by(15), 5, b={"signal": 15}).restarts, job.nodes) == (0, "acd")
    assert job.after(stopped_by(15), 9, a={"signal": 15}).verdict.exit_code == 143


def test_a_node_that_cannot_start_ends_a_new_job_but_not_a_running_one():
    refusal = Failure("bad_input", "node 1 cannot start")
    odd = Member(id="d", host="host-d", address="", port=0, node_rank=0, nproc=1)
    for own in ({"refusal": refusal}, {"member": odd}):
        job = Job()
        job.plan = LaunchPlan()
        assert job.after(None, alive="abcd", d=own).verdict.exit_code == 2
        job = Job("abc")
        assert list(job.after(stopped_by(10), 5, alive="abcd", is_planned=True, d=own).left_out) == ["d"]
        assert job.nodes == "abc"


def test_a_newcomer_that_the_ranks_refuse_is_sent_away_at_no_cost():
    job = Job("abc", max_restarts=0)
    job.after(stopped_by(10), 5, alive="abcd", is_planned=True)
    disagreement = Failure("bad_input", "the ranks disagree")
    assert (job.after(disagreement).left_out, job.nodes) == ({"d": disagreement}, "abc")


def test_input_that_has_been_trained_on_is_only_out_of_reach():
    job, gone = Job(), Failure("bad_input", "no such file")
    job.after(died(0), 5)
    assert (job.after(gone, b={"missing_files": gone}).left_out, job.nodes) == ({"b": gone}, "acd")
    on_all = {name: {"missing_files": gone} for name in "acd"}
    assert [job.after(gone, **on_all).has_ended for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(("kind", "launches"), [("error", 3), ("rank_died", 5)])
def test_a_job_that_never_reaches_its_next_checkpoint_ends(kind, launches):
    job = Job(counts=[4])
    ends = [job.after(died(0, kind), 50 + number, first_step=11).has_ended for number in range(launches)]
    assert ends == [False] * (launches - 1) + [True] and "without saving a checkpoint" in job.plan.verdict.message


@given(st.sets(st.sampled_from(list(combinations("abcde", 2)))), st.sampled_from("abcde"))
def test_the_chosen_nodes_all_reach_each_other_and_one_cut_node_costs_only_itself(broken, cut):
    job = Job("abcde", counts=range(1, 6))
    job.after(died(0), **{name: {"unreachable": [b for a, b in broken if a == name]} for name in "abcde"})
    assert job.nodes and not broken & set(combinations(job.nodes, 2))
    job, others = Job("abcde", counts=range(1, 6)), "abcde".replace(cut, "")
    job.after(died(0), **{name: {"unreachable": list(others if name == cut else cut)} for name in "abcde"})
    assert job.nodes == others and job.plan.cause.hosts == [f"host-{cut}"]
