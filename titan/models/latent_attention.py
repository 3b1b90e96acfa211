"""Multi-head latent attention (MLA), as in section 2.1 of the DeepSeek-V3 report (arXiv:2412.19437).

Keys and values are expanded from one narrow latent for each token, and queries may be. RoPE rotates only the last
channels of each query, and one extra key that all heads share.
"""

import torch
from torch import Tensor, nn

from titan.kernels.attention import CausalAttention
from titan.kernels.masks import Mask
from titan.models.projection import ColumnParallel, Projection, RowParallel, seeded
from titan.models.rope import pairs_as_halves, rotate
from titan.spec.layers import LayerSpec
from titan.spec.shapes import DecoderShape, Shape

_LATENT_NORM_EPS = 1e-6  # as in transformers, whatever the other norms have


class LatentAttention(nn.Module):
    """The `_a` projections compress, and the `_b` projections expand. Tensor parallelism splits only the latter."""

    def __init__(self, spec: LayerSpec, backend: str) -> None:
        super().__init__()
        self.spec = spec
        self.content_dim = spec.head_dim - spec.rope_head_dim  # the channels of a head that RoPE leaves alone
        if spec.q_lora_rank:
            self.wq_a = Projection(spec.dim, spec.q_lora_rank)
            self.q_norm = nn.RMSNorm(spec.q_lora_rank, _LATENT_NORM_EPS)
            self.wq_b = Projection(spec.q_lora_rank, spec.attention_dim)
        else:
            self.wq = Projection(spec.dim, spec.attention_dim)
        self.wkv_a = Projection(spec.dim, spec.kv_lora_rank + spec.rope_head_dim)
        self.kv_norm = nn.RMSNorm(spec.kv_lora_rank, _LATENT_NORM_EPS)
        self.wkv_b = Projection(spec.kv_lora_rank, spec.n_heads * (self.content_dim + spec.v_head_dim))
        self.wo = Projection(spec.attention_output_dim, spec.dim)
        self.attend: nn.Module = CausalAttention(backend, spec.softmax_scale)
        self.q_column_parallel: nn.Module = ColumnParallel()
        self.kv_column_parallel: nn.Module = ColumnParallel()
        self.gather_tokens: nn.Module = nn.Identity()  # tensor parallelism puts an all-gather here
        self.row_parallel: nn.Module = RowParallel()

    def forward(self, x: Tensor, rope: Tensor, mask: Mask, dropout_seeds: Tensor | None = None) -> Tensor:
        q = self._queries(x, rope, dropout_seeds)
        k, v = self._keys_and_values(x, rope, dropout_seeds)
        output = self.attend(q, k, v, mask)
        return self.row_parallel(output.flatten(2).flatten(0, 1), seeded(self.wo, dropout_seeds))

    def _queries(self, x: Tensor, rope: Tensor, seeds: Tensor | None) -> Tensor:
        if self.spec.q_lora_rank:
            [q] = self.q_column_parallel(self.q_norm(seeded(self.wq_a, seeds)(x)), seeded(self.wq_b, seeds))
        else:
            [q] = self.q_column_parallel(x, seeded(self.wq, seeds))
        content, position = _by_head(q, rope, self.content_dim, self.spec.rope_head_dim)
        return torch.cat([content, self._rotate(position, rope)], -1)

    def _keys_and_values(self, x: Tensor, rope: Tensor, seeds: Tensor | None) -> tuple[Tensor, Tensor]:
        latent, position = seeded(self.wkv_a, seeds)(x).split([self.spec.kv_lora_rank, self.spec.rope_head_dim], -1)
        [expanded] = self.kv_column_parallel(self.kv_norm(latent), seeded(self.wkv_b, seeds))
        content, v = _by_head(expanded, rope, self.content_dim, self.spec.v_head_dim)
        [position] = _by_head(self.gather_tokens(position), rope, self.spec.rope_head_dim)
        shared_key = self._rotate(position, rope).expand(*content.shape[:3], -1)
        return torch.cat([content, shared_key], -1), v

    def _rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        return rotate(pairs_as_halves(x) if self.spec.rope_interleaved else x, rope)


def _by_head(x: Tensor, rope: Tensor, *widths: int) -> tuple[Tensor, ...]:
    """Views [tokens, channels] as [batch, seq, heads, width] for each of the parts of a head."""
    seq = rope.shape[-3]
    return x.view(len(x) // seq, seq, -1, sum(widths)).split(list(widths), -1)


def fused_rows(shape: Shape, name: str) -> tuple[int, ...]:
    """Returns the heights of the report's separate matrices that take turns in a parameter's rows, if it has any."""
    if not (isinstance(shape, DecoderShape) and shape.is_latent):
        return ()
    content = shape.head_dim - shape.rope_head_dim
    heights = {
        "wq.weight": (content, shape.rope_head_dim),
        "wq_b.weight": (content, shape.rope_head_dim),
        "wkv_a.weight": (shape.kv_lora_rank, shape.rope_head_dim),
        "wkv_b.weight": (content, shape.v_head_dim),
    }
    return heights.get(name.rpartition(".attention.")[2], ())
