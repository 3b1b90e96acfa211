"""A pipeline stage as the units that FSDP gathers and reduces, with their padded sizes."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from titan.plan import footprints
from titan.plan.footprints import Footprint, Moment
from titan.plan.job import PlannedJob, layer_weights
from titan.spec.pipeline import Stage
from titan.spec.shapes import DecoderShape


class Unit(NamedTuple):
    weights: int  # elements; none for the two ends of a tied model, whose weight lies with the root
    gathered: int  # bytes
    largest: int  # elements of its largest weight
    footprint: Footprint
    repeats: int = 1
    forward_only: bool = False  # its backward pass does not gather it again


def _padded(matrices: Iterable[tuple[int, int]], shards: int) -> int:
    """FSDP cuts rows, and pads each weight to the same number on every rank."""
    return sum(-(-rows // shards) * shards * columns for rows, columns in matrices)


@cache
def block_weights(shape: DecoderShape, tp: int, shards: int) -> int:
    return _padded([*layer_weights(shape, tp).values(), (shape.dim, 1), (shape.dim, 1)], shards)


def vocabulary_weights(job: PlannedJob) -> int:
    """Of the embedding, or of the head."""
    return _padded([(job.loss.vocabulary, job.shape.dim)], job.shards)


def root_weights(job: PlannedJob, stage: Stage) -> int:
    tied = job.shape.tie_embeddings and (stage.first or stage.last)
    return tied * vocabulary_weights(job) + stage.last * _padded([(job.shape.dim, 1)], job.shards)


def root_unit(job: PlannedJob, stage: Stage) -> Unit:
    weights = root_weights(job, stage)
    return Unit(weights, weights * job.slice.width, weights, Footprint(Moment(0), (), ()))


def stage_weights(job: PlannedJob, stage: Stage) -> int:
    ends = 0 if job.shape.tie_embeddings else stage.first + stage.last
    blocks = len(stage.layers) * block_weights(job.shape, job.layout.tp, job.shards)
    return blocks + ends * vocabulary_weights(job) + root_weights(job, stage)


def stage_units(job: PlannedJob, stage: Stage) -> list[Unit]:
    part, budget = job.slice, job.config.activation_checkpoint.memory_budget
    weights = block_weights(job.shape, part.tp, job.shards)
    largest = max(rows * columns for rows, columns in part.matmuls.values())

    def block(kind: str) -> Unit:
        return Unit(weights, weights * job.gather_width, largest, footprints.block(part, kind, budget))

    def one_by_one(layers: range) -> list[Unit]:
        return [kinds[recomputed if (layer + 1) % every == 0 else "none"] for layer in layers]

    def in_bulk(layers: range) -> list[Unit]:
        """No peak can lie in the middle of a stage, so only what its blocks keep matters."""
        return [
            kinds[kind]._replace(footprint=Footprint(kinds[kind].footprint.kept, (), ()), repeats=count)
            for kind, count in job.count_layers(layers).items()
            if count
        ]

    def end(footprint: Footprint, forward_only: bool) -> Unit:
        size = vocabulary_weights(job)
        own = 0 if job.shape.tie_embeddings else size
        return Unit(own, own * part.width, size, footprint, forward_only=forward_only)

    recomputed, every = job.recomputation
    kinds = {kind: block(kind) for kind in ("none", recomputed)}
    layers, edge = stage.layers, every + 1
    if len(layers) <= 2 * edge:
        units = one_by_one(layers)
    else:
        units = one_by_one(layers[:edge]) + in_bulk(layers[edge:-edge]) + one_by_one(layers[-edge:])
    first = [end(footprints.embedding(part, job.loss), True)] if stage.first else []
    return first + units + ([end(footprints.head(part, job.loss), job.loss.chunks > 0)] if stage.last else [])
