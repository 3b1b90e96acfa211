"""The size of each tensor of one micro-batch on one rank, in a block and in the loss."""

import math
from dataclasses import dataclass
from functools import cache

from titan.spec.exchange import ProjectionPlan, expert_chunks
from titan.spec.shapes import DecoderShape

# A block's projections as tensor parallelism groups them: column-parallel ones that share an input, and then the
# row-parallel one that follows. The first two groups are the attention, and the last two the feed-forward network.
_PROJECTION_GROUPS = (("wq", "wk", "wv"), ("wo",), ("w1", "w3"), ("w2",))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class MicroBatchSizes:
    """The sizes of one rank's share of one micro-batch. A layer's memory and time depend on nothing else in the job."""

    shape: DecoderShape
    sequences: int
    seq_len: int
    tp: int
    cp: int
    ep: int
    gpu: bool
    dtype_bytes: int  # of one element in the compute dtype
    compiled: bool  # inductor compiles the blocks
    float8: frozenset[str]  # the names of the projections that run in float8
    native_float8: bool  # float8 is not emulated
    rowwise_float8: bool
    caches_transposes: bool  # transposed float8 weights stay from a step's first micro-batch to its last
    projection_plans: tuple[ProjectionPlan, ...]  # one for each of `projection_groups`
    async_tp: bool

    @property
    def tokens(self) -> int:
        """The number of tokens that pass through this rank's matmuls."""
        return self.sequences * self.seq_len // self.cp

    @property
    def residual_bytes(self) -> int:
        """The size of this rank's shard of the residual stream, which sequence parallelism splits."""
        return self.tokens * self.shape.dim // self.tp * self.dtype_bytes

    @property
    def gathered_bytes(self) -> int:
        """The size of a column-parallel projection's input, after tensor parallelism has gathered it."""
        return self.residual_bytes * self.tp

    @property
    def query_bytes(self) -> int:
        return self.tokens * self.shape.attention_dim // self.tp * self.dtype_bytes

    @property
    def projected_key_bytes(self) -> int:
        """The size of the key projection's output. The values have the same size."""
        return self.query_bytes * self.shape.n_kv_heads // self.shape.n_heads

    @property
    def key_bytes(self) -> int:
        """The size of the keys that attention reads. Context parallelism repeats KV heads if there are too few."""
        return self.projected_key_bytes * self.cp // math.gcd(self.cp, self.shape.n_kv_heads // self.tp)

    @property
    def window(self) -> int:
        """The sliding window in tokens, or 0 if it masks nothing at this sequence length."""
        return self.shape.window_within(self.seq_len)

    @property
    def window_blocks(self) -> tuple[int, int]:
        """The number of blocks in which a CPU computes sliding-window attention, and the queries in each block."""
        block_size = max(self.window // 4, 32)
        if self.gpu or not self.window:
            return 0, block_size
        return ceil_div(self.seq_len - self.window, block_size), block_size

    @property
    def local_experts(self) -> int:
        return self.shape.n_experts // self.ep

    @property
    def routed_tokens(self) -> int:
        """The (token, expert) pairs that this rank's router makes. With balanced routing, its experts get as many."""
        return self.tokens // self.tp * self.shape.n_active_experts

    @property
    def routed_bytes(self) -> int:
        """The size of the routed tokens, which is what the experts take as input."""
        return self.routed_tokens * self.shape.dim * self.dtype_bytes

    @property
    def expert_chunks(self) -> int:
        """The number of chunks in which expert parallelism overlaps all-to-alls with the experts' matmuls."""
        return len(expert_chunks(self.local_experts)) if self.ep > 1 else 1

    @property
    def gate_bytes(self) -> int:
        """The size of the gate projection's output. The up projection's output has the same size."""
        if self.shape.n_experts:
            return self.routed_tokens * self.shape.ffn_dim * self.dtype_bytes
        return self.tokens * ceil_div(self.shape.ffn_dim, self.tp) * self.dtype_bytes

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        return projection_shapes(self.shape, self.tp)

    @property
    def projection_groups(self) -> tuple[tuple[str, ...], ...]:
        return projection_groups_of(self.shape)


def projection_groups_of(shape: DecoderShape) -> tuple[tuple[str, ...], ...]:
    """Returns the groups that tensor parallelism splits. It does not split experts."""
    return _PROJECTION_GROUPS[:2] if shape.n_experts else _PROJECTION_GROUPS


@cache
def projection_shapes(shape: DecoderShape, tp: int) -> dict[str, tuple[int, int]]:
    """Returns [out, in] of each projection on one tensor-parallel rank, in forward order. MoE weights are left out."""
    dim, heads, kv, ffn = shape.dim, shape.attention_dim // tp, shape.kv_dim // tp, ceil_div(shape.ffn_dim, tp)
    attention = {"wq": (heads, dim), "wk": (kv, dim), "wv": (kv, dim), "wo": (dim, heads)}
    return attention if shape.n_experts else attention | {"w1": (ffn, dim), "w3": (ffn, dim), "w2": (dim, ffn)}


@dataclass(frozen=True)
class LossSizes:
    """The sizes of the output head and the loss on one rank."""

    chunks: int  # 0 is the plain loss
    compiled: bool
    tokens: int
    vocabulary: int  # this rank's rows of the head and of the embedding
    vocab_parallel: bool
    # The chunked loss saves the logits' gradients for the backward pass, in place of a float32 gradient of the head.
    saves_logit_gradients: bool
