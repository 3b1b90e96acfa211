"""Predicts the time of one training step.

A step is the passes of all its micro-batches (from `module_times.py`), FSDP's copies, those of FSDP's collectives that
the passes do not overlap, the pipeline bubble, and the optimizer. A round is one local batch: a step has as many rounds
as gradient accumulation steps. All times are in seconds.
"""

import math
from dataclasses import replace
from functools import partial

from titan.plan import module_times
from titan.plan.cluster import Cluster, placed
from titan.plan.job import PlannedJob
from titan.plan.module_times import Seconds
from titan.plan.rates import Rates, rates_of
from titan.plan.weights import (
    Weights,
    block_weights,
    root_weights,
    stage_block_weights,
    stage_expert_weights,
    stage_weights,
    stored_weights,
    vocabulary_units,
    vocabulary_weights,
)
from titan.spec.pipeline import Stage

# The share of overlapped communication that costs no time. Its kernels take up some of the GPU.
_OVERLAP = 0.9
# In operator calls: FSDP's hooks for one unit in one pass, and the trainer's own work in one step.
_HOOK_OPERATORS, _STEP_OPERATORS = 100, 200


def _passes(job: PlannedJob, stage: Stage, rates: Rates) -> list[Seconds]:
    """Returns the time of one micro-batch's forward and backward pass through `stage`, without FSDP's collectives."""
    sizes, budget = job.sizes, job.config.activation_checkpoint.memory_budget
    layers = job.count_layers(stage.layers)
    modules = [(module_times.block(block, ac_kind, budget, rates), count) for block, ac_kind, count in layers]
    units = 1 + len(stage.layers)  # with the root unit
    if not job.experts_outside_fsdp:
        units += sum(count for block, _, count in layers if block.layer.is_moe)
    if stage.first:
        modules.append((module_times.embedding(sizes, job.loss, rates), 1))
        units += 1
    if stage.last:
        modules.append((module_times.head(sizes, job.loss, rates), 1))
        units += 1
    hooks = units * _HOOK_OPERATORS * rates.operator_s if job.fsdp else 0.0
    passes = []
    for direction in (0, 1):  # forward, backward
        total = Seconds(host=hooks)
        for seconds, count in modules:
            total = total.plus(seconds[direction], count)
        if sizes.gpu:  # the host runs ahead of the GPU, so only the time by which it is slower counts
            total = total._replace(host=max(0.0, 2 * total.host - sum(total)))
        passes.append(total)
    return passes


def _gather_copy_bytes(job: PlannedJob, weights: Weights, shards: int) -> float:
    """Returns the bytes that FSDP moves to copy `weights` into an all-gather's buffer and out of it."""
    dtype_bytes, (trained, frozen) = job.sizes.dtype_bytes, weights.in_fsdp(shards)
    copied_in = trained * (job.weight_bytes + dtype_bytes) + frozen * 2 * dtype_bytes
    return copied_in / shards + (trained + frozen) * 2 * dtype_bytes


