"""Grouped-query attention with rotary positions."""

import torch
from torch import Tensor, nn

from titan.kernels.attention import CausalAttention
from titan.kernels.masks import Mask
from titan.models.residual import Enter, Leave
from titan.models.rope import rotate
from titan.spec.shapes import DecoderShape


class Bias(nn.Module):
    """Apart from its layer, so that every way of multiplying and of splitting that layer stays as it is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class Attention(nn.Module):
    def __init__(self, shape: DecoderShape, backend: str) -> None:
        super().__init__()
        self.wq = nn.Linear(shape.dim, shape.n_heads * shape.head_dim, bias=False)
        self.wk = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.wv = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.wo = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)
        self.bq, self.bk, self.bv = (
            Bias(layer.out_features) if shape.qkv_bias else nn.Identity() for layer in (self.wq, self.wk, self.wv)
        )
        self.bo = Bias(shape.dim) if shape.attention_output_bias else nn.Identity()
        self.q_norm, self.k_norm = (
            nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity() for _ in range(2)
        )
        self.attend: nn.Module = CausalAttention(backend)
        self.enter: nn.Module = Enter()
        self.leave: nn.Module = Leave()

    def forward(self, x: Tensor, rope: Tensor, mask: Mask) -> Tensor:
        seq, _, head_dim = rope.shape[-3:]
        q, k, v = self.enter(x, self.wq, self.wk, self.wv)
        # Infer the head count: under tensor parallelism this rank holds only some heads.
        q, k, v = (y.view(len(y) // seq, seq, -1, head_dim) for y in (self.bq(q), self.bk(k), self.bv(v)))
        # As a slice of one joined product, the values would keep all of it alive.
        mixed = self.attend(rotate(self.q_norm(q), rope), rotate(self.k_norm(k), rope), v.contiguous(), mask)
        return self.bo(self.leave(mixed.reshape(len(q) * seq, -1), self.wo))
