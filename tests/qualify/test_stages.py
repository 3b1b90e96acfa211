"""How the stages judge training launches. The launches are scripted here."""

import pytest

from tests.qualify.clusters import ranks_of
from titan.qualify.agent import LaunchOutcome
from titan.qualify.jobs import whole_job
from titan.qualify.judge.checks import check_measures
from titan.qualify.judge.limits import Criteria
from titan.qualify.stages import QualifyPlan, Stages
from titan.qualify.thresholds import load_thresholds
from titan.spec.failure import Failure
from titan.spec.record import RunRecord


class ScriptedAgent:
    """`script(record, rank_count, attempt)` changes a healthy launch's record, and may return each node's failure."""

    def __init__(self, out, script):
        self.out, self.script, self.counts = out, script, []

    def launch(self, command):
        count = command.nproc * command.nodes
        self.counts.append(count)
        window = {"steady": True, "tokens_per_s_per_device": 1000 - 25 * count}
        summary = {"steps": 20, "steady_steps": 18, "stragglers": []}
        record = RunRecord(status="ok", environment={"world_size": count}, summary=summary, windows=[window] * 9)
        failures = self.script(record, count, self.counts.count(count))
        record.write(self.out / command.folder / "runs" / record.id / "run.json")
        return LaunchOutcome(failures or {}, [], {})


def train(tmp_path, script, nproc=2):
    """Runs the training stage on two nodes. Returns its checks, and the rank count of each launch."""
    agent, thresholds = ScriptedAgent(tmp_path, script), load_thresholds(None, "", gpu=True)
    plan = QualifyPlan(whole_job(None, {}, nproc, 2, gpu=True), Criteria(thresholds), "cuda", 1, ["training"], 0, 60)
    stages = Stages(agent, plan, "launches", ranks_of(2, nproc))
    stages.training()
    results = [one for found in stages.results.values() for one in found]
    checks = stages.checks | {one.name: one for one in check_measures(results, thresholds, stages.hosts)}
    return checks, agent.counts


def failing(failure, rank_count, attempts=2):
    """Returns a script in which the first launches on that many ranks fail."""
    return lambda record, count, attempt: record.fail(failure) if count == rank_count and attempt <= attempts else None


def test_every_rank_of_a_slow_node_is_named(tmp_path):
    def script(record, count, _attempt):
        record.summary["stragglers"] = [{"rank": rank, "ratio": 3} for rank in range(2, count)]

    checks, counts = train(tmp_path, script)
    assert (checks["stragglers"].ranks, checks["stragglers"].hosts, counts) == ([2, 3], ["node1"], [1, 2, 4, 4])


def test_scaling_starts_at_the_fewest_ranks_that_hold_the_job(tmp_path):
    checks, _ = train(tmp_path, failing(Failure("out_of_memory", "no room"), rank_count=1))
    assert (checks["training"].verdict, round(checks["scaling"].value, 3)) == ("pass", round(100 * 900 / 950, 3))
    assert "too large for 1" in checks["training"].message


def test_a_wrong_bit_in_training_fails_without_a_second_try(tmp_path):
    def script(record, count, attempt):
        if (count, attempt) == (4, 1):
            mismatch = {"rank": 3, "host": "node1", "work": "matmul", "how": "differed"}
            record.summary["corruption"] = {"step": 5, "mismatches": [mismatch]}
            record.fail(Failure("corruption", "silent corruption", ranks=[3]))

    checks, counts = train(tmp_path, script)
    assert (checks["corruption"].verdict, checks["corruption"].ranks, counts) == ("fail", [3], [1, 2, 4])


@pytest.mark.parametrize(("crashes", "verdict"), [(1, "undecided"), (2, "fail")])
def test_one_crash_is_undecided_and_two_fail(tmp_path, crashes, verdict):
    check = train(tmp_path, failing(Failure("error", "lost", ranks=[2]), 4, crashes))[0]["training"]
    assert (check.verdict, check.ranks or check.suspects) == (verdict, [2])


def test_a_hang_of_more_than_eight_ranks_names_them_all_and_their_host(tmp_path):
    hang = Failure("hang", "the job hung", ranks=range(16, 32), hosts=["node1"])
    check = train(tmp_path, failing(hang, rank_count=32), nproc=16)[0]["training"]
    assert (check.verdict, check.ranks, check.hosts) == ("fail", list(range(16, 32)), ["node1"])


@pytest.mark.parametrize(
    ("kind", "verdict"), [("not_finite", "undecided"), ("bad_input", "undecided"), ("error", "fail")]
)
def test_the_kind_of_a_failure_decides_whether_the_cluster_is_blamed_and_not_its_text(tmp_path, kind, verdict):
    failure = Failure(kind, "out of memory, and the loss became NaN")
    assert train(tmp_path, failing(failure, rank_count=4))[0]["training"].verdict == verdict


def test_a_lost_node_that_knows_which_of_its_ranks_died_is_believed(tmp_path):
    def script(record, count, _attempt):
        if count == 4:
            record.fail(Failure("node_lost", "node1 stopped answering", ranks=[2, 3], hosts=["node1"]))
            return {0: record.failure, 1: Failure("rank_died", "killed", ranks=[3], hosts=["node1"])}

    assert train(tmp_path, script)[0]["training"].ranks == [3]
