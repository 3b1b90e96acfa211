"""Document-masked attention on a CPU. It runs the causal kernel on each document, so it computes no score between two.

It is one custom operator, so that document lengths do not become shapes in a compiled graph.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from titan.torch_private import cpu_attention_backward_op, cpu_attention_op

# PyTorch's kernel takes keys 512 at a time, so up to that length it computes all masked scores too. The backward pass
# gives it about this many keys at a time, with only the queries that can see them.
_KEYS_AT_ONCE = 128


def _each_document(documents: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Takes tensors [batch, seq, heads, ...], and yields their views [1, heads, length, ...] for each document."""
    for row, numbers in enumerate(documents):
        lengths = numbers.unique_consecutive(return_counts=True)[1].tolist()
        yield from zip(*(x[row, None].transpose(1, 2).split(lengths, 2) for x in tensors), strict=True)


def _results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("titan::document_attention", mutates_args=(), device_types="cpu")
def document_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Takes [batch, seq, heads, head_dim], and returns the attention output and each query's log-sum-exp."""
    results = _results(q)
    for *inputs, out, log_sum in _each_document(documents, q.contiguous(), k.contiguous(), v.contiguous(), *results):
        out[:], log_sum[:] = cpu_attention_op(*inputs, is_causal=True, scale=scale)
    return results


@torch.library.custom_op("titan::document_attention_backward", mutates_args=(), device_types="cpu")
def document_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, documents: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    kv_heads = k.shape[2]
    # The kernel shares out whole KV heads, so with too few of them some threads would be idle.
    if q.element_size() >= 4 and kv_heads < q.shape[2] and kv_heads % torch.get_num_threads():
        k, v = (x.repeat_interleave(q.shape[2] // kv_heads, 2) for x in (k, v))
    q_grad, *kv_grads = _gradients(grad, q, k, v)
    given = [x.contiguous() for x in (grad, q, k, v, out, log_sum)]
    for tensors in _each_document(documents, *given, q_grad.zero_(), *kv_grads):
        _backward_of_document(*tensors, scale=scale)
    if k.shape[2] != kv_heads:
        kv_grads = [x.unflatten(2, (kv_heads, -1)).sum(3) for x in kv_grads]
    return q_grad, kv_grads[0], kv_grads[1]


def _backward_of_document(*tensors: Tensor, scale: float | None) -> None:
    """Writes one document's gradients, a range of keys at a time. The whole log-sum-exp makes each range exact."""
    grad, q, k, v, out, log_sum, q_grad, k_grad, v_grad = tensors
    length = q.shape[2]
    # In a narrower type, adding up the queries' gradient would round more often than the kernel does.
    parts = max(round(length / _KEYS_AT_ONCE), 1) if q.element_size() >= 4 else 1
    size = -(-length // (16 * parts)) * 16
    for start in range(0, length, size):
        queries, keys = slice(start, None), slice(start, start + size)
        results = out[:, :, queries], log_sum[:, :, queries]
        inputs = grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], *results
        for_q, k_grad[:, :, keys], v_grad[:, :, keys] = cpu_attention_backward_op(*inputs, 0.0, True, scale=scale)
        q_grad[:, :, queries].add_(for_q)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.scale = inputs[4]


def _backward(ctx: Any, grad: Tensor, _unused: Tensor) -> tuple[Tensor | None, ...]:
    return *document_attention_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


document_attention.register_fake(_results)
document_attention_backward.register_fake(_gradients)
document_attention.register_autograd(_backward, setup_context=_save)
