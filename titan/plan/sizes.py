"""The size of each tensor of one micro-batch on one rank, in a block and in the loss."""

import math
from dataclasses import dataclass
from functools import cache

from titan.spec.exchange import ProjectionPlan, expert_chunks
from titan.spec.layers import LayerSpec

Group = tuple[str, ...]  # projections that share an input

DENSE = ("w1", "w3", "w2")
SHARED_EXPERTS = ("shared_experts.w1", "shared_experts.w3", "shared_experts.w2")
ROUTED_EXPERTS = ("experts.w13", "experts.w2")
ROW_PARALLEL = ("wo", "w2")
# Tensor parallelism does not split these. Each rank runs them on its own tokens.
_REPLICATED = ("wq_a", "wkv_a", *SHARED_EXPERTS)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class MicroBatchSizes:
    """The sizes of one rank's share of one micro-batch, as far as they are the same in all layers."""

    dim: int
    sequences: int
    seq_len: int
    tp: int
    cp: int
    ep: int
    gpu: bool
    dtype_bytes: int  # of one element in the compute dtype
    frozen: bool  # LoRA trains only the adapters, so no other weight has a gradient

    @property
    def tokens(self) -> int:
        """The number of tokens that pass through this rank's share of a split matmul."""
        return self.sequences * self.seq_len // self.cp

    @property
    def own_tokens(self) -> int:
        """The number of tokens in this rank's shard of the residual stream, which sequence parallelism splits."""
        return self.tokens // self.tp

    @property
    def residual_bytes(self) -> int:
        return self.own_tokens * self.dim * self.dtype_bytes

    @property
    def gathered_bytes(self) -> int:
        """The size of the residual stream after tensor parallelism has gathered it."""
        return self.residual_bytes * self.tp


