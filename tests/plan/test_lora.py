"""The planner under LoRA. `cases.py` has the jobs whose memory is tracked."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.bench.records import titan, titan_json
from tests.plan.cases import WITH_EXPERTS, fake_peak, job_of, predicted_peak, settings, small_settings
from tests.tiny import TINY, flags
from titan.models.decoder import Decoder
from titan.models.lora import add_adapters
from titan.parallel.activation_checkpoint import Region, apply_activation_checkpointing
from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.plan.predict import predict
from titan.plan.ranges import speed_range
from titan.plan.saving import Reliability
from titan.preflight import fit
from titan.spec.errors import DoesNotFit
from titan.spec.hardware import GIB
from titan.spec.load import load_config
from titan.spec.model import flavor_shape

H100 = describe_cluster("h100", ManualSpecs())
# Llama 3.1 8B, and the adapters of rank 16 on all its linear layers, as PEFT counts them.
BASE, ADAPTERS = 8_030_261_248, 41_943_040
OFFLINE = ["--config=lora_8b", "--checkpoint.initial_load_path=", "--gpus=1", "--device=h100"]


@pytest.mark.parametrize(
    "case",
    [{}, {"chunks": 2}, {"targets": ("q_proj", "v_proj")}, {"mode": "full"}, {"option": "op"}, {"option": "pointwise"}],
)
def test_matmul_time_is_that_of_the_flops_that_pytorch_counts(case):
    job = job_of(None, 1, small_settings(settings(**{"rank": 8, "layers": 2, "chunks": 0} | case)))
    model = Decoder(job.shape, loss_chunks=job.loss.chunks, attention_backend="flash")
    add_adapters(model, job.shape, job.lora)
    model.embeddings_need_grad = True  # as in a compiled job
    model.build_position_tables(range(64), torch.device("cpu"))
    regions = enumerate(map(Region, model.layers.values()))
    apply_activation_checkpointing(regions, job.shape.n_layers, job.config.activation_checkpoint, lora_rank=8)
    tokens = torch.zeros(2, 64, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
    cpu = describe_cluster("cpu", ManualSpecs(peak_tflops=1, memory_gib=8, memory_gb_per_s=1e12))
    flops = predict(job, cpu).seconds.matmul * cpu.matmul_flops_per_s * cpu.constants.matmul
    assert flops == pytest.approx(counter.get_flop_counts()["Global"][torch.ops.aten.mm])


def test_only_the_adapters_have_gradients_moments_and_a_share_of_a_checkpoint():
    one = predict(job_of("lora_8b", 1, {}), H100)
    assert (one.memory.parts["weights"], one.memory.parts["optimizer"]) == (2 * BASE + 4 * ADAPTERS, 8 * ADAPTERS)
    assert Reliability().advice(one).save_s == pytest.approx(12 * ADAPTERS / 1e9)


def test_replicas_exchange_only_the_adapters_gradients():
    full, lora = (
        predict(job_of("lora_8b", 8, settings(replicas=8, rank=rank)), H100).seconds.data_parallel for rank in (0, 16)
    )
    assert lora < 0.05 * full


def test_mfu_counts_no_weight_gradients_of_the_base(capsys):
    found = titan_json(capsys, "plan", *OFFLINE)[1]
    assert (found["parameters"], found["trained_parameters"]) == (BASE + ADAPTERS, ADAPTERS)
    best = found["candidates"][0]
    matmul_weights, attention = BASE - 128_256 * 4096, 12 * 32 * 4096 * 8192
    flops = best["mfu"] * 989e12 / best["tokens_per_s_per_device"]
    assert flops == pytest.approx(4 * matmul_weights + 6 * ADAPTERS + attention, rel=0.002)
    assert "with LoRA has checked" in best["range_basis"]


def test_the_search_gives_the_trainers_reason_against_float8(capsys):
    code, _, err = titan(capsys, "plan", *OFFLINE, "--model.converters=float8")
    assert code == 2 and "does not work with model.converters=float8" in err


@pytest.mark.slow
def test_an_adapter_brings_its_rank_to_the_plan(tmp_path, capsys):
    job = TINY | {"checkpoint.enable": True, "job.dump_folder": tmp_path / "run", "training.steps": 1}
    assert titan(capsys, "train", *flags(job), "--lora.rank=4", "--lora.targets=q_proj")[0] == 0
    assert titan(capsys, "export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0
    job = TINY | {"job.device": "cuda", "lora.initial_load_path": tmp_path / "adapter"}
    found = titan_json(capsys, "plan", *flags(job), "--gpus=1", "--device=h100", "--as-is")[1]
    assert found["trained_parameters"] == 2 * 4 * (64 + 64)


@pytest.mark.parametrize(("gib", "fits"), [(15, False), (16, True)])
def test_the_check_before_a_launch_counts_a_frozen_base(monkeypatch, gib, fits):
    monkeypatch.setattr(fit, "visible_gpus", lambda _: fit.Gpus(1, gib * GIB))
    config = load_config("lora_8b")
    if fits:
        fit.check_fit(config, flavor_shape(config.model), 1, 1)
        return
    with pytest.raises(DoesNotFit, match=rf"at least {(2 * BASE + 16 * ADAPTERS) / GIB:.1f} GiB"):
        fit.check_fit(config, flavor_shape(config.model), 1, 1)


@pytest.mark.parametrize(
    ("preset", "ranks", "case", "published"),
    [("lora_8b", 1, {"dropout": 0.1}, 12_473), ("lora_70b", 8, {"cp": 1, "mode": "full"}, 1_092)],
)
def test_the_range_contains_nvidias_published_runs(preset, ranks, case, published):
    """They are from docs/performance-summary.mdx in NVIDIA-NeMo/Automodel, and no constant is fitted to them."""
    slow, fast = speed_range(predict(job_of(preset, ranks, settings(seq=4096, local=2, batch=32, **case)), H100))
    assert slow <= published <= fast


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("preset", "ranks", "case"),
    [
        ("llama_8b", 1, settings(mode="full")),
        ("llama_8b", 8, settings(tp=2, option="op")),
        ("qwen3_30b_a3b", 8, settings(balanced=True, mode="none", targets=WITH_EXPERTS)),
    ],
)
def test_a_short_compiled_model_of_real_width_peaks_within_5_percent_on_fake_tensors(preset, ranks, case):
    case = case | settings(rank=16, layers=6)
    assert predicted_peak(preset, ranks, case) == pytest.approx(fake_peak(preset, ranks, case), rel=0.05)
