"""Causal attention over whole sequences or within documents, and the choice of its kernel."""

import time
import warnings
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

BACKENDS: dict[str, SDPBackend | list[SDPBackend]] = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,  # once FlashAttention 3 is activated in its place
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    # Left to PyTorch.
    "sdpa": [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}
Mask = Tensor | BlockMask | None


class CausalAttention(nn.Module):
    """q, k, v and the result are [batch, seq, heads, head_dim]; k and v may have fewer heads."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.repeats_kv = backend == "efficient"  # the one kernel without grouped queries

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask = None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if isinstance(mask, BlockMask):
            flex = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
            return flex(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)
        if self.repeats_kv:
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        with sdpa_kernel(BACKENDS[self.backend]):
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return out.transpose(1, 2)


@cache
def _compiled(function: Any) -> Any:
    """Uncompiled, FlexAttention and its mask builder hold the whole score matrix."""
    return torch.compile(function, dynamic=False)


def document_mask(documents: Tensor) -> Mask:
    """Lets a token see the earlier tokens of its own document. `documents` numbers them: [batch, seq]."""
    batch, seq = documents.shape
    if not documents.is_cuda:  # FlexAttention has no backward pass on CPU
        return (documents[:, None, :, None] == documents[:, None, None, :]).tril()

    def visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (documents[row, query] == documents[row, key])

    return _compiled(create_block_mask)(visible, batch, None, seq, seq, device=documents.device)


def seconds_per_pass(backend: str, q: Tensor, kv: Tensor, repeats: int) -> float:
    """The best forward and backward time on these inputs; infinite if the kernel cannot take them."""
    attend = CausalAttention(backend)
    inputs = [t.detach().clone().requires_grad_() for t in (q, kv, kv)]
    best = float("inf")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a kernel that declines explains itself at length
        for _ in range(repeats):
            start = time.perf_counter()
            try:
                torch.autograd.grad(attend(*inputs), inputs, q)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                return float("inf")
            if q.is_cuda:
                torch.cuda.synchronize()
            best = min(best, time.perf_counter() - start)
    return best
