"""Models the memory that the embedding, one block and the head allocate for one micro-batch.

A module's footprint has two parts: what it saves for the backward pass, and what is alive at each point where a pass
may peak. Each figure is a sum of tensor sizes in bytes, counted from the code in `titan/models`. The tests compare them
with the tensors that a real step allocates.
"""

import math
from functools import cache
from typing import NamedTuple

from titan.plan import adapters, attention_footprints
from titan.plan.live_bytes import Footprint, LiveBytes, norm_backward, norm_saved, projection_input_saved
from titan.plan.sizes import DENSE, ROUTED_EXPERTS, SHARED_EXPERTS, BlockSizes, LossSizes, MicroBatchSizes, ceil_div
from titan.spec.exchange import expert_activations_saved


class _FeedForwardFootprint(NamedTuple):
    """The bytes of a block's dense feed-forward network, or of its router. The norm before it is not included."""

    saved: int
    weight_gradients: int
    backward: tuple[LiveBytes, ...]  # these include what is still saved
    temporaries: int = 0  # in the forward pass, if everything is saved
    checkpointed_temporaries: int = 0  # in the forward pass, under activation checkpointing


def _router_scores(sizes: BlockSizes) -> int:
    """Returns the bytes of one float32 number for each token and expert."""
    return 4 * sizes.own_tokens * sizes.layer.n_experts


def _swiglu(sizes: BlockSizes, projections: tuple[str, ...], inputs: int) -> _FeedForwardFootprint:
    """Describes a dense layer's network or the shared experts, which save `inputs` bytes of their input."""
    w1, w3, w2 = projections
    residual, gathered, gate = sizes.residual_bytes, sizes.input_bytes(w1), sizes.output_bytes(w1)
    # Eager mode saves the gate and up projections, the activation and the product. The compiler recomputes the
    # activation, and also the product if it can fuse that into a cast to float8.
    gate_tensors = 4
    if sizes.compiled:
        gate_tensors = 2 if sizes.float8 else 3
    if not sizes.saves_input(w2):
        gate_tensors -= 1
    inputs += adapters.saved(sizes, (w1, w3))
    saved = inputs + gate_tensors * gate + adapters.saved(sizes, (w2,))
    matrix, matrices = sizes.gradient_bytes(w2), sizes.gradient_bytes(*projections)
    gathered_gradient = gathered if gathered > residual else 0
    product = 0 if sizes.saves_input(w2) else gate  # if it is not saved
    of_adapter = adapters.forward_temporaries(sizes, w2)
    backward = (
        LiveBytes(saved + product + of_adapter),  # activation checkpointing repeats the adapter's forward pass
        LiveBytes(saved + gathered_gradient + gate + adapters.input_gradient(sizes, w2), gradients=matrix),
        LiveBytes(inputs + (gate_tensors + (2 if sizes.saves_input(w2) else 3)) * gate, gradients=matrix),
        LiveBytes(inputs + gate + 2 * gathered, gradients=matrices),
    )
    temporaries = gathered + 2 * residual + product + of_adapter, gathered + 3 * gate + of_adapter
    return _FeedForwardFootprint(saved, matrices, backward, *temporaries)


def _transposed_weights(sizes: BlockSizes, projections: tuple[str, ...]) -> int:
    """Returns the bytes of those float8 weights among `projections` that the forward pass transposes and saves."""
    if not sizes.compiled or sizes.caches_transposes:
        return 0
    return sum(math.prod(sizes.projections[name]) for name in sizes.float8.intersection(projections))


