"""Grouped-query attention with rotary positions."""

from torch import Tensor, nn

from titan.kernels.attention import CausalAttention, Mask
from titan.models.residual import Enter, Leave
from titan.models.rope import rotate
from titan.spec.shapes import DecoderShape


class Attention(nn.Module):
    def __init__(self, shape: DecoderShape, backend: str) -> None:
        super().__init__()
        self.wq = nn.Linear(shape.dim, shape.n_heads * shape.head_dim, bias=False)
        self.wk = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.wv = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.wo = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)
        self.attend: nn.Module = CausalAttention(backend)
        self.enter: nn.Module = Enter()
        self.leave: nn.Module = Leave()

    def forward(self, x: Tensor, rope: Tensor, mask: Mask) -> Tensor:
        seq, _, head_dim = rope.shape
        # Infer the head count: under tensor parallelism this rank holds only some heads.
        q, k, v = (y.view(len(y) // seq, seq, -1, head_dim) for y in self.enter(x, self.wq, self.wk, self.wv))
        # As a slice of one joined product, the values would keep all of it alive.
        mixed = self.attend(rotate(q, rope), rotate(k, rope), v.contiguous(), mask)
        return self.leave(mixed.reshape(len(q) * seq, -1), self.wo)
