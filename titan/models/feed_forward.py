"""The feed-forward network of a dense layer, which also serves as a MoE layer's shared experts."""

import torch.nn.functional as F
from torch import Tensor, nn

from titan.models.projection import ColumnParallel, Projection, RowParallel, seeded


class FeedForward(nn.Module):
    """The SwiGLU MLP. `w1` is the gate projection, `w3` the up projection and `w2` the down projection."""

    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.w1 = Projection(dim, ffn_dim)
        self.w2 = Projection(ffn_dim, dim)
        self.w3 = Projection(dim, ffn_dim)
        self.column_parallel: nn.Module = ColumnParallel()
        self.row_parallel: nn.Module = RowParallel()

    def forward(self, x: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        w1, w2, w3 = (seeded(one, dropout_seeds) for one in (self.w1, self.w2, self.w3))
        gate, up = self.column_parallel(x, w1, w3)
        return self.row_parallel(F.silu(gate) * up, w2)
