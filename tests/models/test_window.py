"""A sliding window gives what a mask over all scores gives, with less work."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask
from torch.testing import assert_close

from titan.kernels import masks
from titan.kernels.attention import CausalAttention
from titan.spec.families import FLAVORS
from titan.spec.shapes import attended_keys
from titan.workloads.counting import PassCounter

CPU = torch.device("cpu")


def visible(seq, window, documents=None):
    near = torch.tensor([[0 <= query - key < window for key in range(seq)] for query in range(seq)])
    return near if documents is None else near & (documents[:, None, :, None] == documents[:, None, None, :])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 150), st.integers(1, 140), st.booleans(), st.sampled_from(["flash", "math"]))
def test_results_and_gradients_are_those_of_masked_scores(seq, window, in_documents, backend):
    torch.manual_seed(seq)
    q, k, v = inputs = [torch.randn(2, seq, heads, 4, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    documents = (torch.rand(2, seq) < 0.05).cumsum(1) + 1 if in_documents else None
    out = CausalAttention(backend)(q, k, v, masks.attention_mask(documents, window, seq, CPU))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) / 2
    shares = scores.masked_fill(~visible(seq, window, documents), -torch.inf).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", shares, v.repeat_interleave(2, 2))
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (out, expected)))


def test_the_work_grows_with_the_window_and_not_with_the_square_of_the_sequence():
    x = torch.zeros(1, 4096, 1, 8)
    with PassCounter(4096) as counter:
        CausalAttention("flash")(x, x, x, masks.attention_mask(None, 256, 4096, CPU))
    assert 0 < counter.attention / (4 * 8) <= 1.25 * 4096 * 256


@pytest.mark.parametrize("documents", [None, torch.arange(1024)[None] // 700])
def test_the_mask_for_a_gpu_has_the_same_keys_and_leaves_out_distant_blocks(documents, monkeypatch):
    monkeypatch.setattr(masks, "compiled", lambda function: function)
    mask = masks.block_mask(documents, 100, 1024, CPU)
    assert create_mask(mask.mask_mod, 1, 1, 1024, 1024, "cpu").eq(visible(1024, 100, documents)).all()
    assert mask.to_dense().sum() == 8 + 7


@pytest.mark.parametrize("window", [64, 500, 1000, 5000])
def test_causal_flops_follow_the_keys_that_are_seen(window):
    assert attended_keys(1000, window, causal=True) == pytest.approx(
        visible(1000, window).sum().item() / 1000, abs=0.501
    )


def test_mistrals_flops_stop_growing_at_its_window():
    shape = FLAVORS["mistral"]["7B-v0.1"]
    assert shape.flops_per_token(32768) == shape.flops_per_token(4096) == 6 * shape.matmul_weights + 12 * 32 * 4096**2