def _router(sizes: BlockSizes) -> _FeedForwardFootprint:
    """The router saves its input, two numbers for each token and expert, and its choices with their scores."""
    residual, scores = sizes.residual_bytes, _router_scores(sizes)
    saved = residual + 2 * scores + 12 * sizes.routed_tokens
    if sizes.frozen:  # only weight gradients would need the input, or the scores that weight the biases
        return _FeedForwardFootprint(saved - residual, 0, (LiveBytes(saved + 2 * residual + scores),))
    matrix = sizes.layer.n_experts * sizes.dim * sizes.dtype_bytes
    if sizes.layer.moe_bias:  # the experts' output biases are as large as the router, and are weighted here
        saved, matrix = saved + scores * sizes.dtype_bytes // 4, 2 * matrix
    return _FeedForwardFootprint(saved, matrix, (LiveBytes(saved + 3 * residual + scores, gradients=matrix),))


def _shared_experts(sizes: BlockSizes, ac_kind: str, memory_budget: float) -> _FeedForwardFootprint:
    """Describes the shared experts, which are checkpointed by themselves. Their input is counted elsewhere."""
    if not sizes.layer.n_shared_experts:
        return _FeedForwardFootprint(0, 0, ())
    whole, gate = _swiglu(sizes, SHARED_EXPERTS, inputs=0), sizes.shared_gate_bytes
    everything = whole.saved + _transposed_weights(sizes, SHARED_EXPERTS)
    never_read = 0 if sizes.compiled else sizes.residual_bytes  # eager mode also saves the output of w2
    saved = {
        "none": everything,
        "memory_budget": round(memory_budget * everything),
        "pointwise": 2 * gate + never_read,
        "op": gate + never_read,
        "full": 0,
    }
    return whole._replace(saved=saved[ac_kind])


def _add_experts(sizes: BlockSizes, ac_kind: str, up_to_router: Footprint, shared: _FeedForwardFootprint) -> Footprint:
    """Returns the footprint of a whole MoE block, given that of the block up to and including its router."""
    residual, routed, gate, chunks = sizes.residual_bytes, sizes.routed_bytes, sizes.gate_bytes, sizes.expert_chunks
    expert_parallel, has_shared = sizes.ep > 1, sizes.layer.n_shared_experts > 0
    saves_tokens, saves_gates = expert_activations_saved(ac_kind, expert_parallel)
    needs_tokens = sizes.is_trained(ROUTED_EXPERTS[0]) or not saves_gates
    dispatches_again, saves_tokens = needs_tokens and not saves_tokens, needs_tokens and saves_tokens
    down, matrices = sizes.expert_gradient_bytes(ROUTED_EXPERTS[1]), sizes.expert_gradient_bytes(*ROUTED_EXPERTS)
    normed_input = 0 if ac_kind == "none" and not sizes.frozen else residual  # else the router has saved it already
    shared_needs_input = has_shared and (ac_kind != "none" or sizes.saves_input(*SHARED_EXPERTS[:2]))
    permutation = ((32 if expert_parallel else 24) + sizes.dtype_bytes) * sizes.routed_tokens  # indices and scores
    saved_gates, temporary_gates = (2 * gate, 0.0) if saves_gates else (0, 2 * gate / chunks)
    held = up_to_router.saved.activations + permutation + saved_gates
    saved = held + (routed if saves_tokens else 0) + (normed_input if shared_needs_input or dispatches_again else 0)
    # The combine all-to-all sends the experts' outputs from one buffer and receives them in another.
    outputs = 2 * routed if expert_parallel else routed
    earlier_outputs = outputs - routed / chunks  # while the last chunk is computed
    unpermuted = 0 if sizes.compiled else routed  # eager mode unpermutes the outputs before it sums them
    forward_gates, backward_gates = (count * gate / chunks for count in _activation_temporaries(sizes))
    # An adapter's product for one chunk is as large as the frozen matrix's, to which it is then added.
    low_rank_gradients, low_rank_outputs = (routed / chunks if sizes.adapter_rank(one) else 0 for one in ROUTED_EXPERTS)
    shared_output = residual if has_shared else 0  # in the backward pass, the gradient of their input

    base = held + normed_input + residual + routed
    forward = (
        base + earlier_outputs + temporary_gates + forward_gates,
        base + outputs + gate / chunks + low_rank_outputs,
        base + routed + unpermuted + (1 if sizes.compiled else 2) * residual + shared.saved + shared_output,
    )
    # The routed tokens and their gradients are dispatched while the shared experts run.
    dispatched = saved + residual + (2 if dispatches_again else 1) * routed
    base = dispatched + 3 * gate + shared_output  # with the gradients of the gate, the up projection and the activation
    # Without large weight gradients, the peak comes while the last two chunks are dispatched and the others combined.
    in_flight = 0.0
    if sizes.frozen and chunks > 2:
        in_flight = routed + (chunks - 2 + 2 * (2 if dispatches_again else 1)) * routed / chunks
    routed_backward = (
        LiveBytes(base + in_flight),
        LiveBytes(base + earlier_outputs + temporary_gates + backward_gates),
        LiveBytes(base + outputs + low_rank_gradients),
        # Autograd gets the weight gradients only at the end. Until then none is accumulated, so they count here.
        LiveBytes(base + outputs + down),
        LiveBytes(base + outputs - routed - gate + matrices),
        LiveBytes(base + unpermuted + residual - gate + matrices),
        *(point.plus(gradients=matrices) for point in up_to_router.backward),
    )
    backward = (
        *(point.plus(dispatched + outputs - routed) for point in shared.backward),
        *(point.plus(gradients=shared.weight_gradients) for point in routed_backward),
    )
    return Footprint(LiveBytes(saved + shared.saved), (*up_to_router.forward, *map(LiveBytes, forward)), backward)


