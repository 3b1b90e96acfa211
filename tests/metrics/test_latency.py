"""The latency of single batches, from a clock that the tests move to the analysis commands."""

from dataclasses import replace

import pytest
import torch

from tests.bench.records import titan, titan_json, write_runs
from tests.metrics.test_meter import RANK, aggregator, window
from titan.metrics.meter import PROFILED, STEADY, WARMUP, Meter


def timed(times_batches):
    """Work only takes time once the device is awaited, as on a GPU."""
    now, queued, one = [0.0], [], torch.ones(())

    def synchronize():
        while queued:
            now[0] += queued.pop()

    meter, total = Meter(synchronize, lambda value: [value], lambda: now[0], times_batches), aggregator(1)
    for step, (kind, seconds) in enumerate([(WARMUP, 900), (PROFILED, 900), *((STEADY, n) for n in range(1, 22))]):
        meter.begin_step(kind)
        queued.append(seconds)
        meter.end_step(one, one, one, 32)
        now[0] += 100  # logging, say
        if step % 11 == 0:
            with meter.aside("validation"):
                for _ in meter.evaluating(queued.append(s) for s in ([900, 1, 2] if step == 0 else [3])):
                    now[0] += 100
            total.add(meter.close_window(step, 0.1, RANK.memory), 0)
    return {key: value for key, value in total.summary().items() if "latency" in key}


def test_each_batch_is_timed_to_the_end_of_its_work_and_warm_up_is_left_out():
    assert timed(True) == {
        "train_latency_median_s": 11,
        "train_latency_p95_s": 20,
        "train_latency_batches": 21,
        "eval_latency_median_s": 2.5,
        "eval_latency_p95_s": 3,
        "eval_latency_batches": 4,
    }
    assert timed(False) == {}


def test_a_batch_takes_as_long_as_its_slowest_rank():
    ranks = (replace(RANK, latencies_s={"train": times}) for times in ([1, 5], [3, 2]))
    assert window(*ranks).latencies_s("train") == [3, 5]


def write_timed(folder, eval_latencies):
    for seconds in eval_latencies:
        figures = {"train_latency_batches": 40, "train_latency_median_s": 0.1, "train_latency_p95_s": 0.125}
        figures |= {"eval_latency_median_s": seconds}
        write_runs(folder, [100], **{f"summary__{key}": value for key, value in figures.items()})
    return folder


def test_compare_history_and_report_see_evaluation_slow_down(tmp_path, capsys):
    before, after = ([base * (1 + n / 1000) for n in range(8)] for base in (0.02, 0.03))
    code, result = titan_json(
        capsys, "compare", write_timed(tmp_path / "a", before), write_timed(tmp_path / "b", after)
    )
    verdicts = {name: one["verdict"] for name, one in result["metrics"].items() if "latency" in name}
    assert code == 1 and verdicts == {"train_latency_median_s": "same", "eval_latency_median_s": "worse"}
    (change,) = titan_json(capsys, "history", tmp_path)[1]["metrics"]["eval_latency_median_s"]["changes"]
    assert (change["index"], change["ratio"]) == (8, pytest.approx(1.5))
    assert titan(capsys, "report", tmp_path / "a", "--out", tmp_path / "report.md")[0] == 0
    assert "| Training median | Training p95 | Evaluation median |" in (tmp_path / "report.md").read_text()
