"""Describes a pipeline stage as the units that FSDP gathers and reduces.

The embedding, each block and the head are one unit each. The root unit holds the final norm, and the embedding if it is
tied to the head.
"""

import math
from itertools import groupby
from typing import NamedTuple

from titan.plan import footprints
from titan.plan.job import PlannedJob
from titan.plan.live_bytes import Footprint, LiveBytes
from titan.plan.sizes import BlockSizes
from titan.plan.weights import Weights, block_weights, expert_weights, factor_shapes, root_weights, vocabulary_weights
from titan.spec.pipeline import Stage


class FsdpUnit(NamedTuple):
    """One module that FSDP gathers and reduces as a whole, or `repeats` equal ones in a row."""

    weights: Weights  # none for a tied embedding or head, whose weight belongs to the root unit
    gathered_bytes: float  # of the unsharded weights, including the experts
    largest_weight: float  # the elements of the largest one that is trained
    footprint: Footprint
    repeats: int = 1
    forward_only: bool = False  # its backward pass does not gather it again
    expert_weights: Weights = Weights()  # of a MoE block's experts, which FSDP shards over another mesh
    gathered_expert_bytes: float = 0
    transposed_bytes: int = 0  # of transposed float8 weights, which stay until the step ends


def root_unit(job: PlannedJob, stage: Stage) -> FsdpUnit:
    weights = root_weights(job, stage)
    gathered = sum(weights.in_fsdp(job.shards)) * job.sizes.dtype_bytes
    return FsdpUnit(weights, gathered, weights.trained, Footprint(LiveBytes(0), (), ()))


def stage_units(job: PlannedJob, stage: Stage) -> list[FsdpUnit]:
    """Returns the units of a stage in forward order, without the root unit."""
    units = []
    for _, run in groupby(stage.layers, key=lambda index: job.shape.layers[index].is_moe):
        first, *others = run
        units += _block_units(job, range(first, first + 1 + len(others)))
    if stage.first:
        units.insert(0, _vocabulary_unit(job, footprints.embedding(job.sizes, job.loss), forward_only=True))
    if stage.last:
        units.append(_vocabulary_unit(job, footprints.head(job.sizes, job.loss), forward_only=job.loss.chunks > 0))
    return units


def _vocabulary_unit(job: PlannedJob, footprint: Footprint, forward_only: bool) -> FsdpUnit:
    size = vocabulary_weights(job)
    weights = Weights() if job.shape.tie_embeddings else size
    gathered = sum(weights.in_fsdp(job.shards)) * job.sizes.dtype_bytes
    return FsdpUnit(weights, gathered, size.trained, footprint, forward_only=forward_only)


def _block_units(job: PlannedJob, layers: range) -> list[FsdpUnit]:
    """Returns the units of a run of dense or of MoE layers. Only its ends can peak, so the rest are merged."""
    checkpointing = job.config.activation_checkpoint

    def one_by_one(layers: range) -> list[FsdpUnit]:
        return [
            _block_unit(job, job.blocks[job.layer_kinds[layer]], checkpointing.kind_of(layer, job.shape.n_layers))
            for layer in layers
        ]

    edge = checkpointing.pattern[1] + 1
    if len(layers) <= 2 * edge:
        return one_by_one(layers)
    merged = []
    for block, ac_kind, count in job.count_layers(layers[edge:-edge]):
        unit = _block_unit(job, block, ac_kind)
        merged.append(unit._replace(footprint=Footprint(unit.footprint.saved, (), ()), repeats=count))
    return one_by_one(layers[:edge]) + merged + one_by_one(layers[-edge:])


def _block_unit(job: PlannedJob, sizes: BlockSizes, ac_kind: str) -> FsdpUnit:
    weights, experts = block_weights(job, sizes), expert_weights(job, sizes)
    trained = factor_shapes(sizes.projections, sizes) if job.lora else sizes.projections.values()
    largest_projection = max(map(math.prod, trained), default=0)
    gate_and_up = experts.trained * 2 // 3  # the experts store these two as one weight
    copies_experts = job.casts_experts or not job.experts_outside_fsdp
    expert_bytes = sum(experts.in_fsdp(job.layout.expert_shards)) * sizes.dtype_bytes if copies_experts else 0
    transposed = sizes.float8 if sizes.caches_transposes else ()
    return FsdpUnit(
        weights=weights,
        gathered_bytes=sum(weights.in_fsdp(job.shards)) * job.all_gather_bytes + expert_bytes,
        largest_weight=max(largest_projection, gate_and_up),
        footprint=footprints.block(sizes, ac_kind, job.config.activation_checkpoint.memory_budget),
        expert_weights=experts,
        gathered_expert_bytes=expert_bytes,
        transposed_bytes=sum(math.prod(sizes.projections[name]) for name in transposed),
    )
