"""Predicts the peak memory of one rank.

Weights and optimizer state live for the whole step. On top of them comes the highest of several peaks: those of the
forward and backward passes, which `timeline.py` gives, and that of the optimizer step.
"""

import math
from dataclasses import dataclass
from operator import mul

from titan.plan.fsdp_units import stage_units
from titan.plan.job import BYTES, PlannedJob
from titan.plan.schedule import peak_states
from titan.plan.sizes import BlockSizes
from titan.plan.timeline import MemoryPeak, MemoryTimeline, MemoryUse
from titan.plan.weights import (
    expert_weights,
    stage_block_weights,
    stored_expert_weights,
    stored_weights,
    trained_matrices,
)
from titan.spec.pipeline import Stage


@dataclass(frozen=True)
class PlannedMemory:
    rank: int
    tensors: int  # the most bytes that are alive at once
    # The bytes that the allocator has to hold, by purpose. FSDP makes reduced gradients and all-gather buffers on
    # streams of their own. Nothing else can reuse those blocks, so they count in full at all times.
    parts: dict[str, int]


@dataclass(frozen=True)
class _StageMemory:
    """One pipeline stage's memory for a single micro-batch. The keys are those of `ScheduleState`."""

    peaks: dict[tuple[str, str], MemoryPeak]  # by the action, and the state of the gradients
    idle: dict[str, MemoryPeak]  # by the state of the gradients
    per_microbatch: MemoryUse  # what each further micro-batch in flight adds


