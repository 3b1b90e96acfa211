"""Causal attention on any of the supported kernels, with an optional document mask or sliding window."""

import time
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from titan.kernels.documents import document_attention
from titan.kernels.masks import DocumentMask, Mask, VarlenMask, WindowMask, compiled

BACKENDS: dict[str, SDPBackend | list[SDPBackend]] = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,  # FlashAttention 3 replaces this backend when it is activated
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    # PyTorch chooses among these.
    "sdpa": [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}


class CausalAttention(nn.Module):
    """q, k, v and the result are [batch, seq, heads, head_dim]; k and v may have fewer heads."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.repeats_kv = backend == "efficient"  # this kernel does not support grouped-query attention

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask = None) -> Tensor:
        if isinstance(mask, WindowMask):
            return self._within_window(q, k, v, mask)
        if isinstance(mask, VarlenMask):
            return _varlen_attention(q, k, v, mask)
        if isinstance(mask, DocumentMask):
            if self.backend == "flash":
                return document_attention(q, k, v, mask.numbers)[0]
            mask = mask.dense()
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if isinstance(mask, BlockMask):
            flex = flex_attention if torch.compiler.is_compiling() else compiled(flex_attention)
            return flex(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)
        if self.repeats_kv:
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        with sdpa_kernel(BACKENDS[self.backend]):
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return out.transpose(1, 2)

    def _within_window(self, q: Tensor, k: Tensor, v: Tensor, band: WindowMask) -> Tensor:
        batch, seq = q.shape[:2]
        window = band.window
        start = self.forward(q[:, :window], k[:, :window], v[:, :window], band.start)
        rest = self.forward(band.queries(q), band.keys(k), band.keys(v), band.rest)
        return torch.cat([start, rest.reshape(batch, -1, *q.shape[2:])[:, : seq - window]], 1)


def _varlen_attention(q: Tensor, k: Tensor, v: Tensor, mask: VarlenMask) -> Tensor:
    (batch, seq), (q, k, v) = q.shape[:2], (t.flatten(0, 1) for t in (q, k, v))
    reach = (mask.window - 1, 0)  # how many keys before a query (-1: all) and after it are visible
    out = varlen_attn(q, k, v, mask.offsets, mask.offsets, seq, seq, window_size=reach, enable_gqa=True)
    assert isinstance(out, Tensor)
    return out.unflatten(0, (batch, seq))


def seconds_per_pass(backend: str, q: Tensor, kv: Tensor, repeats: int, mask: Mask = None) -> float:
    """Returns the best forward and backward time on these inputs, or infinity if the kernel refuses them."""
    attend = CausalAttention(backend)
    inputs = [t.detach().clone().requires_grad_() for t in (q, kv, kv)]
    best = float("inf")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a kernel that refuses its inputs prints long warnings
        for _ in range(repeats):
            start = time.perf_counter()
            try:
                torch.autograd.grad(attend(*inputs, mask), inputs, q)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                return float("inf")
            if q.is_cuda:
                torch.cuda.synchronize()
            best = min(best, time.perf_counter() - start)
    return best
