"""Lists the tensor-parallel collectives of one block, each with the matmuls that it overlaps.

In the forward pass, an all-gather comes before each group of column-parallel projections, and a reduce-scatter after
each row-parallel projection. In the backward pass the two change places. Latent attention gathers its latents, and
the rotary key that all heads share.
"""

from typing import NamedTuple

from titan.plan.sizes import ROW_PARALLEL, BlockSizes, Group


class TpCollective(NamedTuple):
    kind: str
    bytes: int
    overlaps: tuple[str, ...] = ()  # the projections whose matmuls run at the same time
    fused: bool = False  # async TP fuses it with those matmuls
    in_float8: bool = False


class BlockCollectives(NamedTuple):
    forward: list[TpCollective]
    backward: list[TpCollective]
    recomputed: list[TpCollective]  # those that activation checkpointing repeats in the backward pass


def block_collectives(sizes: BlockSizes, ac_kind: str) -> BlockCollectives:
    """Returns the collectives of a block that uses the activation checkpointing `ac_kind`."""
    if sizes.tp == 1:
        return BlockCollectives([], [], [])
    plans = dict(zip(sizes.projection_groups, sizes.projection_plans, strict=True))
    native_float8 = sizes.float8 if sizes.native_float8 else frozenset()

    def whole_bytes(group: Group) -> int:
        """Returns the size of the tensor that is gathered or scattered for `group`."""
        return sizes.gathered_bytes if group[0] in ROW_PARALLEL else sizes.input_bytes(group[0])

    def all_gather(group: Group, computed: Group) -> TpCollective:
        """Gathers for `group`. Async TP fuses this with those of `computed` that need no cast in between."""
        in_float8 = plans[group].in_float8
        size = whole_bytes(group) // sizes.dtype_bytes if in_float8 else whole_bytes(group)
        if not sizes.async_tp:
            return TpCollective("all_gather", size, in_float8=in_float8)
        fusable = tuple(name for name in computed if (in_float8 and name in native_float8) or name not in sizes.float8)
        return TpCollective("all_gather", size, fusable, bool(fusable), in_float8)

    def reduce_scatter(group: Group, overlapped: bool, fusable: bool) -> TpCollective:
        # With an adapter, what is scattered is a sum of two products, which inductor does not fuse.
        fused = sizes.async_tp and fusable and not any(map(sizes.adapter_rank, group))
        return TpCollective("reduce_scatter", whole_bytes(group), group if overlapped or fused else (), fused)

    forward, backward, recomputed = [], [], []
    dropped = sizes.dropped_by_op if ac_kind == "op" else []
    for group, plan in plans.items():
        is_emulated = group[0] in sizes.float8 and not sizes.native_float8
        if group[0] in ROW_PARALLEL:
            forward.append(reduce_scatter(group, overlapped=False, fusable=not is_emulated))
            backward.append(all_gather(group, group))
            continue
        one_matmul = plan.fused_backward or (len(group) == 1 and not is_emulated)
        forward.append(all_gather(group, group))
        backward.append(reduce_scatter(group, plan.overlapped, one_matmul))
        recomputed.append(all_gather(group, tuple(name for name in group if name in dropped)))
        if group == ("wkv_b",):
            rotary_key = TpCollective("all_gather", sizes.tokens * sizes.layer.rope_head_dim * sizes.dtype_bytes)
            forward.append(rotary_key)
            backward.append(rotary_key._replace(kind="reduce_scatter"))
            recomputed.append(rotary_key)
    if ac_kind == "none":
        recomputed = []
    elif ac_kind in ("full", "memory_budget"):  # the repeated forward pass stops before a dense block's last matmul
        recomputed = forward if sizes.layer.is_moe else forward[:-1]
    return BlockCollectives(forward, backward, recomputed)
