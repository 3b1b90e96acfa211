"""Models the seconds that a block, the embedding, the head and the optimizer take on one rank.

A module's time is the sum of its matmuls (by a roofline), its attention kernel, the memory traffic of its other
kernels, the host's time to launch operators, and the communication that nothing overlaps. The whole numbers in the
formulas count passes over a tensor, or operator calls, in the code of `titan/models`.
"""

import math
from functools import lru_cache
from typing import NamedTuple, Self

from titan.plan.block_traffic import block_operators, block_traffic
from titan.plan.cluster import Cluster
from titan.plan.job import PlannedJob
from titan.plan.rates import Rates
from titan.plan.sizes import SHARED_EXPERTS, BlockSizes, LossSizes, MicroBatchSizes
from titan.plan.tp_collectives import TpCollective, block_collectives
from titan.plan.weights import factor_shapes, trained_matrices
from titan.spec.exchange import expert_activations_saved
from titan.spec.shapes import attended_keys

# Attention computes a tile on the diagonal in full. The softmax of a score costs as much as this many channels.
_TILE, _SOFTMAX_CHANNELS_GPU, _SOFTMAX_CHANNELS_CPU = 128, 64, 16
# On a CPU, a tensor of this size gets fresh pages each time (`kernels/heap.cpp`), which doubles its cost.
_FRESH_PAGES_BYTES = 32 * 2**20
# The share of a tensor-parallel collective that a GPU hides when it overlaps a matmul.
_TP_OVERLAP = 0.5
# The same for the all-to-alls of expert parallelism. This figure is assumed, not measured.
_EXPERT_OVERLAP = 0.5
# Assumed for a GPU: the speed of FlexAttention against the causal kernel, and of a grouped matmul against a plain one.
_FLEX_EFFICIENCY, _GROUPED_MATMUL_EFFICIENCY = 0.8, 0.85
# After the host sync that reads the token counts of an all-to-all, the GPU is idle for this many operator calls.
_STALL_OPERATORS = 10
_LAST_MATMULS = ("w2", "b2", SHARED_EXPERTS[-1])


class Seconds(NamedTuple):
    """A time, split by its cause. Communication counts only as far as nothing overlaps it."""

    matmul: float = 0.0
    attention: float = 0.0
    memory_traffic: float = 0.0
    host: float = 0.0
    tensor_parallel: float = 0.0
    context_parallel: float = 0.0
    expert_parallel: float = 0.0
    data_parallel: float = 0.0
    pipeline: float = 0.0

    def plus(self, other: Self, times: float = 1) -> "Seconds":
        return Seconds._make([mine + times * theirs for mine, theirs in zip(self, other, strict=True)])


