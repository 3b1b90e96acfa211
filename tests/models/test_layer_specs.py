"""A decoder whose layers differ from each other, against `transformers`."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint.reference import random_model, under_our_names
from titan.models.decoder import Decoder
from titan.spec.shapes import DecoderShape
from titan.workloads.counting import count_pass

TOKENS, LABELS = torch.randint(256, (2, 3, 32), generator=torch.Generator().manual_seed(1))
QWEN3 = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 256, "head_dim": 16}
QWEN3 |= {"rope_theta": 300.0, "norm_eps": 1e-6, "qk_norm": True}


@dataclass(frozen=True)
class DenseThenMoE(DecoderShape):
    def layer_spec(self, index):
        spec = super().layer_spec(index)
        return spec if index else replace(spec, n_experts=0, n_active_experts=0, ffn_dim=24)


@dataclass(frozen=True)
class FullThenWindowed(DecoderShape):
    def layer_spec(self, index):
        return replace(super().layer_spec(index), sliding_window=5 if index else 0)


MIXED_MOE = DenseThenMoE(**QWEN3, ffn_dim=16, n_experts=6, n_active_experts=3)


@pytest.mark.parametrize(
    ("shape", "variant", "changes"),
    [
        (MIXED_MOE, "qwen3_moe", {"mlp_only_layers": [0]}),
        (FullThenWindowed(**QWEN3, ffn_dim=24), "qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ],
)  # fmt: skip
def test_each_layer_follows_its_own_spec(shape, variant, changes):
    theirs, ours = random_model(variant, **changes), Decoder(shape)
    ours.load_state_dict(under_our_names(theirs))
    ours.build_position_tables(range(32), torch.device("cpu"))
    loss = ours(TOKENS, LABELS)
    expected = F.cross_entropy(theirs(TOKENS).logits.flatten(0, 1), LABELS.flatten(), reduction="sum")
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert shape.parameters == theirs.num_parameters()
    for name, gradient in under_our_names(theirs, lambda weight: weight.grad).items():
        assert (ours.get_parameter(name).grad - gradient).norm() / gradient.norm() < 1e-5, name


def test_flops_and_routing_statistics_count_each_layer_as_what_it_is():
    model = Decoder(MIXED_MOE)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    model.build_position_tables(range(32), torch.device("cpu"))
    counter = count_pass(model, 256, 32, torch.device("cpu"))
    assert counter.fixed + counter.attention == 32 * MIXED_MOE.flops_per_token(32)
    assert model.routing_statistics.take()[:, 1:].sum(1).tolist() == [32 * 3]
