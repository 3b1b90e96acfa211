"""What the stages make of training launches, which are scripted here."""

from tests.qualify.clusters import ranks_of
from titan.bench.qualify.crew import Endings
from titan.bench.qualify.jobs import whole_job
from titan.bench.qualify.stages import Stages
from titan.results.acceptance.checks import check_measures
from titan.results.acceptance.standing import Standard
from titan.spec.marks import load_marks
from titan.spec.record import RunRecord


class ScriptedCrew:
    def __init__(self, out, script):
        self.out, self.script, self.counts = out, script, []

    def launch(self, order):
        self.counts.append(count := order.nproc * order.nodes)
        window = {"steady": True, "tokens_per_s_per_device": 1000 - 25 * count}
        summary = {"steps": 20, "steady_steps": 18, "stragglers": []}
        record = RunRecord(status="ok", environment={"world_size": count}, summary=summary, windows=[window] * 9)
        self.script(record, count, self.counts.count(count))
        record.write(self.out / order.folder / "runs" / record.id / "run.json")
        return Endings({}, False, [], {})


def trained(tmp_path, script):
    """The checks of two nodes of two ranks, and the rank count of each launch."""
    crew, standard = ScriptedCrew(tmp_path, script), Standard(load_marks(None, "", gpu=True))
    stages = Stages(crew, "launches", whole_job(None, {}, 2, 2, gpu=True), "cuda", "1", standard, ranks_of(2, 2))
    stages.training()
    standings = [one for found in stages.standings.values() for one in found]
    return stages.checks | {
        one.name: one for one in check_measures(standings, standard.marks, stages.hosts)
    }, crew.counts


def test_every_rank_of_a_slow_node_is_named(tmp_path):
    def script(record, count, _attempt):
        record.summary["stragglers"] = [{"rank": rank, "ratio": 3} for rank in range(2, count)]

    checks, counts = trained(tmp_path, script)
    assert (checks["stragglers"].ranks, checks["stragglers"].hosts, counts) == ([2, 3], ["node1"], [1, 2, 4, 4])


def test_scaling_starts_at_the_fewest_ranks_that_hold_the_job(tmp_path):
    checks, _ = trained(tmp_path, lambda record, count, _: count == 1 and record.finish("oom", "no memory"))
    assert (checks["training"].verdict, round(checks["scaling"].value, 3)) == ("pass", round(100 * 900 / 950, 3))
    assert "too large for 1" in checks["training"].message


def test_a_wrong_bit_in_training_fails_without_a_second_try(tmp_path):
    def script(record, count, attempt):
        if (count, attempt) == (4, 1):
            mismatch = {"rank": 3, "host": "node1", "work": "matmul", "how": "differed"}
            record.summary["corruption"] = {"step": 5, "mismatches": [mismatch]}
            record.finish("failed", "silent corruption")

    checks, counts = trained(tmp_path, script)
    assert (checks["corruption"].verdict, checks["corruption"].ranks, counts) == ("fail", [3], [1, 2, 4])


def test_one_crash_is_undecided_and_two_fail(tmp_path):
    for crashes, verdict in ((1, "undecided"), (2, "fail")):

        def script(record, count, attempt, crashes=crashes):
            if count == 4 and attempt <= crashes:
                record.finish("failed", "rank 2 failed: RuntimeError: lost")

        check = trained(tmp_path / verdict, script)[0]["training"]
        assert (check.verdict, check.ranks or check.suspects) == (verdict, [2])
