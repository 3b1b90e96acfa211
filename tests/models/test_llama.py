import re
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from titan.kernels import onednn
from titan.models.decoder import Decoder
from titan.models.lm_head import LMHead
from titan.spec.shapes import DecoderShape, RopeScaling

TINY = DecoderShape(64, 2, 4, 2, 128, 256)
THEIR_NAMES = {
    "tok_embeddings": "model.embed_tokens", "^layers": "model.layers", "^norm": "model.norm", "^output": "lm_head",
    "attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", r"attention\.w(.)": r"self_attn.\1_proj",
    "feed_forward.w1": "mlp.gate_proj", "feed_forward.w3": "mlp.up_proj", "feed_forward.w2": "mlp.down_proj",
}  # fmt: skip


def random_model(shape, seq=32, **options):
    """Weights large enough for attention to depend on the positions."""
    torch.manual_seed(0)
    model = Decoder(shape, **options)
    for parameter in model.parameters():
        parameter.data.normal_(1 if parameter.ndim == 1 else 0, 0.15)
    model.build_position_tables(range(seq), torch.device("cpu"))
    return model


def loss_and_logits(model, tokens, labels, documents=None):
    seen = []
    hook = model.norm.register_forward_hook(lambda _module, _inputs, hidden: seen.append(hidden))
    loss = model(tokens, labels, documents)
    hook.remove()
    head = model.tok_embeddings if model.shape.tie_embeddings else model.output
    return loss, (seen[0] @ head.weight.T).unflatten(0, tokens.shape)


@pytest.mark.parametrize(
    "shape",
    [
        replace(TINY, n_kv_heads=4),
        replace(TINY, tie_embeddings=True, rope_theta=500.0, rope_scaling=RopeScaling(8.0, 1.0, 4.0, 32)),
    ],
    ids=["llama2", "llama3-tied"],
)
def test_logits_and_gradients_match_transformers(shape):
    from transformers import LlamaConfig, LlamaForCausalLM

    scaling = {"rope_type": "llama3", **asdict(shape.rope_scaling)} if shape.rope_scaling else {"rope_type": "default"}
    theirs = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=shape.n_kv_heads, rms_norm_eps=1e-5, tie_word_embeddings=shape.tie_embeddings,
            rope_parameters=scaling | {"rope_theta": shape.rope_theta},
        )
    )  # fmt: skip
    ours, twins = random_model(shape, loss_chunks=3, attention_backend="flash"), []
    for name, parameter in ours.named_parameters():
        for pattern, replacement in THEIR_NAMES.items():
            name = re.sub(pattern, replacement, name)
        twins.append((parameter, theirs.get_parameter(name)))
        twins[-1][1].data.copy_(parameter)
    assert sum(p.numel() for p in theirs.parameters()) == sum(p.numel() for p, _ in twins) == shape.parameters

    tokens, labels = torch.randint(256, (2, 3, 32))
    loss, logits = loss_and_logits(ours, tokens, labels)
    expected = theirs(tokens).logits
    loss.backward()
    F.cross_entropy(expected.flatten(0, 1), labels.flatten(), reduction="sum").backward()
    assert_close(logits, expected, atol=3e-5, rtol=0)
    for parameter, twin in twins:
        assert (parameter.grad - twin.grad).norm() < 1e-5 * twin.grad.norm()


def test_the_flop_formula_matches_pytorchs_counter():
    model, tokens = random_model(TINY), torch.randint(256, (2, 32))
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
    assert counter.get_total_flops() == TINY.flops_per_token(32) * 64


def test_a_token_sees_no_later_token_and_with_masking_no_other_document():
    model, tokens = random_model(TINY, attention_backend="flash"), torch.randint(255, (1, 32))
    documents = (torch.arange(32) >= 10).long()[None]
    last_changed, first_changed = tokens.clone(), tokens.clone()
    last_changed[0, -1] += 1
    first_changed[0, 3] += 1

    def logits(tokens, documents=None):
        return loss_and_logits(model, tokens, tokens, documents)[1][0]

    assert torch.equal(logits(tokens)[:-1], logits(last_changed)[:-1])
    assert torch.equal(logits(tokens, documents)[10:], logits(first_changed, documents)[10:])
    assert not torch.allclose(logits(tokens)[10:], logits(first_changed)[10:])
    masked = logits(tokens, documents)
    model.build_position_tables(range(22), torch.device("cpu"))
    assert_close(masked[10:], logits(tokens[:, 10:]), atol=3e-5, rtol=0)


@given(st.integers(1, 40), st.integers(2, 50), st.integers(1, 60), st.floats(0, 1))
def test_chunking_changes_neither_the_loss_nor_its_gradients(tokens, vocabulary, chunks, skipped):
    torch.manual_seed(tokens)
    head = LMHead(8, vocabulary, chunks, tied=False).double()
    head.weight.data.normal_(0, 5)
    hidden = torch.randn(tokens, 8, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < skipped, -100)
    ours, plain = head(hidden, labels), F.cross_entropy(hidden @ head.weight.T, labels, reduction="sum")
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(0.3 * loss, (hidden, head.weight)) for loss in (ours, plain)))


def test_the_chunked_loss_never_holds_all_logits():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            self.elements = max(self.elements, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    head = LMHead(4, 100, 8, tied=False)
    head.weight.data.normal_()
    with Largest() as largest:
        head(torch.randn(64, 4, requires_grad=True), torch.randint(100, (64,))).backward()
    assert largest.elements == 64 * 100 // 8


@pytest.mark.skipif(not onednn.available(), reason="this torch has no oneDNN")
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.booleans(), st.booleans())
def test_onednn_multiplies_to_float32_precision(m, k, n, flip_a, flip_b):
    torch.manual_seed(m)
    a = (torch.randn(k, m).T if flip_a else torch.randn(m, k)).requires_grad_()
    b = (torch.randn(n, k).T if flip_b else torch.randn(k, n)).requires_grad_()
    ours, exact, upstream = onednn.mm(a, b), (a.double() @ b.double()).float(), torch.randn(m, n)
    assert_close(ours, exact, atol=2e-5, rtol=0)
    assert_close(*(torch.autograd.grad(out, (a, b), upstream) for out in (ours, exact)), atol=2e-5, rtol=0)
