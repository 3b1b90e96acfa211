"""The clock and the arithmetic on it, with a clock that the tests move."""

from dataclasses import replace

import pytest
import torch

from tests.tiny import tiny_config
from titan.metrics.aggregator import Aggregator
from titan.metrics.ceiling import Peak, find_peak
from titan.metrics.console import ConsoleSink, summary_lines
from titan.metrics.environment import describe_environment
from titan.metrics.memory import Memory
from titan.metrics.meter import STEADY, WARMUP, Meter, RankWindow, Window
from titan.metrics.sinks import tagged
from titan.spec.families import FLAVORS
from titan.spec.layout import Layout, resolve_layout
from titan.spec.model import flavor_shape

GIB, CPU = 2**30, torch.device("cpu")
SHAPE = flavor_shape(tiny_config().model)
RANK = RankWindow({STEADY: 1.0}, 0.0, None, 2.0, 1.0, 32, Memory(GIB, 80 * GIB))


def window(*ranks):
    return Window(1, {STEADY: 1}, 1.0, 0.1, list(ranks))


def aggregator(ranks, rows=8, seq_len=32):
    return Aggregator(SHAPE, Layout(1, 1, ranks, 1, 1, 1, rows, seq_len), Peak(1e9, "user"), float8=False)


@pytest.mark.parametrize("window_ends", [(5,), (1, 2, 3, 4, 5), (3, 5)])
def test_warm_up_and_saves_stay_out_of_the_steady_rate(window_ends):
    now, one = [0.0], torch.ones(())
    meter, total = Meter(lambda: None, lambda value: [value], lambda: now[0]), aggregator(1, rows=1, seq_len=100)
    for step, seconds in enumerate([10, 1, 1, 1, 1], 1):
        meter.begin_step(WARMUP if step == 1 else STEADY)
        now[0] += seconds
        meter.end_step(one, one, one, 100)
        if step == 3:
            with meter.aside("save"):
                now[0] += 5
        if step in window_ends:
            total.add(meter.close_window(step, 0.1, RANK.memory), 100 * step)
    summary = total.summary()
    assert (summary["tokens_per_s_per_device"], summary["end_to_end_tokens_per_s_per_device"]) == (100, 500 / 19)
    assert summary["excluded_s"] == {"save": 5, "warmup": 10}


def test_the_device_is_awaited_only_when_a_window_ends_and_its_queued_work_is_counted():
    now, queued, waits, one = [0.0], [], [], torch.ones(())

    def synchronize():
        waits.append(len(queued))
        while queued:
            now[0] += queued.pop()

    meter = Meter(synchronize, lambda value: [value], lambda: now[0])
    for _ in range(10):
        meter.begin_step(STEADY)
        queued.append(2.0)
        meter.end_step(one, one, one, 32)
    assert meter.close_window(10, 0.1, RANK.memory).step_time_s == 2
    assert waits == [0, 10]


def test_warm_up_alone_gives_no_speed_rather_than_zero():
    total = aggregator(1)
    total.add(Window(1, {WARMUP: 1}, 1.0, 0.1, [replace(RANK, seconds={WARMUP: 3.0})]), 256)
    assert total.summary()["tokens_per_s_per_device"] is None
    assert "run more steps" in summary_lines(total.summary())[-1]


@pytest.mark.parametrize("degree", ["data_parallel_shard", "tensor_parallel", "context_parallel", "pipeline_parallel"])
def test_every_layout_counts_each_token_once(degree):
    config = tiny_config({f"parallelism.{degree}_degree": 2, "training.global_batch_size": 8})
    row = Aggregator(SHAPE, resolve_layout(config, 2), Peak(1e9, "user"), float8=False).add(window(RANK, RANK), 256)
    assert row["tokens_per_s_per_device"] == 128
    assert (row["mfu"], row["mfu_causal"]) == pytest.approx((128 * 589_824 / 1e9, 128 * 565_248 / 1e9))


def test_the_job_has_the_slowest_ranks_time_the_fullest_ranks_memory_and_every_tokens_loss():
    first = replace(RANK, loss_total=4.0, tokens=1, memory=Memory(10 * GIB, 80 * GIB))
    second = replace(RANK, loss_total=6.0, tokens=3, memory=Memory(30 * GIB, 80 * GIB), seconds={STEADY: 2.0})
    no_head = replace(RANK, loss_total=0.0, tokens=0)
    total = aggregator(3)
    row = total.add(window(first, second, no_head), 256)
    assert (row["loss"], row["max_loss"], row["step_time_s"]) == (2.5, 4.0, 2.0)
    assert (total.summary()["peak_memory_bytes"], total.summary()["peak_memory_rank"]) == (30 * GIB, 1)
    assert (tagged(row)["loss_metrics/global_avg_loss"], tagged(row)["memory/max_resident(GiB)"]) == (2.5, 30)


def test_float8_mfu_is_given_against_both_peaks_each_labelled():
    total = Aggregator(
        FLAVORS["llama3"]["8B"], Layout(1, 1, 1, 1, 1, 1, 1, 8192), Peak(989e12, "table", 1979e12), float8=True
    )
    total.add(window(replace(RANK, seconds={STEADY: 8192 / 14_451}, attention_span=8192)), 8192)
    text = "\n".join(summary_lines(total.summary()))
    assert "(causal 75.2%) of the datasheet's bfloat16 peak" in text
    assert "(causal 37.6%) of the float8 peak" in text


def test_a_device_without_a_datasheet_gets_a_measured_ceiling_that_says_so():
    assert find_peak(CPU, torch.float32, None, lambda peak: [peak]).source == "measured"
    assert find_peak(CPU, torch.float32, 2.0, lambda peak: [peak]) == Peak(2e12, "user")


@pytest.mark.parametrize(("flops", "waited", "disturbed"), [(1e9, False, False), (1e9, True, True), (1e7, False, True)])
def test_a_disturbed_or_beaten_ceiling_gives_no_mfu(capsys, flops, waited, disturbed):
    total = Aggregator(SHAPE, Layout(1, 1, 1, 1, 1, 1, 8, 32), Peak(flops, "measured", None, waited), float8=False)
    ConsoleSink(1, color=False).write(row := total.add(window(RANK), 256))
    summary = total.summary()
    assert ("mfu" in row) == ("MFU" in capsys.readouterr().out) == (summary["mfu"] is not None) != disturbed
    assert summary["peak_disturbed"] == ("no MFU" in "".join(summary_lines(summary))) == disturbed


def test_the_environment_holds_tuning_variables_and_no_secret(monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "NCCL_AUTH_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    environment = describe_environment(CPU)
    assert environment["variables"]["NCCL_ALGO"] == "Ring"
    assert "hunter2" not in str(environment)