class _FsdpTimes:
    """The seconds that each of FSDP's operations takes, when it runs once over a whole stage."""

    def __init__(self, job: PlannedJob, stage: Stage, rates: Rates) -> None:
        layout, dtype_bytes, reduce_bytes = job.layout, job.sizes.dtype_bytes, job.reduce_bytes
        blocks = job.count_blocks(stage.layers)
        # Each kind of unit: how many there are, the weights of one, and the bytes of a gathered element.
        kinds = [
            (vocabulary_units(job, stage), vocabulary_weights(job), dtype_bytes),
            (1, root_weights(job, stage), dtype_bytes),
            *((count, block_weights(job, block), job.all_gather_bytes) for block, count in blocks),
        ]
        kinds = [(count, size, element_bytes) for count, size, element_bytes in kinds if count and any(size)]
        seconds, weights = partial(rates.cluster.collective_s, fsdp=True), stage_weights(job, stage)
        shard_group, replica_group = (job.shards, layout.tp), (layout.dp_replicate, job.shards * layout.tp)
        self.all_gather = sum(n * seconds("all_gather", sum(size) * each, *shard_group) for n, size, each in kinds)
        gradients = [(count, size.trained * reduce_bytes) for count, size, _ in kinds if size.trained]
        self.reduce_scatter = sum(n * seconds("reduce_scatter", size, *shard_group) for n, size in gradients)
        self.all_reduce = sum(n * seconds("all_reduce", size / job.shards, *replica_group) for n, size in gradients)
        # As shares of the stage: nothing overlaps the first unit's collectives, and only blocks are gathered twice.
        _, first_size, _ = kinds[0]
        self.first_unit_share = sum(first_size) / sum(weights)
        self.regathered_share = sum(stage_block_weights(job, stage)) / sum(weights) if job.reshards else 0.0

        self.gather_copies = self.reduce_copies = 0.0  # into and out of the collectives' buffers
        if job.fsdp:
            self.gather_copies = _gather_copy_bytes(job, weights, job.shards) / rates.streaming
            self.reduce_copies = weights.trained * (dtype_bytes + reduce_bytes + 8 / job.shards) / rates.streaming
        self.regather_copies = self.regathered_share * self.gather_copies
        self.accumulate = weights.trained * (dtype_bytes + 2 * reduce_bytes) / rates.streaming  # unsharded gradients
        self.accumulate_shards = self.accumulate / job.shards
        if layers := sum(count for block, count in blocks if block.layer.is_moe):
            self._add_experts(job, layers, stage_expert_weights(job, stage).shard(layers), rates)

    def _add_experts(self, job: PlannedJob, layers: int, size: Weights, rates: Rates) -> None:
        """Adds the routed experts of `layers` layers, which have `size` weights each."""
        layout, dtype_bytes, reduce_bytes = job.layout, job.sizes.dtype_bytes, job.reduce_bytes
        shards = layout.expert_shards
        per_byte = layers * size.trained / rates.streaming  # the seconds to move one byte of every trained weight
        accumulate = per_byte * (dtype_bytes + 2 * (job.weight_bytes if job.experts_outside_fsdp else reduce_bytes))
        self.accumulate += accumulate
        self.accumulate_shards += accumulate / shards
        if job.experts_outside_fsdp:
            copies = per_byte * (job.weight_bytes + dtype_bytes) if job.casts_experts else 0.0
        else:
            seconds, dense_all_gather = partial(rates.cluster.collective_s, fsdp=True), self.all_gather
            replica_group = (layout.dp_replicate, shards * layout.ep)
            self.all_gather += layers * seconds("all_gather", sum(size) * dtype_bytes, shards, layout.ep)
            if gradient := size.trained * reduce_bytes:
                self.reduce_scatter += layers * seconds("reduce_scatter", gradient, shards, layout.ep)
                self.all_reduce += layers * seconds("all_reduce", gradient / shards, *replica_group)
            dense_share = dense_all_gather / self.all_gather if self.all_gather else 1.0
            self.first_unit_share *= dense_share
            if job.reshards:
                self.regathered_share = 1 - (1 - self.regathered_share) * dense_share
            self.reduce_copies += per_byte * (dtype_bytes + reduce_bytes + 8 / shards)
            copies = layers * _gather_copy_bytes(job, size, shards) / rates.streaming
        self.gather_copies += copies
        if job.reshards:
            self.regather_copies += copies

    def exposed(self, communication: float, computation: Seconds, gpu: bool) -> float:
        """Returns the seconds of `communication` that `computation` does not overlap."""
        if not gpu:  # the same cores do both
            return communication
        links_free = sum(computation) - computation.expert_parallel
        return communication - _OVERLAP * min(communication * (1 - self.first_unit_share), links_free)


def _collectives_per_step(job: PlannedJob) -> tuple[int, int]:
    """Returns how often in a step FSDP gathers the weights for a forward pass, and how often it reduces gradients."""
    rounds = job.layout.accumulation
    return 1 if job.keeps_weights else rounds, 1 if job.keeps_gradients else rounds


def _rounds_without_pipeline(job: PlannedJob, rates: Rates) -> Seconds:
    """Returns the time of all rounds of a step."""
    stage, rounds, gpu = job.stages[0], job.layout.accumulation, job.sizes.gpu
    (forward, backward), fsdp = _passes(job, stage, rates), _FsdpTimes(job, stage, rates)
    gathers, reductions = _collectives_per_step(job)
    in_backward = fsdp.reduce_scatter + fsdp.regathered_share * fsdp.all_gather
    exposed = gathers * fsdp.exposed(fsdp.all_gather, forward, gpu)
    exposed += (reductions - 1) * fsdp.exposed(in_backward, backward, gpu)
    exposed += fsdp.exposed(in_backward + fsdp.all_reduce, backward, gpu)  # replicas sync only in the last round
    copies = gathers * (fsdp.gather_copies + fsdp.regather_copies) + reductions * fsdp.reduce_copies
    copies += (rounds - 1) * (fsdp.accumulate if job.keeps_gradients or not job.fsdp else fsdp.accumulate_shards)
    return Seconds(memory_traffic=copies, data_parallel=exposed).plus(forward.plus(backward), rounds)


def _between_stages_s(collective: str, message_bytes: float, job: PlannedJob, cluster: Cluster) -> float:
    """Returns the seconds of a collective between two stages. In several domains, the slowest pair spans two."""
    domain = cluster.ranks_per_domain
    return cluster.collective_s(collective, message_bytes, 2, stride=domain if job.layout.world_size > domain else 1)


