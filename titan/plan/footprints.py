"""Models the memory that the embedding, one block and the head allocate for one micro-batch.

A module's footprint has two parts: what it saves for the backward pass, and what is alive at each point where a pass
may peak. Each figure is a sum of tensor sizes in bytes, counted from the code in `titan/models`. The tests compare them
with the tensors that a real step allocates.
"""

import math
from functools import cache
from typing import NamedTuple

from titan.plan.sizes import LossSizes, MicroBatchSizes, ceil_div
from titan.spec.exchange import expert_activations_saved


class LiveBytes(NamedTuple):
    """The bytes that one module holds at one point of a pass."""

    activations: float
    logits: float = 0
    gradients: float = 0  # of its weights, computed so far in this backward pass


class Footprint(NamedTuple):
    saved: LiveBytes  # from the forward pass until the backward pass
    forward: tuple[LiveBytes, ...]  # the points at which each pass may peak, in their order
    backward: tuple[LiveBytes, ...]


class _FeedForwardFootprint(NamedTuple):
    """The bytes of a block's dense feed-forward network, or of its router. The norm before it is not included."""

    saved: int
    weight_gradients: int
    backward: tuple[LiveBytes, ...]  # these include what is still saved
    temporaries: int = 0  # in the forward pass, if everything is saved
    checkpointed_temporaries: int = 0  # in the forward pass, under activation checkpointing


def _norm_saved(sizes: MicroBatchSizes, compiled: bool, input_bytes: int) -> int:
    """Returns the bytes that a norm saves: its input, or in eager mode on a CPU two float32 copies of it."""
    return input_bytes if compiled or sizes.gpu else 8 * input_bytes // sizes.dtype_bytes


def _norm_backward(sizes: MicroBatchSizes, compiled: bool, input_bytes: int) -> int:
    """Returns the peak bytes of a norm's backward pass, including what it saved and the incoming gradient."""
    return 3 * input_bytes if compiled or sizes.gpu else 20 * input_bytes // sizes.dtype_bytes


def _window_saved(sizes: MicroBatchSizes) -> int:
    """Returns the extra bytes that a CPU's sliding-window attention saves: each block's inputs, and a second output."""
    blocks, block_size = sizes.window_blocks
    if not blocks:
        return 0
    per_block = block_size * sizes.query_bytes + 2 * (sizes.window + block_size) * sizes.key_bytes
    return blocks * per_block // sizes.seq_len + sizes.query_bytes


def _attention_saved(sizes: MicroBatchSizes) -> int:
    """Returns the bytes that the attention kernel saves: queries, keys, values, the output and its log-sum-exp."""
    outputs = 2 if sizes.cp > 1 else 1  # context parallelism holds the output before and after its all-to-all
    log_sum_exp = 4 * sizes.tokens * sizes.shape.n_heads // sizes.tp
    return 2 * sizes.key_bytes + sizes.query_bytes * (1 + outputs) + log_sum_exp


def _projection_input_saved(sizes: MicroBatchSizes) -> int:
    """Returns the bytes that a group of column-parallel projections saves of its input."""
    if sizes.compiled and sizes.float8:  # the compiler saves it in float8
        return sizes.gathered_bytes // 2 if sizes.tp > 1 else sizes.residual_bytes // 4
    return sizes.gathered_bytes


def _router_scores(sizes: MicroBatchSizes) -> int:
    """Returns the bytes of one float32 number for each token and expert."""
    return 4 * sizes.tokens // sizes.tp * sizes.shape.n_experts


def _dense_feed_forward(sizes: MicroBatchSizes) -> _FeedForwardFootprint:
    residual, gathered, gate = sizes.residual_bytes, sizes.gathered_bytes, sizes.gate_bytes
    # Eager mode saves the gate and up projections, the activation and the product. The compiler recomputes the
    # activation, and also the product if it can fuse that into a cast to float8.
    gate_tensors = 4
    if sizes.compiled:
        gate_tensors = 2 if sizes.float8 else 3
    inputs = _projection_input_saved(sizes)
    saved = inputs + gate_tensors * gate
    matrix = math.prod(sizes.projections["w2"]) * sizes.dtype_bytes
    gathered_gradient = gathered if sizes.tp > 1 else 0
    backward = (
        LiveBytes(saved + gathered_gradient + gate, gradients=matrix),
        LiveBytes(saved + 2 * gate, gradients=matrix),
        LiveBytes(inputs + gate + 2 * gathered, gradients=3 * matrix),
    )
    return _FeedForwardFootprint(saved, 3 * matrix, backward, gathered + 2 * residual, gathered + 3 * gate)


