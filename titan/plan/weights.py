"""Counts the weights that a rank holds, in elements and with the padding that FSDP adds."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, Self

from titan.plan.job import PlannedJob
from titan.plan.sizes import BlockSizes, ceil_div, projection_shapes
from titan.spec.layers import LayerSpec
from titan.spec.pipeline import Stage


class Weights(NamedTuple):
    """Numbers of elements. LoRA trains only its adapters' factors, and full training freezes nothing."""

    trained: float = 0
    frozen: float = 0

    def plus(self, other: Self, times: float = 1) -> "Weights":
        return Weights(self.trained + times * other.trained, self.frozen + times * other.frozen)

    def shard(self, shards: int) -> "Weights":
        return Weights(self.trained / shards, self.frozen / shards)

    def in_fsdp(self, shards: int) -> "Weights":
        """Returns those that FSDP gathers. With a single shard, frozen weights are left out of FSDP."""
        return self if shards > 1 else Weights(self.trained)


def _padded(matrices: Iterable[tuple[int, int]], shards: int) -> int:
    """Returns the elements of `matrices` after FSDP has padded their rows to a multiple of `shards`."""
    return sum(ceil_div(rows, shards) * shards * columns for rows, columns in matrices)


def _model_weights(job: PlannedJob, elements: int) -> Weights:
    return Weights(frozen=elements) if job.lora else Weights(elements)


def _total(counted: Iterable[tuple[Weights, int]]) -> Weights:
    total = Weights()
    for weights, count in counted:
        total = total.plus(weights, count)
    return total


def factor_shapes(matrices: dict[str, tuple[int, int]], block: BlockSizes) -> list[tuple[int, int]]:
    """Returns the shapes of A and B for each of `matrices` that has an adapter."""
    adapted = [(rank, *matrices[name]) for name, rank in block.adapters if name in matrices]
    return [factor for rank, outputs, inputs in adapted for factor in ((rank, inputs), (outputs, rank))]


def trained_matrices(block: BlockSizes) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Returns the whole shapes of the trained matrices: those of the projections, and those of one routed expert."""
    projections = projection_shapes(block.layer, 1)
    if block.frozen:
        return factor_shapes(projections, block), factor_shapes(block.expert_matrices, block)
    return list(projections.values()), [(block.dim, block.layer.ffn_dim)] * 3 if block.layer.is_moe else []


@cache
def _layer_elements(layer: LayerSpec, tp: int, shards: int) -> int:
    projections = projection_shapes(layer, tp)
    vectors = [layer.dim, layer.dim, layer.q_lora_rank, layer.kv_lora_rank]  # the norms
    if layer.attention_output_bias:
        vectors.append(layer.dim)
    if layer.qk_norm:
        vectors += [layer.head_dim, layer.head_dim]
    if layer.qkv_bias:
        vectors += [projections[name][0] for name in ("wq", "wk", "wv")]
    if layer.attention_sinks:
        vectors.append(layer.n_heads // tp)
    if layer.moe_bias:  # of the router, and of all experts' down projections
        vectors += [layer.n_experts, layer.n_experts * layer.dim]
    router = (layer.n_experts, layer.dim)
    return _padded([*projections.values(), router, *((size, 1) for size in vectors)], shards)


def block_weights(job: PlannedJob, block: BlockSizes) -> Weights:
    """Returns the weights of one block on a tensor-parallel rank, without its routed experts."""
    elements = _layer_elements(block.layer, block.tp, job.shards)
    if not job.lora:
        return Weights(elements)
    return Weights(_padded(factor_shapes(block.projections, block), job.shards), elements)


def expert_weights(job: PlannedJob, block: BlockSizes) -> Weights:
    """Returns the weights of one block's routed experts on an expert-parallel rank, before FSDP shards them."""
    if not block.local_experts:
        return Weights()

    def stacked(matrices: Iterable[tuple[int, int]]) -> int:
        return _padded([(block.local_experts * rows, columns) for rows, columns in matrices], job.layout.expert_shards)

    biases = 2 * block.layer.ffn_dim if block.layer.moe_bias else 0
    elements = stacked([*block.expert_matrices.values(), (biases, 1)])
    return Weights(stacked(factor_shapes(block.expert_matrices, block)), elements) if job.lora else Weights(elements)


def stage_block_weights(job: PlannedJob, stage: Stage) -> Weights:
    """Returns the weights of a stage's blocks before FSDP shards them, without the routed experts."""
    return _total((block_weights(job, block), count) for block, count in job.count_blocks(stage.layers))


def stage_expert_weights(job: PlannedJob, stage: Stage) -> Weights:
    return _total((expert_weights(job, block), count) for block, count in job.count_blocks(stage.layers))


def vocabulary_weights(job: PlannedJob) -> Weights:
    """Returns the weights of the embedding. The head has as many."""
    return _model_weights(job, _padded([(job.loss.vocabulary, job.shape.dim)], job.shards))


def vocabulary_units(job: PlannedJob, stage: Stage) -> int:
    """Returns how many of the embedding and the head are in `stage` and have a weight of their own."""
    return 0 if job.shape.tie_embeddings else [stage.first, stage.last].count(True)


def root_weights(job: PlannedJob, stage: Stage) -> Weights:
    """Returns the weights of FSDP's root unit: a tied embedding, and the final norm."""
    norm = _model_weights(job, _padded([(job.shape.dim, 1)], job.shards) if stage.last else 0)
    has_tied_embedding = job.shape.tie_embeddings and (stage.first or stage.last)
    return norm.plus(vocabulary_weights(job)) if has_tied_embedding else norm


def stage_weights(job: PlannedJob, stage: Stage) -> Weights:
    """Returns the weights of a stage before FSDP shards them, without the experts."""
    blocks = stage_block_weights(job, stage)
    return blocks.plus(vocabulary_weights(job), vocabulary_units(job, stage)).plus(root_weights(job, stage))


def stored_expert_weights(job: PlannedJob, stages: Iterable[Stage]) -> Weights:
    """Returns the expert weights that a rank with `stages` stores, after sharding."""
    return _total((stage_expert_weights(job, stage), 1) for stage in stages).shard(job.layout.expert_shards)


def stored_weights(job: PlannedJob, stages: Sequence[Stage]) -> Weights:
    """Returns all weights that a rank with `stages` stores, after sharding."""
    dense = _total((stage_weights(job, stage), 1) for stage in stages).shard(job.shards)
    return dense.plus(stored_expert_weights(job, stages))