@lru_cache(maxsize=4096)
def block(sizes: BlockSizes, ac_kind: str, memory_budget: float, rates: Rates) -> tuple[Seconds, Seconds]:
    """Returns the time of a block's forward pass, and of its backward pass including what is recomputed."""
    cluster = rates.cluster
    matmuls = _matmul_seconds(sizes, rates)
    low_rank = _adapter_seconds(sizes, rates)
    experts_low_rank = low_rank.experts_up + low_rank.experts_down
    attention = _attention_seconds(sizes, rates)
    forward_tp, backward_tp, recomputed_tp = (
        sum(_exposed_tp_seconds(collective, sizes, matmuls, cluster) for collective in collectives)
        for collectives in block_collectives(sizes, ac_kind)
    )
    qkv_and_output = (sizes.query_bytes + sizes.key_bytes + sizes.value_bytes, sizes.attention_output_bytes)
    ulysses = sum(cluster.collective_s("all_to_all", size, sizes.cp, sizes.tp) for size in qkv_and_output)
    forward_ep, backward_ep = _exposed_ep_seconds(sizes, ac_kind, matmuls, rates)
    forward_bytes, backward_bytes = block_traffic(sizes)
    forward_calls, backward_calls = block_operators(sizes)
    forward = Seconds(
        matmul=sum(matmuls.values()) + low_rank.projections + experts_low_rank,
        attention=attention,
        memory_traffic=forward_bytes / rates.pointwise,
        host=forward_calls * rates.operator_s,
        tensor_parallel=forward_tp,
        context_parallel=ulysses,
        expert_parallel=forward_ep,
    )
    backward_matmuls = 2 * forward.matmul
    if sizes.frozen:  # a frozen matrix has no weight gradient, but the experts repeat a low-rank product for theirs
        backward_matmuls += experts_low_rank - sum(matmuls.values())
    backward = Seconds(
        matmul=backward_matmuls,
        attention=2.5 * attention,
        memory_traffic=backward_bytes / rates.pointwise,
        host=backward_calls * rates.operator_s,
        tensor_parallel=backward_tp,
        context_parallel=ulysses,
        expert_parallel=backward_ep,
    )
    if ac_kind == "none":
        return forward, backward
    if ac_kind in ("full", "memory_budget"):
        # The repeated forward pass stops before the last matmul of each region, whose output nothing needs.
        unneeded = sum(matmuls.get(name, 0) for name in _LAST_MATMULS) + low_rank.last + low_rank.experts_down
        recomputed = forward._replace(
            matmul=forward.matmul - unneeded, tensor_parallel=recomputed_tp, expert_parallel=0
        )
        return forward, backward.plus(recomputed, 1 if ac_kind == "full" else 1 - memory_budget)
    repeated = low_rank.projections - low_rank.last  # the adapters' products are never saved
    if ac_kind == "op":
        repeated += sum(matmuls[name] for name in _recomputed_matmuls(sizes)) + low_rank.experts_up
    recomputed = Seconds(
        matmul=repeated,
        memory_traffic=forward.memory_traffic,
        host=forward.host,
        tensor_parallel=recomputed_tp,
    )
    policy = Seconds(host=0 if sizes.compiled else 4 * forward.host)  # in eager mode, it runs for every operator
    return forward.plus(policy), backward.plus(recomputed).plus(policy)


def _recomputed_matmuls(sizes: BlockSizes) -> list[str]:
    """Returns the matmuls that per-op activation checkpointing repeats.

    It repeats every second one, but the compiler skips a matmul if the collective after it has saved its output.
    """
    skipped = list(_LAST_MATMULS)
    if sizes.compiled and sizes.tp > 1:
        skipped.append("wo")
    if sizes.compiled and sizes.cp > 1:
        skipped += ["wk", "wq_b", "wkv_b"]
    names = [name for name in sizes.dropped_by_op if name not in skipped]
    return [*names, "w13"] if sizes.layer.is_moe else names


def _matmul_seconds(sizes: BlockSizes, rates: Rates) -> dict[str, float]:
    """Returns the forward seconds of each of a block's matmuls. MoE routing is assumed to be balanced."""
    layer, dtype_bytes = sizes.layer, sizes.dtype_bytes
    seconds = {}
    for name, size in sizes.projections.items():
        in_float8 = sizes.native_float8 and name in sizes.float8
        seconds[name] = rates.matmul_s(sizes.tokens_of(name), *size, 1 if in_float8 else dtype_bytes)
    if sizes.local_experts:
        seconds["router"] = rates.matmul_s(sizes.own_tokens, layer.n_experts, layer.dim, dtype_bytes)
        if layer.moe_bias:  # the scores times the experts' output biases
            seconds["b2"] = seconds["router"]
        seconds["w13"] = _grouped_matmul_seconds(sizes, 2 * layer.ffn_dim, layer.dim, rates)
        seconds["w2"] = _grouped_matmul_seconds(sizes, layer.dim, layer.ffn_dim, rates)
    return seconds


def _grouped_matmul_seconds(sizes: BlockSizes, outputs: int, inputs: int, rates: Rates) -> float:
    """Returns the seconds in which each of this rank's experts multiplies its tokens by a matrix of its own."""
    tokens, count = sizes.routed_tokens / sizes.local_experts, float(sizes.local_experts)
    if sizes.gpu:
        tokens += _TILE / 2  # on average, an expert's last tile is half empty
        count /= _GROUPED_MATMUL_EFFICIENCY
    return count * rates.matmul_s(tokens, outputs, inputs, sizes.dtype_bytes)


