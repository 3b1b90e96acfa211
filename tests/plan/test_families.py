"""The planner on models whose layers differ, with latent attention, sinks, shared experts or biased experts.

`test_memory.py` tracks the tensors of such jobs.
"""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scripts.planner_tables import family_errors
from scripts.planner_tables import job_of as recorded_job
from scripts.stand_in_families import launches
from tests.bench.records import titan_json
from tests.parallel.watch import Traffic, Watch
from tests.plan.cases import deepseek, gpt_oss, job_of, settings, small_settings
from titan.models.decoder import Decoder
from titan.parallel.activation_checkpoint import apply_activation_checkpointing
from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.plan.memory import rank_memory
from titan.plan.predict import predict
from titan.plan.ranges import memory_range
from titan.plan.tp_collectives import block_collectives
from titan.plan.weights import stored_weights
from titan.runtime.world import join_world
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.train.build import build_trainer
from titan.tune.candidates import TunedJob, find_candidates
from titan.workloads.decoder import DecoderWorkload

H100 = describe_cluster("h100", ManualSpecs())
CPU = describe_cluster("cpu", ManualSpecs(peak_tflops=1, memory_gib=8, memory_gb_per_s=1e12))


@pytest.mark.parametrize("checkpointing", [{}, {"mode": "full"}, {"option": "op"}, {"option": "2"}], ids=str)
@pytest.mark.parametrize("model", [gpt_oss(), deepseek(), deepseek(q_rank=0)], ids=["gpt_oss", "v3", "v2_lite"])
def test_matmul_time_is_that_of_the_flops_that_pytorch_counts(model, checkpointing):
    job = job_of(None, 1, small_settings(model | settings(chunks=0, **checkpointing)))
    model = Decoder(job.shape, attention_backend="flash")
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    model.build_position_tables(range(64), torch.device("cpu"))
    workload = DecoderWorkload(job.config, job.shape, "flash", layout=job.layout)
    regions = [(index, one) for index, block in workload.blocks(model).items() for one in workload.regions(block)]
    apply_activation_checkpointing(regions, job.shape.n_layers, job.config.activation_checkpoint)
    workload.configure_experts(model, False, None)
    tokens = torch.zeros(2, 64, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
    counted = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    assert predict(job, CPU).seconds.matmul * CPU.matmul_flops_per_s * CPU.constants.matmul == pytest.approx(counted)


@pytest.mark.parametrize(
    ("preset", "case", "parameters"),
    [
        ("gpt_oss_20b", {}, 20_914_757_184),
        ("gpt_oss_120b", settings(pp=4, ep=2), 116_829_156_672),
        ("deepseek_v3_16b", settings(ep=1), 15_706_484_224),
        ("deepseek_v3_671b", settings(pp=32, ep=8, local=32), 671_026_404_352),
    ],
)
def test_the_ranks_hold_the_published_parameters(preset, case, parameters):
    pp = case.get("parallelism.pipeline_parallel_degree", 1)
    job = job_of(preset, 8 * pp, case)
    assert 8 * stored_weights(job, job.stages).trained == parameters


@pytest.mark.parametrize("checkpointing", [{}, {"mode": "full"}, {"option": "op"}], ids=str)
@pytest.mark.parametrize("model", [gpt_oss(), deepseek(), deepseek(q_rank=0)], ids=["gpt_oss", "v3", "v2_lite"])
def test_tensor_parallel_collectives_are_those_that_a_real_pass_makes(model, checkpointing):
    job = job_of(None, 2, small_settings(model | settings(tp=2, ep=2, whole_vocabulary=True, **checkpointing)))
    world = join_world("cpu", 60, simulated_size=2)
    try:
        trainer = build_trainer(job.config, world)
        with Watch() as watch:
            trainer.backward(next(trainer.loader))
        trainer.loader.close()
    finally:
        world.close()
    planned = Traffic()
    for block, ac_kind, count in job.count_layers(range(job.shape.n_layers)):
        for one in itertools.chain(*block_collectives(block, ac_kind)):
            planned.add("tensor", one.kind, one.bytes, count)
    assert planned.table().items() <= watch.traffic.table().items()


def test_every_job_on_the_stand_in_gpu_fits_with_a_fused_kernel_and_is_predicted():
    found = family_errors()
    assert [(row["name"], row["settings"]) for row, *_ in found] == [
        (one["name"], one["settings"]) for one in launches()
    ]
    for row, tensors, reserved in found:
        assert row["reserved_bytes"] < H100.usable_bytes(row["ranks"]) and row["attention_backend"] != "math"
        prediction = predict(recorded_job(row), H100)
        most, least = (prediction.peak_memory_bytes / end - 1 for end in memory_range(prediction))
        assert abs(tensors) < 0.05 and least < reserved < most, row["name"]
    # This job's buffers of routed tokens take 3 GiB each, and the allocator reserves one more than it has in use.
    [fragmented] = (row for row, _, reserved in found if reserved < -0.04)
    assert fragmented["name"] == "deepseek_v3_16b, 2 layers, sequence 131,072"


def test_a_stage_of_dense_layers_holds_no_experts_and_is_not_taken_for_the_others():
    job = job_of("deepseek_v3_671b", 256, settings(pp=32, ep=8, local=32))
    weights = [rank_memory(job, rank).parts["weights"] for rank in range(32)]
    assert job.stages[0].layers.stop <= 3 and weights[0] < weights[15] / 10
    assert {weights[rank] for rank in job.pipeline_ranks} == set(weights)


def test_only_the_windowed_layers_attention_gets_cheaper():
    def seconds(pattern):
        return predict(
            job_of("gpt_oss_20b", 8, {"model.window_pattern": pattern, **settings(mode="none")}), H100
        ).seconds

    windowed, full, mixed = (seconds(pattern).attention for pattern in ("S", "F", "SF"))
    assert mixed == pytest.approx((windowed + full) / 2) and windowed < full / 5


def test_dense_layers_have_no_all_to_all_and_shared_experts_hide_a_part_of_the_others():
    def seconds(cluster, **model):
        case = {f"model.{key}": value for key, value in model.items()} | settings(mode="none")
        return predict(job_of("deepseek_v3_16b", 8, case), cluster).seconds.expert_parallel

    instant = replace(H100, matmul_flops_per_s=1e30, memory_bytes_per_s=1e30)
    assert seconds(instant, n_dense_layers=14) == pytest.approx(seconds(instant) / 2)
    assert seconds(instant, n_shared_experts=0) == pytest.approx(seconds(instant))
    assert seconds(H100) < seconds(H100, n_shared_experts=0)


def test_a_kernel_that_pads_the_values_costs_memory_and_time():
    flash, auto, cudnn = (
        predict(job_of("deepseek_v3_16b", 8, settings(backend=backend)), H100) for backend in ("flash", "auto", "cudnn")
    )
    assert flash.peak_memory_bytes == auto.peak_memory_bytes > cudnn.peak_memory_bytes
    assert flash.seconds.attention > auto.seconds.attention == cudnn.seconds.attention


def test_a_cpu_pads_the_values_only_where_it_takes_pytorchs_kernel():
    def peak(width, more):
        job = {"model.name": "deepseek_v3", "model.v_head_dim": width, "job.device": "cpu", "training.seq_len": 1024}
        return rank_memory(job_of("debug_model", 1, job | more), 0).tensors

    assert peak(16, {}) < peak(32, {}) < peak(48, {})
    assert peak(32, {"model.document_masking": True}) > peak(48, {"model.document_masking": True})


@pytest.mark.parametrize("preset", ["gpt_oss_20b", "deepseek_v3_16b"])
def test_plan_and_tune_search_the_layouts(preset, capsys):
    words = ["plan", f"--config={preset}", "--model.n_layers=3", "--gpus=2", "--device=h100"]
    code, plan = titan_json(capsys, *words, "--training.global_batch_size=2", "--top=2")
    assert code == 0 and len(plan["candidates"]) == 2
    config = load_config(preset, settings(layers=3, ep=2, batch=2, local=1))
    found = find_candidates(TunedJob(config, flavor_shape(config.model), 2, "cuda"), 1, H100, Path(), 1)
    assert not found.unplanned and all(one.predicted_speed for one in (found.current, *found.challengers))