def _activation_temporaries(sizes: BlockSizes) -> tuple[int, int]:
    """Returns how many tensors of the gate's size the routed experts' activation makes, forward and backward."""
    if sizes.compiled:
        return 1, 1
    forward, backward = (4, 10) if sizes.layer.swiglu_limit else (2, 7)
    return (forward + 1, backward + 2) if sizes.layer.moe_bias else (forward, backward)


@cache
def block(sizes: BlockSizes, ac_kind: str, memory_budget: float) -> Footprint:
    """Returns the footprint of one block that uses the activation checkpointing `ac_kind`."""
    residual, is_moe = sizes.residual_bytes, sizes.layer.is_moe

    # What the block saves without activation checkpointing, in forward order.
    attention = attention_footprints.attention(sizes)
    norm = norm_saved(sizes, sizes.compiled, residual)
    ffn = _router(sizes) if is_moe else _swiglu(sizes, DENSE, projection_input_saved(sizes, "w1", "w3"))
    everything = attention.saved + norm + ffn.saved + _transposed_weights(sizes, DENSE)

    saved, never_read = _saved_with_checkpointing(sizes, ac_kind, memory_budget, everything)
    temporaries = ffn.temporaries if saved == everything else ffn.checkpointed_temporaries
    forward = max(saved, residual) + residual + temporaries

    # The compiler recomputes a tensor only when it is needed.
    before_ffn = attention.saved + norm
    if sizes.compiled and ac_kind in ("op", "pointwise"):
        selected = attention_footprints.selectively_saved(sizes, ac_kind)
        before_ffn = selected if is_moe else before_ffn - attention.recomputed_late
    if ac_kind != "none":
        before_ffn += adapters.recomputed_terms(sizes, ("w1", "w3"))
    # The backward pass of: the feed-forward network, its norm, and attention.
    ffn_norm = LiveBytes(attention.saved + residual + norm_backward(sizes, sizes.compiled, residual))
    backward = (
        *(point.plus(before_ffn + residual + never_read) for point in ffn.backward),
        *(point.plus(never_read, ffn.weight_gradients) for point in (ffn_norm, *attention.backward)),
    )
    footprint = Footprint(LiveBytes(saved), (LiveBytes(forward),), backward)
    if not is_moe:
        return footprint
    return _add_experts(sizes, ac_kind, footprint, _shared_experts(sizes, ac_kind, memory_budget))