class _AdapterSeconds(NamedTuple):
    """The forward seconds of a block's low-rank matmuls."""

    projections: float
    last: float  # the part of that which a compiled region never repeats, because nothing needs its result
    experts_up: float
    experts_down: float


def _adapter_seconds(sizes: BlockSizes, rates: Rates) -> _AdapterSeconds:
    projections = last = 0.0
    for name in sizes.adapted_projections:
        factors = factor_shapes({name: sizes.projections[name]}, sizes)
        a, b = (rates.matmul_s(sizes.tokens_of(name), *factor, sizes.dtype_bytes) for factor in factors)
        projections += a + b
        if name in _LAST_MATMULS and sizes.compiled:
            last += b
    up, down = (
        sum(_grouped_matmul_seconds(sizes, *factor, rates) for factor in factor_shapes({name: size}, sizes))
        for name, size in sizes.expert_matrices.items()
    )
    return _AdapterSeconds(projections, last, up, down)


def _attention_seconds(sizes: BlockSizes, rates: Rates) -> float:
    """Returns the forward seconds of the attention kernel. `rates.attention` holds for heads of 128 channels."""
    scores = sizes.tokens * sizes.layer.n_heads / sizes.tp * _keys_per_query(sizes)
    softmax = _SOFTMAX_CHANNELS_GPU if sizes.gpu else _SOFTMAX_CHANNELS_CPU
    # "auto" takes the fastest kernel, and a GPU has some that do not pad.
    pads = sizes.may_pad_values and not (sizes.gpu and sizes.attention_backend == "auto")
    width = sizes.layer.head_dim if pads else (sizes.layer.head_dim + sizes.layer.value_head_dim) / 2
    return 4 * scores * (width + softmax) * 128 / (128 + softmax) / rates.attention


def _keys_per_query(sizes: BlockSizes) -> float:
    """Returns the mean number of keys that the kernel computes for a query, including masked ones."""
    seq_len, window = sizes.seq_len, sizes.window
    if not window:
        needs_mask = sizes.gpu and sizes.layer.attention_sinks
        return (seq_len + min(_TILE, seq_len)) / 2 / (_FLEX_EFFICIENCY if needs_mask else 1)
    if sizes.gpu:  # tiles are partly masked at both edges of the window
        masked = min(_TILE, seq_len) * (1 - window / seq_len / 2)
        return (attended_keys(seq_len, window, causal=True) + masked) / _FLEX_EFFICIENCY
    blocks, block_size = sizes.window_blocks
    first_window = window * (window + min(_TILE, window)) / 2
    return (first_window + blocks * block_size * (window + block_size)) / seq_len


def _exposed_ep_seconds(
    sizes: BlockSizes, ac_kind: str, matmuls: dict[str, float], rates: Rates
) -> tuple[float, float]:
    """Returns the seconds of expert parallelism's all-to-alls that nothing overlaps, forward and backward.

    On a GPU they overlap the experts' matmuls, except for the first chunk's dispatch and, in the forward pass, the last
    chunk's combine. Shared experts overlap that combine, and the first dispatch of the backward pass.
    """
    if sizes.ep == 1 or not sizes.layer.is_moe:
        return 0, 0
    experts, cluster = sizes.local_experts, rates.cluster
    all_to_all = experts * cluster.expert_all_to_all_s(sizes.routed_bytes / experts, sizes.ep)
    token_counts = cluster.expert_all_to_all_s(0, sizes.ep)
    saves_tokens, saves_gates = expert_activations_saved(ac_kind, expert_parallel=True)
    backward_dispatch = all_to_all if saves_tokens else 2 * all_to_all  # the gradients, and the tokens again
    forward, backward = 2 * all_to_all, backward_dispatch + all_to_all
    if sizes.gpu:
        weight_gradients = 0 if sizes.frozen else 1
        compute, other_chunks = matmuls["w13"] + matmuls["w2"], 1 - 1 / sizes.expert_chunks
        recomputed = 0 if saves_gates else matmuls["w13"] * other_chunks
        forward -= _EXPERT_OVERLAP * min(2 * all_to_all * other_chunks, compute * other_chunks)
        backward -= _EXPERT_OVERLAP * min(
            backward_dispatch * other_chunks + all_to_all, compute * (weight_gradients + other_chunks) + recomputed
        )
        shared = sum(matmuls.get(name, 0) for name in SHARED_EXPERTS)
        forward -= _EXPERT_OVERLAP * min(all_to_all / sizes.expert_chunks, shared)
        backward -= _EXPERT_OVERLAP * min(backward_dispatch / sizes.expert_chunks, (1 + weight_gradients) * shared)
        token_counts += _STALL_OPERATORS * rates.operator_s
    return forward + token_counts, backward


