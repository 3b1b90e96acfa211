"""The presets and the sweeps for GPUs, against the planner."""

import re

import pytest

from titan.bench.sweep import load_sweep
from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.plan.job import describe_job
from titan.plan.predict import predict
from titan.plan.search import TIE, Search
from titan.spec.check import check_job
from titan.spec.errors import ConfigError
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.spec.toml import presets_folder

H100 = describe_cluster("h100", ManualSpecs())
DENSE = [
    *presets_folder().glob("llama*.toml"),
    *presets_folder().glob("lora_*b.toml"),
    presets_folder() / "qwen3_8b.toml",
    presets_folder() / "mlperf_llama_8b.toml",
]
# Sequences a step on the stated GPUs. Tuning a preset must not change what it trains.
GLOBAL_BATCHES = {
    "llama_1b": 64, "llama_3b": 64, "llama_8b": 8, "llama_8b_c4": 8, "llama_8b_32k": 2, "llama_8b_128k": 1,
    "llama2_13b": 16, "llama_70b": 64, "llama_405b": 128, "qwen3_8b": 8, "mlperf_llama_8b": 32,
    "lora_8b": 8, "lora_70b": 8,
}  # fmt: skip


def as_it_is(config, gpus):
    return predict(describe_job(config, flavor_shape(config.model), gpus, gpu=True), H100)


@pytest.mark.parametrize("path", sorted(DENSE), ids=lambda path: path.stem)
def test_a_preset_fits_its_stated_gpus_and_is_the_planners_best_there(path):
    gpus = int(re.match(r"# For (\d+) (?:or more )?GPUs? of 80 GB", path.read_text())[1])
    config = load_config(path)
    own, best = as_it_is(config, gpus), Search(config, flavor_shape(config.model), H100, gpus).best(1)[0]
    assert own.fits
    assert own.job.layout.global_batch_size == best.prediction.job.layout.global_batch_size == GLOBAL_BATCHES[path.stem]
    assert own.step_time_s <= TIE * best.prediction.step_time_s, best.settings


@pytest.mark.parametrize(
    ("preset", "gpus", "batch", "load"),
    [
        ("qwen3_30b_a3b", 8, 512, 3), ("mixtral_8x7b", 16, 256, 2), ("gpt_oss_20b", 8, 256, 2),
        ("gpt_oss_120b", 64, 512, 3), ("deepseek_v3_16b", 8, 256, 3), ("deepseek_v3_671b", 256, 512, 3),
    ],
)  # fmt: skip
def test_a_moe_preset_has_memory_to_spare_for_unbalanced_routing(preset, gpus, batch, load):
    config = load_config(preset)
    assert as_it_is(config, gpus).job.layout.global_batch_size == batch
    active = flavor_shape(config.model).n_active_experts
    assert as_it_is(load_config(preset, {"model.n_active_experts": load * active}), gpus).fits


@pytest.mark.parametrize("gpus", [64, 72, 1024])
def test_the_70b_preset_takes_a_sequence_a_gpu_unless_the_batch_is_set(gpus):
    assert check_job(load_config("llama_70b"), gpus).global_batch_size == gpus
    assert check_job(load_config("llama_70b", {"training.global_batch_size": gpus // 2}), gpus).accumulation == 1


def test_the_3b_presets_local_batch_shrinks_only_where_it_must():
    sizes = [check_job(load_config("llama_3b"), gpus).local_batch_size for gpus in (1, 2, 4, 8, 32, 64)]
    assert sizes == [1, 2, 4, 4, 2, 1]
    assert all(as_it_is(load_config("llama_3b"), gpus).fits for gpus in (1, 2, 4))
    assert check_job(load_config("llama_3b", {"training.local_batch_size": 4}), 2).local_batch_size == 4
    with pytest.raises(ConfigError, match="not a multiple"):
        check_job(load_config("llama_3b", {"training.shrink_local_batch": False}), 64)


@pytest.mark.parametrize("sweep", ["float8_3b", "one_gpu", "nvidia_8b", "levers_8gpu"])
def test_every_case_of_a_gpu_sweep_fits(sweep):
    for case in load_sweep(sweep, {}, {})[1]:
        assert as_it_is(case.job.check(), case.job.nproc).fits, case.name


def test_the_nvidia_sweep_does_the_published_work():
    jobs = [as_it_is(case.job.check(), case.job.nproc).job for case in load_sweep("nvidia_8b", {}, {})[1]]
    for job in jobs:
        assert (job.layout.world_size, job.layout.seq_len, job.layout.global_batch_size) == (8, 8192, 128)
        assert job.shape.parameters == 8_030_261_248 and job.sizes.dtype_bytes == 2
    assert [len(job.blocks[0].float8) for job in jobs] == [0, 7]


@pytest.mark.parametrize(
    ("sweep", "gpus", "batch", "parameters"),
    [
        ("nvidia_qwen3_30b", 8, 512, 30_532_122_624),
        ("nvidia_gpt_oss_20b", 8, 256, 20_914_757_184),
        ("nvidia_gpt_oss_120b", 64, 512, 116_829_156_672),
        ("nvidia_deepseek_v3", 256, 512, 671_026_404_352),
        ("nvidia_deepseek_v3_1024gpu", 1024, 8192, 671_026_404_352),
    ],
)
def test_an_nvidia_moe_sweep_does_the_published_work_and_fits(sweep, gpus, batch, parameters):
    for case in load_sweep(sweep, {}, {})[1]:
        one = as_it_is(case.job.check(), case.job.nproc * case.job.nodes)
        job = one.job
        assert (job.layout.world_size, job.layout.seq_len, job.layout.global_batch_size) == (gpus, 4096, batch)
        assert job.shape.parameters == parameters and job.config.debug.moe_force_load_balance and one.fits