def _router(sizes: MicroBatchSizes) -> _FeedForwardFootprint:
    """The router saves its input, two numbers for each token and expert, and its choices with their scores."""
    residual, scores = sizes.residual_bytes, _router_scores(sizes)
    saved = residual + 2 * scores + 12 * sizes.routed_tokens
    matrix = sizes.shape.n_experts * sizes.shape.dim * sizes.dtype_bytes
    return _FeedForwardFootprint(saved, matrix, (LiveBytes(saved + 3 * residual + scores, gradients=matrix),))


def _add_experts(sizes: MicroBatchSizes, ac_kind: str, up_to_router: Footprint) -> Footprint:
    """Returns the footprint of a whole MoE block, given that of the block up to and including its router."""
    residual, routed, gate, chunks = sizes.residual_bytes, sizes.routed_bytes, sizes.gate_bytes, sizes.expert_chunks
    expert_parallel = sizes.ep > 1
    saves_tokens, saves_gates = expert_activations_saved(ac_kind, expert_parallel)
    matrix = sizes.local_experts * sizes.shape.dim * sizes.shape.ffn_dim * sizes.dtype_bytes
    normed_input = 0 if ac_kind == "none" else residual  # without checkpointing, the router has saved it already
    permutation = ((32 if expert_parallel else 24) + sizes.dtype_bytes) * sizes.routed_tokens  # indices and scores
    saved_gates, temporary_gates = (2 * gate, 0.0) if saves_gates else (0, 2 * gate / chunks)
    held = up_to_router.saved.activations + permutation + saved_gates
    saved = held + (routed if saves_tokens else normed_input)
    # The combine all-to-all sends the experts' outputs from one buffer and receives them in another.
    outputs = 2 * routed if expert_parallel else routed
    earlier_outputs = outputs - routed / chunks  # while the last chunk is computed
    unpermuted = 0 if sizes.compiled else routed  # eager mode unpermutes the outputs before it sums them

    base = held + normed_input + residual + routed
    forward = (
        base + earlier_outputs + temporary_gates + (1 if sizes.compiled else 2) * gate / chunks,
        base + outputs + gate / chunks,
        base + routed + unpermuted + (1 if sizes.compiled else 2) * residual,
    )
    # The routed tokens and their gradients, and the gradients of the gate, the up projection and the activation.
    base = saved + residual + (1 if saves_tokens else 2) * routed + 3 * gate
    backward = (
        LiveBytes(base + earlier_outputs + temporary_gates + (1 if sizes.compiled else 7) * gate / chunks),
        # Autograd gets the weight gradients only at the end. Until then none is accumulated, so they count here.
        LiveBytes(base + outputs + matrix),
        LiveBytes(base + outputs - routed - gate + 3 * matrix),
        LiveBytes(base + unpermuted + residual - gate + 3 * matrix),
        *(point._replace(gradients=point.gradients + 3 * matrix) for point in up_to_router.backward),
    )
    return Footprint(LiveBytes(saved), (*up_to_router.forward, *map(LiveBytes, forward)), backward)


