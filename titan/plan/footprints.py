"""What the embedding, a block and the head allocate for one micro-batch, read off the model's code."""

from functools import cache
from typing import NamedTuple

from titan.plan.job import LossSlice, Slice


class Moment(NamedTuple):
    """Bytes that one module holds at some point of a pass."""

    activations: float
    logits: float = 0
    gradients: float = 0  # of its weights, made so far in this backward pass


class Footprint(NamedTuple):
    kept: Moment  # from the forward pass to the backward pass
    forward: tuple[Moment, ...]  # the fullest points of each pass
    backward: tuple[Moment, ...]


def _norm_keeps(part: Slice, fused: bool) -> int:
    """A fused norm keeps its input. The CPU's eager one keeps that and the normalized rows, both in float32."""
    return part.stream if fused or part.gpu else 8 * part.stream // part.width


def _norm_backward(part: Slice, fused: bool) -> int:
    """The most that a norm's backward pass holds, with what it kept and the gradient that it was handed."""
    return 3 * part.stream if fused or part.gpu else 20 * part.stream // part.width


@cache
def block(part: Slice, recomputation: str, budget: float) -> Footprint:
    stream, gathered, keys, gate = part.stream, part.gathered, part.keys, part.gate
    weight = {name: rows * columns * part.width for name, (rows, columns) in part.matmuls.items()}
    norm = _norm_keeps(part, part.fused)
    log_sums = 4 * part.tokens * part.shape.n_heads // part.tp
    # Queries, keys, values and the result; context parallelism holds the result before and after its exchange.
    attention = stream + 2 * keys + stream * (2 if part.cp > 1 else 1) + log_sums
    if not part.fused:  # both projections of the gate, the activation and the product
        matmul_input, gates = gathered, 4 * gate
    elif part.float8:  # the compiler redoes what it can fuse into a cast, and keeps the rest in float8
        matmul_input, gates = (gathered // 2 if part.tp > 1 else stream // 4), 2 * gate
    else:
        matmul_input, gates = gathered, 3 * gate
    first_half = norm + matmul_input + attention
    whole = first_half + norm + matmul_input + gates

    kept, unused = _kept(part, recomputation, budget, attention, whole)
    feed_forward = weight["w1"] + weight["w2"] + weight["w3"]
    gathered_gradient = gathered if part.tp > 1 else 0
    rotation = 0 if part.fused else 12 * stream // part.width  # three float32 temporaries
    backward = (
        Moment(whole + stream + gathered_gradient + gate, gradients=weight["w2"]),
        Moment(whole + stream + 2 * gate, gradients=weight["w2"]),
        Moment(whole - gates + stream + gate + 2 * gathered, gradients=feed_forward),
        Moment(first_half + stream + _norm_backward(part, part.fused), gradients=feed_forward),
        Moment(first_half + 3 * stream + 2 * keys, gradients=feed_forward + weight["wo"]),
        Moment(norm + matmul_input + 2 * stream + rotation, gradients=feed_forward + weight["wo"]),
        Moment(norm + matmul_input + 2 * stream + 2 * gathered, gradients=sum(weight.values())),
    )
    forward = max(kept, stream) + stream + gathered + (2 * stream if kept == whole else 3 * gate)
    return Footprint(
        Moment(kept),
        (Moment(forward),),
        tuple(moment._replace(activations=moment.activations + unused) for moment in backward),
    )


def _kept(part: Slice, recomputation: str, budget: float, attention: int, whole: int) -> tuple[float, int]:
    """The bytes that a block keeps, and those of them that lie beside what its backward pass computes again."""
    stream, gathered = part.stream, part.gathered
    if recomputation == "none":
        return whole, 0
    if recomputation == "full":
        return stream, 0
    if recomputation == "memory_budget":
        return stream + budget * (whole - stream), 0
    every = recomputation == "pointwise"
    projections = stream + part.projected_keys * (2 if every or part.exchanges[0].joined_forward else 1)
    scattered = stream if part.tp > 1 else 0
    if part.cp > 1:  # the exchanged tensors are kept, so the compiler drops the projections that they came from
        mixing = attention + (0 if part.fused else projections)
    else:
        mixing = attention - stream - 2 * part.keys + projections
    projected = gathered if every and not (part.fused and part.tp > 1) else 0
    # Eager mode also keeps the block's last results, which the backward pass never asks for.
    unused = 0 if part.fused else gathered + scattered
    return stream + mixing + projected + scattered + part.gate * (2 if every else 1) + unused, unused


@cache
def embedding(part: Slice, loss: LossSlice) -> Footprint:
    weight = loss.vocabulary * part.shape.dim * part.width
    all_tokens = part.gathered if loss.split else 0
    backward = (Moment(part.stream + 2 * all_tokens), Moment(max(part.stream, all_tokens), gradients=weight))
    return Footprint(Moment(0), (Moment(part.stream + 2 * all_tokens),), backward)


@cache
def head(part: Slice, loss: LossSlice) -> Footprint:
    """With the last norm. The chunked loss's float32 gradient of the head counts as logits."""
    norm, width = _norm_keeps(part, fused=False), part.width
    hidden = loss.tokens * part.shape.dim * width
    weights = loss.vocabulary * part.shape.dim
    last = Moment(_norm_backward(part, fused=False), gradients=weights * width)
    if loss.chunks == 0:
        logits = loss.tokens * loss.vocabulary
        # Eager cross-entropy keeps a float32 log-softmax, and its backward pass makes two more of that size.
        kept, forward, backward = (width, width, 2 * width) if loss.fused else (4, 8 + width % 4, 12)
        return Footprint(
            Moment(norm + hidden, kept * logits),
            (Moment(norm + hidden, forward * logits),),
            (
                Moment(norm + hidden, backward * logits),
                Moment(norm + 2 * hidden, width * logits, weights * width),
                last,
            ),
        )
    logits = -(-loss.tokens // loss.chunks) * loss.vocabulary
    temporaries = 0 if loss.fused else 13  # a mask and three float32 copies
    earlier = 1 - 1 / loss.chunks
    return Footprint(
        Moment(norm + hidden, 4 * weights),
        (
            Moment(norm + hidden * (1 + earlier), (width + temporaries) * logits + (4 * weights if earlier else 0)),
            Moment(norm + 2 * hidden, width * logits + 4 * weights),
            Moment(norm + 3 * hidden, 4 * weights),
        ),
        (Moment(norm + hidden, 4 * weights * (width < 4), weights * width), last),
    )