@dataclass(frozen=True)
class BlockSizes(MicroBatchSizes):
    """The sizes in one kind of layer. Its memory and time depend on nothing else in the job."""

    layer: LayerSpec
    attention_backend: str
    masks_documents: bool
    compiled: bool  # inductor compiles the blocks
    float8: frozenset[str]  # the names of the projections that run in float8
    native_float8: bool  # float8 is not emulated
    rowwise_float8: bool
    caches_transposes: bool  # transposed float8 weights stay from a step's first micro-batch to its last
    projection_plans: tuple[ProjectionPlan, ...]  # one for each of `projection_groups`
    async_tp: bool
    adapters: tuple[tuple[str, int], ...]  # the projections and `ROUTED_EXPERTS` that have an adapter, and its rank
    adapter_dropout: bool

    @property
    def query_bytes(self) -> int:
        return self.tokens * self.layer.attention_dim // self.tp * self.dtype_bytes

    @property
    def projected_key_bytes(self) -> int:
        """The size of the keys as they are computed."""
        return self.query_bytes * self.layer.n_kv_heads // self.layer.n_heads

    @property
    def key_bytes(self) -> int:
        """The size of the keys that attention reads. Context parallelism repeats KV heads if there are too few."""
        return self.projected_key_bytes * self.cp // math.gcd(self.cp, self.layer.n_kv_heads // self.tp)

    @property
    def value_bytes(self) -> int:
        return self.key_bytes * self.layer.value_head_dim // self.layer.head_dim

    @property
    def attention_output_bytes(self) -> int:
        return self.query_bytes * self.layer.value_head_dim // self.layer.head_dim

    @property
    def may_pad_values(self) -> bool:
        """Whether the attention kernel may be one that needs narrow values padded to the width of the keys."""
        if self.gpu:
            takes_narrow_values = self.attention_backend in ("cudnn", "efficient", "flex")
        else:
            takes_narrow_values = self.dtype_bytes >= 4 and not self.masks_documents and not self.window
        return self.layer.value_head_dim < self.layer.head_dim and not takes_narrow_values

    @property
    def window(self) -> int:
        """The sliding window in tokens, or 0 if it masks nothing at this sequence length."""
        return self.layer.sliding_window if self.layer.sliding_window < self.seq_len else 0

    @property
    def window_blocks(self) -> tuple[int, int]:
        """The number of blocks in which a CPU computes sliding-window attention, and the queries in each block."""
        block_size = max(self.window // 4, 32)
        if self.gpu or not self.window:
            return 0, block_size
        return ceil_div(self.seq_len - self.window, block_size), block_size

    @property
    def local_experts(self) -> int:
        return self.layer.n_experts // self.ep

    @property
    def routed_tokens(self) -> int:
        """The (token, expert) pairs that this rank's router makes. With balanced routing, its experts get as many."""
        return self.own_tokens * self.layer.n_active_experts

    @property
    def routed_bytes(self) -> int:
        """The size of the routed tokens, which is what the experts take as input."""
        return self.routed_tokens * self.dim * self.dtype_bytes

    @property
    def expert_chunks(self) -> int:
        """The number of chunks in which expert parallelism overlaps all-to-alls with the experts' matmuls."""
        return len(expert_chunks(self.local_experts)) if self.ep > 1 else 1

    @property
    def gate_bytes(self) -> int:
        """The size of the gate projection's output, without shared experts. The up projection's has the same size."""
        if self.layer.is_moe:
            return self.routed_tokens * self.layer.ffn_dim * self.dtype_bytes
        return self.output_bytes("w1")

    @property
    def shared_gate_bytes(self) -> int:
        return self.own_tokens * self.layer.n_shared_experts * self.layer.ffn_dim * self.dtype_bytes

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        return projection_shapes(self.layer, self.tp)

    @property
    def projection_groups(self) -> tuple[Group, ...]:
        return projection_groups_of(self.layer)

    def tokens_of(self, projection: str) -> int:
        return self.own_tokens if projection in _REPLICATED else self.tokens

    def input_bytes(self, projection: str) -> int:
        return self.tokens_of(projection) * self.projections[projection][1] * self.dtype_bytes

    def output_bytes(self, projection: str) -> int:
        return self.tokens_of(projection) * self.projections[projection][0] * self.dtype_bytes

    def weight_bytes(self, *projections: str) -> int:
        """Returns the size of these weights in the compute dtype."""
        return sum(math.prod(self.projections[name]) for name in projections) * self.dtype_bytes

    def gradient_bytes(self, *projections: str) -> int:
        """Returns the size of these projections' weight gradients. Under LoRA, only their adapters have any."""
        return sum(self._gradient_bytes(name, *self.projections[name]) for name in projections)

    def expert_gradient_bytes(self, *matrices: str) -> int:
        """Returns the same for these matrices of all of this rank's routed experts."""
        return self.local_experts * sum(self._gradient_bytes(name, *self.expert_matrices[name]) for name in matrices)

    def _gradient_bytes(self, matrix: str, outputs: int, inputs: int) -> int:
        elements = self.adapter_rank(matrix) * (outputs + inputs) if self.frozen else outputs * inputs
        return elements * self.dtype_bytes

    def adapter_rank(self, matrix: str) -> int:
        """Returns the rank of the matrix's adapter, or 0 if it has none."""
        return dict(self.adapters).get(matrix, 0)

    def is_trained(self, *matrices: str) -> bool:
        """Whether one of these matrices, or its adapter, has a weight gradient, which needs the matrix's input."""
        return not self.frozen or any(map(self.adapter_rank, matrices))

    def saves_input(self, *projections: str) -> bool:
        """Whether the input that these projections share is saved.

        An eager adapter with dropout saves its own copy instead. A compiled one drops again in the backward pass, in a
        kernel that also recomputes the SwiGLU.
        """
        if self.adapter_dropout and (not self.compiled or projections[0].endswith("w2")):
            return False
        return self.is_trained(*projections)

    @property
    def adapted_projections(self) -> list[str]:
        return [name for name, _ in self.adapters if name not in ROUTED_EXPERTS]

    @property
    def expert_matrices(self) -> dict[str, tuple[int, int]]:
        """[out, in] of each matrix of one routed expert."""
        up, down = ROUTED_EXPERTS
        return {up: (2 * self.layer.ffn_dim, self.dim), down: (self.dim, self.layer.ffn_dim)}

    @property
    def dropped_by_op(self) -> list[str]:
        """The matmuls whose outputs per-op activation checkpointing does not save: every second one of a region."""
        first = list(self.layer.attention_matrices)
        if self.projection_plans[0].fused_forward:  # queries, keys and values come from one matmul
            first = ["wq", "wo"]
        first += ["router", "b2"] if self.layer.is_moe else DENSE
        return [*first[1::2], *(SHARED_EXPERTS[1::2] if self.layer.n_shared_experts else ())]


@cache
def projection_groups_of(layer: LayerSpec) -> tuple[Group, ...]:
    """Returns the projections that tensor parallelism splits, in forward order. It does not split experts."""
    attention: tuple[Group, ...] = (("wq", "wk", "wv"), ("wo",))
    if layer.is_latent:
        attention = (("wq_b" if layer.q_lora_rank else "wq",), ("wkv_b",), ("wo",))
    return attention if layer.is_moe else (*attention, ("w1", "w3"), ("w2",))


@cache
def projection_shapes(layer: LayerSpec, tp: int) -> dict[str, tuple[int, int]]:
    """Returns [out, in] of each projection on one tensor-parallel rank, in forward order.

    The router and the routed experts are left out.
    """

    def feed_forward(names: Group, width: int) -> dict[str, tuple[int, int]]:
        return dict(zip(names, [(width, layer.dim), (width, layer.dim), (layer.dim, width)], strict=True))

    def share(name: str, outputs: int, inputs: int) -> tuple[int, int]:
        if name in _REPLICATED:
            return outputs, inputs
        return (outputs, ceil_div(inputs, tp)) if name in ROW_PARALLEL else (ceil_div(outputs, tp), inputs)

    whole = layer.attention_matrices
    if not layer.is_moe:
        whole |= feed_forward(DENSE, layer.ffn_dim)
    elif layer.n_shared_experts:
        whole |= feed_forward(SHARED_EXPERTS, layer.n_shared_experts * layer.ffn_dim)
    return {name: share(name, *size) for name, size in whole.items()}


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