def _saved_with_checkpointing(
    sizes: BlockSizes, ac_kind: str, memory_budget: float, everything: int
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
    attention = attention_footprints.selectively_saved(sizes, ac_kind)
    dropped = sizes.dropped_by_op if ac_kind == "op" else []
    never_read = 0  # eager mode also saves the output of a region's last matmul, and of its reduce-scatter
    if sizes.layer.is_moe:
        if sizes.layer.moe_bias and not sizes.compiled and "b2" not in dropped:
            never_read = residual
        logits = 0 if "router" in dropped else _router_scores(sizes)
        return attention + logits + routing + never_read, never_read
    if not sizes.compiled:
        never_read = (0 if "w2" in dropped else sizes.gathered_bytes) + (residual if sizes.tp > 1 else 0)
    gates = sizes.gate_bytes * (2 if ac_kind == "pointwise" else 1)
    return attention + gates + never_read, never_read


@cache
def embedding(sizes: MicroBatchSizes, loss: LossSizes) -> Footprint:
    """Returns the footprint of the embedding. A vocabulary-parallel one looks up the tokens of all its ranks."""
    weight = loss.vocabulary * sizes.dim * sizes.dtype_bytes
    all_tokens = sizes.gathered_bytes if loss.vocab_parallel else 0
    lookup = LiveBytes(sizes.residual_bytes + 2 * all_tokens)
    if sizes.frozen:
        return Footprint(LiveBytes(0), (lookup,), ())
    weight_gradient = LiveBytes(max(sizes.residual_bytes, all_tokens), gradients=weight)
    return Footprint(LiveBytes(0), (lookup,), (lookup, weight_gradient))


@cache
def head(sizes: MicroBatchSizes, loss: LossSizes) -> Footprint:
    """Returns the footprint of the final norm, the head and the loss.

    The chunked loss's float32 gradient of the head is counted as logits.
    """
    dtype_bytes = sizes.dtype_bytes
    norm = norm_saved(sizes, False, sizes.residual_bytes)
    hidden = loss.tokens * sizes.dim * dtype_bytes
    weights = 0 if sizes.frozen else loss.vocabulary * sizes.dim  # those that get a gradient
    gradient = weights * dtype_bytes
    final_norm = LiveBytes(norm_backward(sizes, False, sizes.residual_bytes), gradients=gradient)
    if loss.chunks == 0:
        logits = loss.tokens * loss.vocabulary
        # In bytes per logit. Eager cross-entropy saves a float32 log-softmax, and its backward pass makes two more.
        if loss.compiled:
            saved, forward, backward = dtype_bytes, dtype_bytes, 2 * dtype_bytes
        else:
            before_upcast = dtype_bytes if dtype_bytes < 4 else 0
            saved, forward, backward = 4, 8 + before_upcast, 12
        saved_hidden = 0 if sizes.frozen else hidden
        return Footprint(
            LiveBytes(norm + saved_hidden, saved * logits),
            (LiveBytes(norm + hidden, forward * logits),),
            (
                LiveBytes(norm + saved_hidden, backward * logits),
                LiveBytes(norm + saved_hidden + hidden, dtype_bytes * logits, gradient),
                final_norm,
            ),
        )
    chunk_logits = ceil_div(loss.tokens, loss.chunks) * loss.vocabulary
    temporaries = 0 if loss.compiled else 13  # bytes per logit: a mask and three float32 copies
    if loss.saves_logit_gradients:
        saved = dtype_bytes * loss.tokens * loss.vocabulary
        return Footprint(
            LiveBytes(norm + 2 * hidden, saved),
            (LiveBytes(norm + 2 * hidden, saved + temporaries * chunk_logits), LiveBytes(norm + 3 * hidden, saved)),
            (LiveBytes(norm + 3 * hidden, saved, gradient), final_norm),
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
        (LiveBytes(norm + hidden, before_downcast, gradient), final_norm),
    )
