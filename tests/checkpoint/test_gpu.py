"""Saving and resuming in bfloat16: the debug model on a GPU, and a tiny one on a CPU."""

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.jobs import assert_identical, curve, saved_tensors, train
from titan.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

DEBUG_SHAPE = {f"model.{key}": None for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "vocab_size")}
EXACT = {
    "debug.deterministic": True,
    "training.attention_backend": "math",
    "training.mixed_precision_param": "bfloat16",
}


@pytest.fixture
def on_device(device):
    return EXACT | {"job.device": device} | (DEBUG_SHAPE if device == "cuda" else {})


@pytest.fixture(autouse=True)
def leave_determinism_off():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("mode", "offload"), [("async", False), ("async_with_pinned_mem", False), ("async_with_pinned_mem", True)]
)
def test_resuming_from_an_async_checkpoint_changes_no_bit(tmp_path, device, on_device, mode, offload):
    if device == "cpu":  # it has no pinned memory, and nowhere to offload to
        mode, offload = "async", False
    options = on_device | {"training.enable_cpu_offload": offload}
    straight = train(tmp_path / "straight", options)
    train(tmp_path / "parts", options, {"checkpoint.async_mode": mode})
    for step in (3, 6):
        assert_identical(saved_tensors(tmp_path / "parts", step), saved_tensors(tmp_path / "straight", step))
    resumed = train(tmp_path / "parts", options, {"checkpoint.load_step": 6})
    assert curve(resumed) == {step: curve(straight)[step] for step in (7, 8, 9)}
    assert_identical(saved_tensors(tmp_path / "parts", 9, ""), saved_tensors(tmp_path / "straight", 9, ""))
    assert f"random.0.{device}" in saved_tensors(tmp_path / "parts", 9, "random.")


def test_a_run_moves_between_cpu_and_gpu_and_through_an_export(tmp_path, on_device):
    exact = on_device | {"training.mixed_precision_param": "float32", "optimizer.lr": 1e-3}
    on_cpu = {"job.device": "cpu"}
    straight = train(tmp_path / "straight", exact, on_cpu)
    moves = ((on_cpu, 3), ({}, 6), (on_cpu, 9))
    records = [train(tmp_path / "moved", exact, device, {"training.steps": stop}) for device, stop in moves]
    assert curve(*records) == pytest.approx(curve(straight), abs=1e-4, rel=0)

    assert main(["export", str(tmp_path / "moved"), str(tmp_path / "out")]) == 0
    frozen = {"checkpoint.initial_load_path": str(tmp_path / "out"), "optimizer.lr": 0, "training.steps": 1}
    train(tmp_path / "again", on_device, frozen)
    weights = saved_tensors(tmp_path / "again", 1, "model.")
    assert_identical(weights, saved_tensors(tmp_path / "moved", 9, "model."))
    assert_identical(weights["model.output.weight"], load_file(tmp_path / "out/model.safetensors")["lm_head.weight"])
