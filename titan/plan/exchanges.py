"""A block's tensor-parallel collectives, each with the matmuls that run beside it."""

from typing import NamedTuple

from titan.plan.job import Slice


class Transfer(NamedTuple):
    kind: str
    bytes: int
    beside: tuple[str, ...] = ()  # the layers whose matmuls hide it
    fused: bool = False  # by asynchronous TP


def block_transfers(part: Slice, recomputation: str) -> tuple[list[Transfer], list[Transfer], list[Transfer]]:
    """Those of the forward pass, of the backward pass, and of what the backward pass computes again."""
    if part.tp == 1:
        return [], [], []
    ways = dict(zip(part.ways, part.exchanges, strict=True))
    real_float8 = part.float8 if part.fast_float8 else frozenset()

    def gather(layers: tuple[str, ...], computed: tuple[str, ...]) -> Transfer:
        """Inductor fuses it with the matmuls that read it with no cast between."""
        narrow = ways[layers].in_float8
        direct = tuple(n for n in computed if (narrow and n in real_float8) or n not in part.float8) * part.async_tp
        return Transfer("all_gather", part.gathered // (part.width if narrow else 1), direct, bool(direct))

    def scatter(layers: tuple[str, ...], hidden: bool, fused: bool) -> Transfer:
        return Transfer("reduce_scatter", part.gathered, layers if hidden or fused else (), fused)

    forward, backward, again = [], [], []
    for inputs, output in zip(part.ways[::2], part.ways[1::2], strict=True):
        way, bare = ways[inputs], output[0] in real_float8 or output[0] not in part.float8
        forward += [gather(inputs, inputs), scatter(output, False, part.async_tp and bare)]
        backward += [gather(output, output), scatter(inputs, way.overlapped, part.async_tp and way.joined_backward)]
        # Per-op recomputation repeats every second matmul.
        again.append(gather(inputs, inputs[1:2] if recomputation == "op" and not way.joined_forward else ()))
    if recomputation in ("full", "memory_budget"):  # it stops before a dense block's last matmul
        again = forward if part.shape.n_experts else forward[:-1]
    return forward, backward, [] if recomputation == "none" else again
