"""Each family's loss and gradients against `transformers`, from a folder that it saved."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.checkpoint.reference import VARIANTS, random_model, under_our_names
from titan.checkpoint.tensors import Piece
from titan.models.decoder import Decoder
from titan.workloads.hf.config import read_hf_shape
from titan.workloads.hf.weights import load_hf_weights

TOKENS, LABELS = torch.randint(256, (2, 3, 32), generator=torch.Generator().manual_seed(1))


def loaded(theirs, folder, backend="flash", **changes):
    theirs.save_pretrained(folder)
    shape = replace(read_hf_shape(folder / "config.json", "it")[0], **changes)
    ours = Decoder(shape, attention_backend=backend)
    load_hf_weights(str(folder), shape, {name: Piece.of(weight.data) for name, weight in ours.named_parameters()})
    ours.build_position_tables(range(32), torch.device("cpu"))
    return ours


def summed(logits):
    return F.cross_entropy(logits.flatten(0, 1), LABELS.flatten(), reduction="sum")


def gradient_errors(ours, theirs):
    expected = under_our_names(theirs, lambda weight: weight.grad)
    assert expected.keys() == dict(ours.named_parameters()).keys()
    return {
        name: float((weight.grad - expected[name]).norm() / expected[name].norm())
        for name, weight in ours.named_parameters()
    }


@pytest.mark.parametrize("backend", ["flash", "math"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_and_every_gradient_are_those_of_transformers(tmp_path, variant, backend):
    theirs = random_model(variant)
    ours = loaded(theirs, tmp_path, backend, moe_aux_loss_weight=0.0)
    loss, expected = ours(TOKENS, LABELS), summed(theirs(TOKENS).logits)
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert max(gradient_errors(ours, theirs).values()) < 1e-5


@pytest.mark.parametrize("variant", ["qwen3_moe", "qwen3_moe-raw-window", "mixtral"])
def test_the_auxiliary_loss_is_that_of_transformers_for_each_layer_and_sequence(tmp_path, variant):
    theirs = random_model(variant, router_aux_loss_coef=0.7)
    ours, config = loaded(theirs, tmp_path), theirs.config
    loss, output = ours(TOKENS, LABELS), theirs(TOKENS, output_router_logits=True)
    balances = torch.stack(
        [
            load_balancing_loss_func((sequence,), config.num_local_experts, config.num_experts_per_tok)
            for layer in output.router_logits
            for sequence in layer.chunk(len(TOKENS))
        ]
    ).view(2, -1)
    language = summed(output.logits)
    (loss + language + 0.7 * TOKENS.numel() * balances.mean()).backward()
    assert loss.item() == pytest.approx(language.item(), rel=1e-6)
    totals = ours.routing_statistics.take()
    assert (totals[:, 0] / totals[:, 1:].sum(1)).tolist() == pytest.approx(balances.mean(1).tolist(), rel=1e-6)
    assert max(gradient_errors(ours, theirs).values()) < 1e-5

    theirs.zero_grad()
    summed(theirs(TOKENS).logits).backward()
    assert gradient_errors(ours, theirs)["layers.1.feed_forward.router.weight"] > 0.1
