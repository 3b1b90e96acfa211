"""Rules for how tensor and expert parallelism overlap collectives with matmuls.

The trainer and the planner share them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from titan.spec.config import JobConfig
from titan.spec.float8 import in_float8
from titan.spec.layout import Layout
from titan.spec.pipeline import splits_backward

# More chunks would hide more of the all-to-all, but make the grouped matmuls smaller and need more kernel launches.
_EXPERT_CHUNKS = 4


class ProjectionPlan(NamedTuple):
    """How tensor parallelism runs a group of column-parallel projections, or one row-parallel projection."""

    in_float8: bool = False  # cast before the all-gather, which halves its size
    overlapped: bool = False  # reduce-scatter the input gradient while computing the weight gradients
    fused_forward: bool = False  # concatenate the weights, for one matmul
    fused_backward: bool = False


def plan_projections(config: JobConfig, layout: Layout, layers: Mapping[str, tuple[int, int]]) -> ProjectionPlan:
    """`layers` maps each projection's name in the model to the [out, in] of this rank's weight."""
    parallelism = config.parallelism
    is_float8 = [in_float8(name, *size, config) for name, size in layers.items()]
    if any(is_float8):
        # Rowwise recipes scale the same tensor by rows and by columns, so they need all of it before the cast.
        return ProjectionPlan(in_float8=all(is_float8) and config.quantize.linear.float8.recipe_name == "tensorwise")
    if len(layers) == 1 or splits_backward(parallelism, layout) or config.lora.rank:  # LoRA has nothing to overlap
        return ProjectionPlan()
    sequences = parallelism.pipeline_parallel_microbatch_size if layout.pp > 1 else layout.local_batch_size
    # Fusing costs a copy of the weights, and saves passes over the gathered tokens.
    fusing_pays = sum(outputs for outputs, _ in layers.values()) <= sequences * layout.seq_len // layout.cp
    # Per-op activation checkpointing saves memory by dropping one of the gate and up products, so they stay apart.
    ac = config.activation_checkpoint
    drops_one_product = ac.mode == "selective" and ac.selective_ac_option == "op" and len(layers) == 2
    return ProjectionPlan(
        overlapped=True,
        fused_forward=fusing_pays and not drops_one_product,
        # For async TP, inductor fuses a reduce-scatter only with a single matmul.
        fused_backward=fusing_pays or parallelism.enable_async_tensor_parallel,
    )


def expert_chunks(experts: int) -> list[slice]:
    """Splits a rank's experts into chunks. One chunk computes while the tokens of the next one arrive."""
    size = -(-experts // _EXPERT_CHUNKS)
    return [slice(start, min(start + size, experts)) for start in range(0, experts, size)]


def expert_activations_saved(ac_kind: str, expert_parallel: bool) -> tuple[bool, bool]:
    """Returns whether the experts save their dispatched tokens, and their gate and up products, for the backward pass.

    Selective activation checkpointing repeats no communication, so it saves tokens that came by all-to-all.
    """
    saves_rows = ac_kind == "none" or (expert_parallel and ac_kind != "full")
    return saves_rows, ac_kind in ("none", "pointwise")