def _peaks_without_pipeline(job: PlannedJob) -> list[MemoryPeak]:
    """Returns the peaks of the passes of a step's first micro-batch, of one in the middle, and of the last."""
    stage, last = job.stages[0], job.layout.accumulation - 1
    units, peaks = stage_units(job, stage), []
    cases = {(index > 0, index == last or not job.keeps_gradients) for index in (0, (last + 1) // 2, last)}
    for has_gradients, reduces in sorted(cases):
        timeline = MemoryTimeline(job, stage, units, has_gradients)
        peaks += [timeline.forward(), timeline.backward(reduces)]
    return peaks


def _stage_memory(job: PlannedJob, stage: Stage) -> _StageMemory:
    units, peaks, idle = stage_units(job, stage), {}, {}
    first = MemoryTimeline(job, stage, units, has_gradients=False)
    peaks["forward", "fresh"] = first.forward()
    idle["fresh"] = idle["none"] = first.idle()
    peaks["backward", "none"] = first.backward(reduces=False)

    later = MemoryTimeline(job, stage, units, has_gradients=True)
    peaks["forward", "summed"] = forward = later.forward()
    saved, idle["summed"] = later.use, later.idle()
    peaks["backward", "summed"] = later.backward(reduces=False)
    peaks["reduce", "summed"] = later.reduce()
    idle["reduced"] = later.idle()
    # Only the very first forward pass gathers the weights. The others are like "summed" without its gradients.
    gradients = idle["summed"].use.gradients
    peaks["forward", "none"] = MemoryPeak(forward.tensors - gradients, forward.use._replace(gradients=0))

    # A stage also holds the output that it sends, while the input that it received is counted as a buffer.
    output = 0 if stage.last else job.sizes.residual_bytes
    received_input = 0 if stage.first else job.sizes.residual_bytes
    return _StageMemory(peaks, idle, MemoryUse(0, saved.activations + (output - received_input), saved.logits))


def _peaks_with_pipeline(job: PlannedJob, rank: int) -> list[MemoryPeak]:
    """Returns the peak in each state of the schedule that may need the most memory on a pipeline rank."""
    stages, residual = job.stages[rank :: job.layout.pp], job.sizes.residual_bytes
    memories = [_stage_memory(job, stage) for stage in stages]
    # Each micro-batch has its own buffer to receive into, from each neighbouring stage.
    neighbours = [[stage.first, stage.last].count(False) for stage in stages]
    receive_buffers = sum(neighbours) * job.microbatches

    states = peak_states(job.schedule, job.layout.pp, rank, job.microbatches)
    if job.keeps_gradients and job.layout.accumulation > 1:  # later rounds start with the gradients of earlier ones
        passes = [state for state in states if state.action != "reduce"]
        states = [*states, *(state._replace(gradients=("summed",) * len(stages)) for state in passes)]
    peaks = []
    for action, active, gradients, in_flight, finished in states:
        in_pass = action != "reduce"
        # The interleaved schedule waits for its sends, and so frees them, only at the end of the round.
        send_buffers = sum(map(mul, neighbours, finished)) if len(stages) > 1 else 0
        counted_twice = residual if in_pass and not stages[active].first else 0  # the input, which is in a buffer
        waiting = MemoryUse(activations=-counted_twice, buffers=(receive_buffers + send_buffers) * residual)
        tensors, use, all_gather = memories[active].peaks[action, gradients[active]]
        for index, memory in enumerate(memories):
            is_running = in_pass and index == active  # then its peak includes one micro-batch
            waiting = waiting.plus(memory.per_microbatch, in_flight[index] - 1 if is_running else in_flight[index])
            if index != active:
                idle = memory.idle[gradients[index]]
                tensors, use = tensors + idle.tensors, use.plus(idle.use)
        peaks.append(MemoryPeak(tensors + sum(waiting), use.plus(waiting), all_gather))
    return peaks


def _largest_matrix(block: BlockSizes) -> int:
    """Returns the elements of the block's largest trained matrix, which may be one of an expert's."""
    projections, experts = trained_matrices(block)
    return max(map(math.prod, [*projections, *experts]), default=0)


def _optimizer_bytes(job: PlannedJob, stages: list[Stage], weights: float) -> tuple[float, float]:
    """Returns the bytes of the optimizer's state and of its step's temporaries, for `weights` trained elements."""
    settings = job.config.optimizer
    blocks = [block for block, _ in job.count_blocks(*(stage.layers for stage in stages))]
    matrix = max(_largest_matrix(block) for block in blocks)
    gate_and_up = max(expert_weights(job, block).trained for block in blocks) * 2 / 3 / job.layout.expert_shards
    trains_vocabulary = (stages[0].first or stages[-1].last) and not job.lora
    vocabulary = job.loss.vocabulary * job.shape.dim if trains_vocabulary else 0
    largest_weight = max(max(matrix / job.layout.tp, vocabulary) / job.shards, gate_and_up)

    muon_weights = muon_temporaries = 0.0
    if settings.name == "Muon":  # it updates the blocks with one moment, and orthogonalizes unsharded matrices
        dense = sum(stage_block_weights(job, stage).trained for stage in stages) / job.shards
        muon_weights = dense + stored_expert_weights(job, stages).trained
        short_side = job.lora.rank if job.lora else job.shape.dim
        muon_temporaries = 4 * max(4 * matrix + 2 * short_side**2, 3.5 * gate_and_up)

    copies = {"fused": 0, "foreach": 1, "for-loop": 2}[settings.implementation]
    if job.optimizer_upcasts:
        adam_temporaries = 4 * (copies + 2) * largest_weight
    else:
        at_once = largest_weight if settings.implementation == "for-loop" else weights - muon_weights
        adam_temporaries = job.weight_bytes * copies * at_once
    return (2 * weights - muon_weights) * BYTES[settings.state_dtype], max(adam_temporaries, muon_temporaries)


def rank_memory(job: PlannedJob, pipeline_rank: int) -> PlannedMemory:
    """Returns the peak memory of the first rank at position `pipeline_rank` of the pipeline."""
    layout, stages = job.layout, job.stages[pipeline_rank :: job.layout.pp]
    stored = stored_weights(job, stages)
    gradients = job.weight_bytes * stored.trained
    weights = gradients + job.sizes.dtype_bytes * stored.frozen
    optimizer_state, optimizer_temporaries = _optimizer_bytes(job, stages, stored.trained)
    rope_tables = 8 * layout.seq_len // layout.cp * job.shape.rotary_dim * len(stages)
    inputs = rope_tables + 16 * layout.local_batch_size * layout.seq_len  # tokens and labels are int64
    reduced_gradients = gradients if job.fsdp else 0.0  # on FSDP's own stream
    if job.experts_outside_fsdp:
        reduced_gradients -= job.weight_bytes * stored_expert_weights(job, stages).trained

    peaks = _peaks_without_pipeline(job) if layout.pp == 1 else _peaks_with_pipeline(job, pipeline_rank)
    optimizer_step = MemoryUse(gradients=gradients - reduced_gradients, buffers=optimizer_temporaries)
    peaks.append(MemoryPeak(gradients + optimizer_temporaries, optimizer_step))
    highest = max((peak.use for peak in peaks), key=sum)
    parts = {
        "weights": weights,
        "gradients": highest.gradients + reduced_gradients,
        "optimizer": optimizer_state,
        "activations": highest.activations + inputs,
        "logits": highest.logits,
        "buffers": highest.buffers + max(peak.all_gather for peak in peaks),
    }
    tensors = weights + optimizer_state + inputs + max(peak.tensors for peak in peaks)
    rank = pipeline_rank * layout.world_size // layout.pp
    return PlannedMemory(rank, round(tensors), {name: round(size) for name, size in parts.items()})