@cache
def block(sizes: MicroBatchSizes, ac_kind: str, memory_budget: float) -> Footprint:
    """Returns the footprint of one block that uses the activation checkpointing `ac_kind`."""
    residual, gathered, queries, keys = sizes.residual_bytes, sizes.gathered_bytes, sizes.query_bytes, sizes.key_bytes
    is_moe = sizes.shape.n_experts > 0

    # What the block saves without activation checkpointing, in forward order.
    norm = _norm_saved(sizes, sizes.compiled, residual)
    up_to_qkv = norm + _projection_input_saved(sizes)
    qk_norms = qk_norm_backward = 0
    if sizes.shape.qk_norm:
        qk_norms = _norm_saved(sizes, sizes.compiled, queries + sizes.projected_key_bytes)
        qk_norm_backward = _norm_backward(sizes, sizes.compiled, queries)
    window = _window_saved(sizes)
    attention = up_to_qkv + qk_norms + _attention_saved(sizes) + window
    ffn = _router(sizes) if is_moe else _dense_feed_forward(sizes)
    everything = attention + norm + ffn.saved
    if sizes.compiled and not sizes.caches_transposes:  # the forward pass transposes these float8 weights
        everything += sum(math.prod(sizes.projections[name]) for name in {"w1", "w2", "w3"} & sizes.float8)

    saved, never_read = _saved_with_checkpointing(sizes, ac_kind, memory_budget, everything)
    temporaries = ffn.temporaries if saved == everything else ffn.checkpointed_temporaries
    forward = max(saved, residual) + residual + temporaries

    # The compiler recomputes a tensor only when it is needed. In a dense block, that puts off only the QK norms.
    before_ffn = attention + norm
    if sizes.compiled and ac_kind in ("op", "pointwise"):
        before_ffn = _selective_attention_saved(sizes, ac_kind) if is_moe else before_ffn - qk_norms
    rope = 0 if sizes.compiled else 12 * queries // sizes.dtype_bytes  # three float32 temporaries
    weight = {name: math.prod(sizes.projections[name]) * sizes.dtype_bytes for name in ("wq", "wk", "wv", "wo")}
    ffn_and_wo = ffn.weight_gradients + weight["wo"]
    # The backward pass of: the feed-forward network, its norm, attention, RoPE, the QK norms and the QKV projections.
    backward: tuple[LiveBytes, ...] = (
        *(point._replace(activations=before_ffn + residual + point.activations) for point in ffn.backward),
        LiveBytes(
            attention + residual + _norm_backward(sizes, sizes.compiled, residual), gradients=ffn.weight_gradients
        ),
        LiveBytes(attention + residual + 2 * queries + 2 * keys + window, gradients=ffn_and_wo),
        LiveBytes(up_to_qkv + qk_norms + residual + queries + rope, gradients=ffn_and_wo),
        LiveBytes(up_to_qkv + residual + qk_norm_backward, gradients=ffn_and_wo),
        LiveBytes(up_to_qkv + 2 * residual + 2 * gathered, gradients=ffn.weight_gradients + sum(weight.values())),
    )
    backward = tuple(point._replace(activations=point.activations + never_read) for point in backward)
    footprint = Footprint(LiveBytes(saved), (LiveBytes(forward),), backward)
    return _add_experts(sizes, ac_kind, footprint) if is_moe else footprint


def _selective_attention_saved(sizes: MicroBatchSizes, ac_kind: str) -> int:
    """Returns the bytes that selective activation checkpointing saves of a block's input and its attention."""
    saves_every_matmul = ac_kind == "pointwise"
    saves_keys_and_values = saves_every_matmul or sizes.projection_plans[0].fused_forward
    qkv_outputs = sizes.query_bytes + sizes.projected_key_bytes * (2 if saves_keys_and_values else 1)
    saved = sizes.residual_bytes + _attention_saved(sizes)
    if sizes.cp == 1:  # the kernel's inputs are recomputed from the projections' outputs
        saved += qkv_outputs - sizes.query_bytes - 2 * sizes.key_bytes
    elif not sizes.compiled:  # the all-to-all's outputs are saved, and only the compiler drops its inputs
        saved += qkv_outputs
    if saves_every_matmul and not (sizes.compiled and sizes.tp > 1):
        saved += sizes.gathered_bytes  # the output of wo
    if sizes.tp > 1:
        saved += sizes.residual_bytes  # the output of its reduce-scatter
    return saved