def _exposed_tp_seconds(
    collective: TpCollective, sizes: BlockSizes, matmuls: dict[str, float], cluster: Cluster
) -> float:
    """Returns the seconds of one tensor-parallel collective that no matmul overlaps."""
    seconds = cluster.collective_s(collective.kind, collective.bytes, sizes.tp, 1)
    scale = cluster.collective_s("all_reduce", 0, sizes.tp, 1) if collective.in_float8 else 0.0  # to agree on one
    hidden = min(_TP_OVERLAP * seconds, sum(matmuls[name] for name in collective.overlaps)) if sizes.gpu else 0
    return scale + seconds - hidden


def _vocab_parallel_seconds(sizes: MicroBatchSizes, loss: LossSizes, cluster: Cluster) -> tuple[float, float]:
    """Returns the seconds of the reduce-scatter and of the all-gather that a vocabulary-parallel module needs."""
    if not loss.vocab_parallel:
        return 0.0, 0.0
    return (
        cluster.collective_s("reduce_scatter", sizes.gathered_bytes, sizes.tp, 1),
        cluster.collective_s("all_gather", sizes.gathered_bytes, sizes.tp, 1),
    )


@lru_cache(maxsize=4096)
def embedding(sizes: MicroBatchSizes, loss: LossSizes, rates: Rates) -> tuple[Seconds, Seconds]:
    """Returns the time of the embedding's forward and backward pass."""
    lookup = 4 * (sizes.gathered_bytes if loss.vocab_parallel else sizes.residual_bytes) / rates.pointwise
    zeroing = loss.vocabulary * sizes.dim * sizes.dtype_bytes / rates.streaming  # its gradient is dense
    reduce_scatter, all_gather = _vocab_parallel_seconds(sizes, loss, rates.cluster)
    forward = Seconds(memory_traffic=lookup, tensor_parallel=reduce_scatter)
    if sizes.frozen:
        return forward, Seconds()
    return forward, Seconds(memory_traffic=lookup + zeroing, tensor_parallel=all_gather)


