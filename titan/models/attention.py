"""Grouped-query attention (GQA) with rotary position embeddings, and optional sinks."""

import torch
from torch import Tensor, nn

from titan.kernels.attention import CausalAttention
from titan.kernels.masks import Mask
from titan.models.projection import ColumnParallel, Projection, RowParallel, seeded
from titan.models.rope import rotate
from titan.spec.layers import LayerSpec


class Bias(nn.Module):
    """Adds a projection's bias. It is a separate module, so float8 and tensor parallelism see only plain matmuls."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class Attention(nn.Module):
    def __init__(self, spec: LayerSpec, backend: str) -> None:
        super().__init__()
        self.wq = Projection(spec.dim, spec.attention_dim)
        self.wk = Projection(spec.dim, spec.kv_dim)
        self.wv = Projection(spec.dim, spec.kv_dim)
        self.wo = Projection(spec.attention_dim, spec.dim)
        self.bq = Bias(spec.attention_dim) if spec.qkv_bias else nn.Identity()
        self.bk = Bias(spec.kv_dim) if spec.qkv_bias else nn.Identity()
        self.bv = Bias(spec.kv_dim) if spec.qkv_bias else nn.Identity()
        self.bo = Bias(spec.dim) if spec.attention_output_bias else nn.Identity()
        self.q_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else nn.Identity()
        self.sinks = nn.Parameter(torch.empty(spec.n_heads)) if spec.attention_sinks else None
        self.attend: nn.Module = CausalAttention(backend, spec.softmax_scale)
        self.column_parallel: nn.Module = ColumnParallel()
        self.row_parallel: nn.Module = RowParallel()

    def forward(self, x: Tensor, rope: Tensor, mask: Mask, dropout_seeds: Tensor | None = None) -> Tensor:
        seq, _, head_dim = rope.shape[-3:]
        wq, wk, wv, wo = (seeded(one, dropout_seeds) for one in (self.wq, self.wk, self.wv, self.wo))
        q, k, v = self.column_parallel(x, wq, wk, wv)
        # Infer the head count: under tensor parallelism this rank holds only some heads.
        q, k, v = (y.view(len(y) // seq, seq, -1, head_dim) for y in (self.bq(q), self.bk(k), self.bv(v)))
        output = self.attend(rotate(self.q_norm(q), rope), rotate(self.k_norm(k), rope), v, mask, self.sinks)
        return self.bo(self.row_parallel(output.reshape(len(q) * seq, -1), wo))
