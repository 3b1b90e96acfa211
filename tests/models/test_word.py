"""The word models against their formulas, written out in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from titan.models.word import WordModel, initial_std
from titan.spec.load import load_config
from titan.spec.model import model_shape
from titan.spec.shapes import WordShape

SHAPES = [
    WordShape("word_transformer", 9, 2, 3, 14, 23),
    WordShape("word_transformer", 8, 1, 2, 8, 23, tie_embeddings=True),
    WordShape("word_lstm", 10, 3, vocab_size=23),
]
SEQ = 6


def lstm_layer(w, x, _shape):
    hidden = cell = torch.zeros_like(x[:, 0])
    outputs = []
    for word in x.unbind(1):
        i, f, g, o = (word @ w["weight_ih"].T + hidden @ w["weight_hh"].T + w["bias_ih"] + w["bias_hh"]).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        outputs.append(hidden := o.sigmoid() * cell.tanh())
    return torch.stack(outputs, 1)


def encoder_layer(w, x, shape):
    def linear(name, x):
        return x @ w[f"{name}weight"].T + w[f"{name}bias"]

    def norm(name, x):
        return F.layer_norm(x, [shape.dim], w[f"{name}.weight"], w[f"{name}.bias"])

    q, k, v = (t.unflatten(2, (shape.n_heads, -1)).transpose(1, 2) for t in linear("self_attn.in_proj_", x).chunk(3, 2))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + torch.full((SEQ, SEQ), -math.inf).triu(1)
    x = norm("norm1", x + linear("self_attn.out_proj.", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))
    return norm("norm2", x + linear("linear2.", linear("linear1.", x).relu()))


def written_out(model, tokens, labels):
    shape, embedding = model.shape, model.tok_embeddings.weight
    x = embedding[tokens]
    if shape.name == "word_transformer":
        waves = [
            [(math.sin, math.cos)[c % 2](p / 10_000 ** (c // 2 * 2 / shape.dim)) for c in range(shape.dim)]
            for p in range(SEQ)
        ]
        x = x * shape.dim**0.5 + torch.tensor(waves, dtype=torch.float64)
    for layer in model.layers:
        x = (lstm_layer if shape.name == "word_lstm" else encoder_layer)(dict(layer.named_parameters()), x, shape)
    logits = x @ (embedding if shape.tie_embeddings else model.output.weight).T
    return -logits.log_softmax(2).gather(2, labels[..., None]).sum()


def random_model(shape):
    torch.manual_seed(0)
    model = WordModel(shape).double().eval()
    model.build_position_tables(range(SEQ), torch.device("cpu"), torch.float64)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model, *torch.randint(shape.vocab_size, (2, 3, SEQ))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_loss_and_every_gradient_follow_the_formulas(shape):
    model, tokens, labels = random_model(shape)
    ours, expected = model(tokens, labels), written_out(model, tokens, labels)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, expected)))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_counts_are_those_of_the_model(shape):
    model, tokens, labels = random_model(shape)
    assert shape.parameters == sum(weight.numel() for weight in model.parameters())
    with FlopCounterMode(display=False) as counter:
        written_out(model, tokens, labels)
    assert shape.flops_per_token(SEQ) * tokens.numel() == 3 * counter.get_total_flops()


@pytest.mark.parametrize("name", ["word_transformer", "word_lstm"])
def test_a_preset_has_the_usual_settings(name):
    config = load_config(name)
    shape, training = model_shape(config.model), config.training
    assert (shape.dim, shape.n_layers, training.seq_len, training.local_batch_size, shape.dropout) == (
        200,
        2,
        35,
        20,
        0.2,
    )


def test_the_layers_start_as_widely_spread_as_pytorchs_own():
    torch.manual_seed(0)
    stock = {
        WordShape("word_transformer", n_heads=2, ffn_dim=400): torch.nn.TransformerEncoderLayer(200, 2, 400),
        WordShape("word_lstm"): torch.nn.LSTMCell(200, 200),
    }
    for shape, layer in stock.items():
        for name, weight in layer.named_parameters():
            if weight.ndim == 2:
                assert initial_std(shape, f"layers.0.{name}") == pytest.approx(weight.std().item(), rel=0.02), name
