"""Describes a pipeline stage as the units that FSDP gathers and reduces.

The embedding, each block and the head are one unit each. The root unit holds the final norm, and the embedding if it is
tied to the head. Every `*_weights` function returns a number of elements, with the padding that FSDP adds.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from titan.plan import footprints
from titan.plan.footprints import Footprint, LiveBytes
from titan.plan.job import PlannedJob
from titan.plan.sizes import ceil_div, projection_shapes
from titan.spec.pipeline import Stage
from titan.spec.shapes import DecoderShape


class FsdpUnit(NamedTuple):
    """One module that FSDP gathers and reduces as a whole, or `repeats` equal ones in a row."""

    weights: int  # elements; 0 for a tied embedding or head, whose weight belongs to the root unit
    gathered_bytes: int  # of the unsharded weights, including the experts
    largest_weight: int  # elements
    footprint: Footprint
    repeats: int = 1
    forward_only: bool = False  # its backward pass does not gather it again
    expert_weights: int = 0  # elements of a MoE block's experts, which FSDP shards over another mesh
    gathered_expert_bytes: int = 0
    transposed_bytes: int = 0  # of transposed float8 weights, which stay until the step ends


def _padded(matrices: Iterable[tuple[int, int]], shards: int) -> int:
    """Returns the elements of `matrices` after FSDP has padded their rows to a multiple of `shards`."""
    return sum(ceil_div(rows, shards) * shards * columns for rows, columns in matrices)


@cache
def block_weights(shape: DecoderShape, tp: int, shards: int) -> int:
    """Returns the weights of one block on a tensor-parallel rank, without its experts."""
    projections = projection_shapes(shape, tp)
    vectors = [shape.dim, shape.dim]  # the two norms
    if shape.attention_output_bias:
        vectors.append(shape.dim)
    if shape.qk_norm:
        vectors += [shape.head_dim, shape.head_dim]
    if shape.qkv_bias:
        vectors += [projections[name][0] for name in ("wq", "wk", "wv")]
    router = (shape.n_experts, shape.dim)
    return _padded([*projections.values(), router, *((size, 1) for size in vectors)], shards)


def expert_weights(job: PlannedJob) -> int:
    """Returns the weights of one block's experts on an expert-parallel rank, before FSDP shards them."""
    experts = job.sizes.local_experts
    if not experts:
        return 0
    dim, ffn = job.shape.dim, job.shape.ffn_dim
    return _padded([(experts * 2 * ffn, dim), (experts * dim, ffn)], job.layout.expert_shards)


def vocabulary_weights(job: PlannedJob) -> int:
    """Returns the weights of the embedding. The head has as many."""
    return _padded([(job.loss.vocabulary, job.shape.dim)], job.shards)


def vocabulary_units(job: PlannedJob, stage: Stage) -> int:
    """Returns how many of the embedding and the head are in `stage` and have a weight of their own."""
    return 0 if job.shape.tie_embeddings else [stage.first, stage.last].count(True)


def root_weights(job: PlannedJob, stage: Stage) -> int:
    """Returns the weights of the root unit: a tied embedding, and the final norm."""
    weights = 0
    if job.shape.tie_embeddings and (stage.first or stage.last):
        weights += vocabulary_weights(job)
    if stage.last:
        weights += _padded([(job.shape.dim, 1)], job.shards)
    return weights


def root_unit(job: PlannedJob, stage: Stage) -> FsdpUnit:
    weights = root_weights(job, stage)
    return FsdpUnit(weights, weights * job.sizes.dtype_bytes, weights, Footprint(LiveBytes(0), (), ()))


def stage_weights(job: PlannedJob, stage: Stage) -> int:
    """Returns the weights of a stage before FSDP shards them, without the experts."""
    blocks = len(stage.layers) * block_weights(job.shape, job.layout.tp, job.shards)
    return blocks + vocabulary_units(job, stage) * vocabulary_weights(job) + root_weights(job, stage)


def stored_expert_weights(job: PlannedJob, stages: Iterable[Stage]) -> float:
    """Returns the expert weights that a rank with `stages` stores, after sharding."""
    return sum(len(stage.layers) for stage in stages) * expert_weights(job) / job.layout.expert_shards


def stored_weights(job: PlannedJob, stages: Sequence[Stage]) -> float:
    """Returns all weights that a rank with `stages` stores, after sharding."""
    return sum(stage_weights(job, stage) for stage in stages) / job.shards + stored_expert_weights(job, stages)


def stage_units(job: PlannedJob, stage: Stage) -> list[FsdpUnit]:
    """Returns the units of a stage in forward order, without the root unit."""
    units = _block_units(job, stage.layers)
    if stage.first:
        units.insert(0, _vocabulary_unit(job, footprints.embedding(job.sizes, job.loss), forward_only=True))
    if stage.last:
        units.append(_vocabulary_unit(job, footprints.head(job.sizes, job.loss), forward_only=job.loss.chunks > 0))
    return units


def _vocabulary_unit(job: PlannedJob, footprint: Footprint, forward_only: bool) -> FsdpUnit:
    size = vocabulary_weights(job)
    weights = 0 if job.shape.tie_embeddings else size
    return FsdpUnit(weights, weights * job.sizes.dtype_bytes, size, footprint, forward_only=forward_only)


def _block_units(job: PlannedJob, layers: range) -> list[FsdpUnit]:
    """Returns the units of `layers`. Memory peaks only near the ends of a stage, so those between are merged."""
    checkpointing = job.config.activation_checkpoint
    ac_kind, every = checkpointing.pattern
    by_kind = {kind: _block_unit(job, kind) for kind in ("none", ac_kind)}

    def one_by_one(layers: range) -> list[FsdpUnit]:
        return [by_kind[checkpointing.kind_of(layer, job.shape.n_layers)] for layer in layers]

    edge = every + 1
    if len(layers) <= 2 * edge:
        return one_by_one(layers)
    merged = [
        by_kind[kind]._replace(footprint=Footprint(by_kind[kind].footprint.saved, (), ()), repeats=count)
        for kind, count in job.count_layers(layers[edge:-edge]).items()
        if count
    ]
    return one_by_one(layers[:edge]) + merged + one_by_one(layers[-edge:])


def _block_unit(job: PlannedJob, ac_kind: str) -> FsdpUnit:
    sizes = job.sizes
    weights, experts = block_weights(job.shape, sizes.tp, job.shards), expert_weights(job)
    largest_projection = max(rows * columns for rows, columns in sizes.projections.values())
    gate_and_up = experts * 2 // 3  # the experts store these two as one weight
    copies_experts = job.casts_experts or not job.experts_outside_fsdp
    expert_bytes = experts * sizes.dtype_bytes if copies_experts else 0
    transposed = sizes.float8 if sizes.caches_transposes else ()
    return FsdpUnit(
        weights=weights,
        gathered_bytes=weights * job.all_gather_bytes + expert_bytes,
        largest_weight=max(largest_projection, gate_and_up),
        footprint=footprints.block(sizes, ac_kind, job.config.activation_checkpoint.memory_budget),
        expert_weights=experts,
        gathered_expert_bytes=expert_bytes,
        transposed_bytes=sum(math.prod(sizes.projections[name]) for name in transposed),
    )