def _saved_with_checkpointing(
    sizes: MicroBatchSizes, ac_kind: str, memory_budget: float, everything: int
) -> tuple[float, int]:
    """Returns the bytes that a block saves, and how many of them its backward pass holds but never reads.

    `everything` is what the block saves without activation checkpointing.
    """
    residual = sizes.residual_bytes
    if ac_kind == "none":
        return everything, 0
    routing = (8 if sizes.compiled else 12) * sizes.routed_tokens  # the router's choices are never recomputed
    if ac_kind == "full":
        return residual + routing, 0
    if ac_kind == "memory_budget":
        return residual + memory_budget * (everything - residual), 0
    attention = _selective_attention_saved(sizes, ac_kind)
    if sizes.shape.n_experts:
        return attention + _router_scores(sizes) + routing, 0
    never_read = 0
    if not sizes.compiled:  # eager mode also saves the outputs of w2 and of its reduce-scatter
        never_read = sizes.gathered_bytes + (residual if sizes.tp > 1 else 0)
    gates = sizes.gate_bytes * (2 if ac_kind == "pointwise" else 1)
    return attention + gates + never_read, never_read


@cache
def embedding(sizes: MicroBatchSizes, loss: LossSizes) -> Footprint:
    """Returns the footprint of the embedding. A vocabulary-parallel one looks up the tokens of all its ranks."""
    weight = loss.vocabulary * sizes.shape.dim * sizes.dtype_bytes
    all_tokens = sizes.gathered_bytes if loss.vocab_parallel else 0
    lookup = LiveBytes(sizes.residual_bytes + 2 * all_tokens)
    weight_gradient = LiveBytes(max(sizes.residual_bytes, all_tokens), gradients=weight)
    return Footprint(LiveBytes(0), (lookup,), (lookup, weight_gradient))


@cache
def head(sizes: MicroBatchSizes, loss: LossSizes) -> Footprint:
    """Returns the footprint of the final norm, the head and the loss.

    The chunked loss's float32 gradient of the head is counted as logits.
    """
    dtype_bytes = sizes.dtype_bytes
    norm = _norm_saved(sizes, False, sizes.residual_bytes)
    hidden = loss.tokens * sizes.shape.dim * dtype_bytes
    weights = loss.vocabulary * sizes.shape.dim
    gradient = weights * dtype_bytes
    norm_backward = LiveBytes(_norm_backward(sizes, False, sizes.residual_bytes), gradients=gradient)
    if loss.chunks == 0:
        logits = loss.tokens * loss.vocabulary
        # In bytes per logit. Eager cross-entropy saves a float32 log-softmax, and its backward pass makes two more.
        if loss.compiled:
            saved, forward, backward = dtype_bytes, dtype_bytes, 2 * dtype_bytes
        else:
            before_upcast = dtype_bytes if dtype_bytes < 4 else 0
            saved, forward, backward = 4, 8 + before_upcast, 12
        return Footprint(
            LiveBytes(norm + hidden, saved * logits),
            (LiveBytes(norm + hidden, forward * logits),),
            (
                LiveBytes(norm + hidden, backward * logits),
                LiveBytes(norm + 2 * hidden, dtype_bytes * logits, gradient),
                norm_backward,
            ),
        )
    chunk_logits = ceil_div(loss.tokens, loss.chunks) * loss.vocabulary
    temporaries = 0 if loss.compiled else 13  # bytes per logit: a mask and three float32 copies
    if loss.saves_logit_gradients:
        saved = dtype_bytes * loss.tokens * loss.vocabulary
        return Footprint(
            LiveBytes(norm + 2 * hidden, saved),
            (LiveBytes(norm + 2 * hidden, saved + temporaries * chunk_logits), LiveBytes(norm + 3 * hidden, saved)),
            (LiveBytes(norm + 3 * hidden, saved, gradient), norm_backward),
        )
    # The forward pass peaks in its last chunk, when the earlier chunks have left their gradients.
    float32_gradient = 4 * weights
    earlier_share = 1 - 1 / loss.chunks
    earlier_gradient = float32_gradient if loss.chunks > 1 else 0
    before_downcast = float32_gradient if dtype_bytes < 4 else 0
    last_chunk = (dtype_bytes + temporaries) * chunk_logits
    return Footprint(
        LiveBytes(norm + hidden, float32_gradient),
        (
            LiveBytes(norm + hidden * (1 + earlier_share), last_chunk + earlier_gradient),
            LiveBytes(norm + 2 * hidden, dtype_bytes * chunk_logits + float32_gradient),
            LiveBytes(norm + 3 * hidden, float32_gradient),
        ),
        (LiveBytes(norm + hidden, before_downcast, gradient), norm_backward),
    )