def _pipeline_times(job: PlannedJob, rates: Rates) -> tuple[Seconds, Seconds]:
    """Returns the time of one round including its bubble, and that of FSDP's gathers and reductions in a whole step."""
    layout, gpu, (gathers, reductions) = job.layout, job.sizes.gpu, _collectives_per_step(job)
    send = _between_stages_s("all_to_all", 2 * job.sizes.residual_bytes, job, rates.cluster)
    microbatch_times, fsdp_times = [], []  # by pipeline rank
    for rank in job.pipeline_ranks:
        per_microbatch, per_step = Seconds(), Seconds()
        for stage in job.stages[rank :: layout.pp]:
            (forward, backward), fsdp = _passes(job, stage, rates), _FsdpTimes(job, stage, rates)
            both = forward.plus(backward)
            regather = fsdp.exposed(2 * fsdp.regathered_share * fsdp.all_gather, both, gpu)
            neighbours = [stage.first, stage.last].count(False)
            overhead = Seconds(memory_traffic=fsdp.accumulate, data_parallel=regather, pipeline=send * neighbours)
            per_microbatch = per_microbatch.plus(both).plus(overhead)
            # Gradients are reduced after the stage's last backward pass, so nothing overlaps that.
            exposed = gathers * fsdp.exposed(fsdp.all_gather, forward, gpu)
            exposed = exposed + reductions * fsdp.reduce_scatter + fsdp.all_reduce
            copies = gathers * fsdp.gather_copies + reductions * fsdp.reduce_copies
            per_step = per_step.plus(Seconds(memory_traffic=copies, data_parallel=exposed))
        microbatch_times.append(per_microbatch)
        fsdp_times.append(per_step)
    # The bubble: while the pipeline fills and drains, one micro-batch passes through all ranks but the slowest.
    slowest, mean = max(microbatch_times, key=sum), sum(map(sum, microbatch_times)) / len(microbatch_times)
    stages_per_rank = len(job.stages) // layout.pp
    bubble = (layout.pp * mean - sum(slowest)) / stages_per_rank
    return Seconds(pipeline=bubble).plus(slowest, job.microbatches), max(fsdp_times, key=sum)


def _rounds_with_pipeline(job: PlannedJob, rates: Rates) -> Seconds:
    """Returns the time of all rounds of a step."""
    one_round, fsdp = _pipeline_times(job, rates)
    return fsdp.plus(one_round, job.layout.accumulation)


def step_seconds(job: PlannedJob, cluster: Cluster) -> Seconds:
    """Returns the time of one training step, split by its cause."""
    layout, cluster = job.layout, placed(cluster, job.layout.world_size)
    rates = rates_of(cluster, cluster.share(layout.world_size))
    rounds = _rounds_without_pipeline(job, rates) if layout.pp == 1 else _rounds_with_pipeline(job, rates)

    stages = job.stages[:: layout.pp]
    blocks = job.count_blocks(*(stage.layers for stage in stages))
    optimizer = module_times.optimizer(job, stored_weights(job, stages).trained, blocks, rates)
    # The token count, the gradient norm and the check for signals take one small all-reduce each.
    group = min(layout.world_size, 2 * cluster.ranks_per_node)
    syncs = 3 * cluster.collective_s("all_reduce", 0, group, 1)
    if job.shape.moe_bias_update_rate and not job.lora:  # all ranks add up each expert's tokens, in float64
        syncs += cluster.collective_s("all_reduce", 8 * len(job.shape.moe_layers) * job.shape.n_experts, group, 1)
    tied_s = 0.0
    if job.shape.tie_embeddings and layout.pp > 1 and not job.lora:  # the first and last stage add up its gradients
        gradient = job.weight_bytes * vocabulary_weights(job).trained / job.shards
        tied_s = _between_stages_s("all_reduce", gradient, job, cluster)
    once = optimizer.plus(Seconds(host=_STEP_OPERATORS * rates.operator_s, data_parallel=syncs, pipeline=tied_s))
    if cluster.gpu and not rounds.host:  # the host is ahead, and queues the update while the GPU runs the passes
        once = once._replace(host=max(0.0, once.host - sum(rounds)))
    return Seconds().plus(once.plus(rounds), _straggler_factor(job, cluster))


def _straggler_factor(job: PlannedJob, cluster: Cluster) -> float:
    """Returns how many times longer a step takes because the ranks wait for each other."""
    return 1 / cluster.constants.lockstep if job.layout.world_size > 1 else 1


def least_seconds(job: PlannedJob, cluster: Cluster) -> float:
    """Returns a lower bound on the step time under any sharding: it leaves out FSDP's collectives and the optimizer."""
    layout, cluster = job.layout, placed(cluster, job.layout.world_size)
    rates = rates_of(cluster, cluster.share(layout.world_size))
    rounds = layout.accumulation * _straggler_factor(job, cluster)
    if layout.pp == 1:
        return rounds * sum(map(sum, _passes(job, job.stages[0], rates)))
    fewest_shards = layout.ep // math.gcd(layout.ep, layout.cp * layout.tp)  # that expert parallelism allows
    replicated = replace(job, layout=replace(layout, dp_replicate=layout.dp // fewest_shards, dp_shard=fewest_shards))
    one_round, _ = _pipeline_times(replicated, rates)
    return rounds * (sum(one_round) - one_round.data_parallel)