@lru_cache(maxsize=4096)
def head(sizes: MicroBatchSizes, loss: LossSizes, rates: Rates) -> tuple[Seconds, Seconds]:
    """Returns the time of the final norm, the head and the loss, forward and backward."""
    dtype_bytes, dim, cluster = sizes.dtype_bytes, sizes.dim, rates.cluster
    chunks, weights = max(loss.chunks, 1), loss.vocabulary * dim
    traffic, accumulation_bytes = 10 * sizes.residual_bytes, 0
    # The chunked loss runs two or all three of the matmuls in its forward pass.
    if sizes.frozen:  # there is no third matmul, for the weight gradient
        forward_share = 1.0 if loss.chunks else 1 / 2
    elif loss.chunks == 0:
        forward_share = 1 / 3
    elif loss.saves_logit_gradients:
        forward_share = 2 / 3
    else:  # each chunk's gradient of the head is added to a float32 sum
        forward_share, accumulation_bytes = 1.0, 8 * weights
        traffic += weights * (4 + dtype_bytes)
    matmul = (loss.tokens / chunks, loss.vocabulary, dim, dtype_bytes)
    weight_gradient = 0 if sizes.frozen else rates.matmul_s(*matmul, accumulation_bytes)
    matmuls = chunks * (2 * rates.matmul_s(*matmul) + weight_gradient)

    bytes_per_logit = 3 * dtype_bytes
    if not loss.compiled:
        casts = 12 if dtype_bytes == 2 else 0
        bytes_per_logit = (64 if loss.chunks else 24) + casts
    if not sizes.gpu and 4 * loss.tokens / chunks * loss.vocabulary >= _FRESH_PAGES_BYTES:
        bytes_per_logit *= 2
    # PyTorch's cross-entropy kernels stream whole rows, while the chunked loss is a chain of pointwise kernels.
    logits_s = loss.tokens * loss.vocabulary * bytes_per_logit / (rates.pointwise if loss.chunks else rates.streaming)

    collectives = 0.0
    if loss.vocab_parallel:
        statistics = chunks * cluster.collective_s("all_gather", 8 * loss.tokens * sizes.tp / chunks, sizes.tp, 1)
        collectives = statistics + sum(_vocab_parallel_seconds(sizes, loss, cluster))
    total = Seconds(
        matmul=matmuls,
        memory_traffic=logits_s + traffic / rates.pointwise,
        host=(40 + chunks * (25 if loss.compiled else 40)) * rates.operator_s,
        tensor_parallel=collectives,
    )
    return Seconds().plus(total, forward_share), Seconds().plus(total, 1 - forward_share)


def optimizer(job: PlannedJob, weights: float, blocks: list[tuple[BlockSizes, int]], rates: Rates) -> Seconds:
    """Returns the time of gradient clipping and the optimizer step, on a rank that trains `weights` elements.

    `blocks` are the rank's kinds of block, each with its number.
    """
    settings, layers = job.config.optimizer, sum(count for _, count in blocks)
    fused = settings.implementation == "fused"
    passes = 8 if fused else 23
    bytes_per_weight = 4 * passes + 24 if job.optimizer_upcasts else job.weight_bytes * passes
    step = Seconds(
        memory_traffic=weights * bytes_per_weight / rates.streaming,
        host=(50 + layers * (90 if fused else 180)) * rates.operator_s,
    )
    if settings.name != "Muon":
        return step
    for sizes, count in blocks:  # each rank orthogonalizes the expert matrices that it holds a part of
        if not (of_expert := trained_matrices(sizes)[1]):
            continue
        matrices = count * math.ceil(len(of_expert) * sizes.local_experts / job.layout.expert_shards)
        arithmetic = sum(_newton_schulz_seconds(matrix, rates) for matrix in of_expert) / len(of_expert)
        step = step.plus(Seconds(matmul=arithmetic, host=20 * rates.operator_s), matrices)
    # In one round, each rank of the stage gathers one matrix, orthogonalizes it, and sends it to every replica. The
    # largest matrices come first, and a round takes as long as its largest.
    shapes = [size for sizes, count in blocks for size in trained_matrices(sizes)[0] for _ in range(count)]
    ranks = job.layout.world_size // job.layout.pp
    for largest in sorted(shapes, key=math.prod, reverse=True)[::ranks]:
        size = math.prod(largest) * (job.sizes.dtype_bytes if job.sizes.gpu else 4)
        sends = sum(rates.cluster.collective_s("all_to_all", n * size, ranks, 1) for n in (1, job.layout.dp_replicate))
        step = step.plus(Seconds(matmul=_newton_schulz_seconds(largest, rates), data_parallel=sends))
    return step


def _newton_schulz_seconds(matrix: tuple[int, int], rates: Rates) -> float:
    """Returns the seconds of the five iterations in which Muon orthogonalizes one matrix."""
    short, long = sorted(matrix)
    return 5 * (4 * short**2 * long + 2 * short**3) / rates.matmul
