"""Lists the tensor-parallel collectives of one block, each with the matmuls that it overlaps.

In the forward pass, an all-gather comes before each group of column-parallel projections, and a reduce-scatter after
each row-parallel projection. In the backward pass the two change places.
"""

from typing import NamedTuple

from titan.plan.sizes import MicroBatchSizes


class TpCollective(NamedTuple):
    kind: str
    bytes: int
    overlaps: tuple[str, ...] = ()  # the projections whose matmuls run at the same time
    fused: bool = False  # async TP fuses it with those matmuls


class BlockCollectives(NamedTuple):
    forward: list[TpCollective]
    backward: list[TpCollective]
    recomputed: list[TpCollective]  # those that activation checkpointing repeats in the backward pass


def block_collectives(sizes: MicroBatchSizes, ac_kind: str) -> BlockCollectives:
    """Returns the collectives of a block that uses the activation checkpointing `ac_kind`."""
    if sizes.tp == 1:
        return BlockCollectives([], [], [])
    groups = sizes.projection_groups
    plans = dict(zip(groups, sizes.projection_plans, strict=True))
    native_float8 = sizes.float8 if sizes.native_float8 else frozenset()

    def all_gather(group: tuple[str, ...], computed: tuple[str, ...]) -> TpCollective:
        """Gathers for `group`. Async TP fuses this with those of `computed` that need no cast in between."""
        in_float8 = plans[group].in_float8
        size = sizes.gathered_bytes // sizes.dtype_bytes if in_float8 else sizes.gathered_bytes
        if not sizes.async_tp:
            return TpCollective("all_gather", size)
        fusable = tuple(name for name in computed if (in_float8 and name in native_float8) or name not in sizes.float8)
        return TpCollective("all_gather", size, fusable, fused=bool(fusable))

    def reduce_scatter(group: tuple[str, ...], overlapped: bool, fusable: bool) -> TpCollective:
        fused = sizes.async_tp and fusable
        return TpCollective("reduce_scatter", sizes.gathered_bytes, group if overlapped or fused else (), fused)

    forward, backward, recomputed = [], [], []
    for column, row in zip(groups[::2], groups[1::2], strict=True):
        plan = plans[column]
        is_emulated = row[0] in sizes.float8 and not sizes.native_float8
        forward += [all_gather(column, column), reduce_scatter(row, overlapped=False, fusable=not is_emulated)]
        backward += [all_gather(row, row), reduce_scatter(column, plan.overlapped, plan.fused_backward)]
        # Per-op activation checkpointing repeats every second matmul.
        repeated = column[1:2] if ac_kind == "op" and not plan.fused_forward else ()
        recomputed.append(all_gather(column, repeated))
    if ac_kind == "none":
        recomputed = []
    elif ac_kind in ("full", "memory_budget"):  # the repeated forward pass stops before a dense block's last matmul
        recomputed = forward if sizes.shape.n_experts else forward[:-1]
    return BlockCollectives(forward, backward, recomputed)
