"""A rank's peak memory: its lasting state, and the fullest moment of the step."""

from dataclasses import dataclass
from operator import mul

from titan.plan.job import BYTES, PlannedJob
from titan.plan.ledger import Fullest, Ledger, Use
from titan.plan.schedule import fullest_states
from titan.plan.units import block_weights, expert_share, expert_weights, stage_units, stored_weights
from titan.spec.pipeline import Stage


@dataclass(frozen=True)
class PlannedMemory:
    rank: int
    tensors: int  # the most bytes that are alive at once
    # What the allocator has to hold. FSDP makes reduced gradients and gather buffers on streams of their own, whose
    # freed blocks serve nothing else, so these count in full at any moment.
    parts: dict[str, int]


def _plain_peaks(job: PlannedJob) -> list[Fullest]:
    stage, rounds = job.stages[0], job.layout.accumulation
    units, peaks = stage_units(job, stage), []
    # The step's first micro-batch, one in between, and the last.
    kinds = {(number > 0, number == rounds - 1 or not job.keeps_gradients) for number in (0, rounds // 2, rounds - 1)}
    for has_gradients, reduces in sorted(kinds):
        ledger = Ledger(job, stage, units, has_gradients)
        peaks += [ledger.forward(), ledger.backward(reduces)]
    return peaks


def _pipeline_peaks(job: PlannedJob, rank: int) -> list[Fullest]:
    stages, stream = job.stages[rank :: job.layout.pp], job.slice.stream
    actions: dict[tuple[str, int, str], Fullest] = {}
    resting, stashes = {}, []
    for own, stage in enumerate(stages):
        units = stage_units(job, stage)
        for phase in ("none", "summed"):
            ledger = Ledger(job, stage, units, has_gradients=phase == "summed")
            actions["forward", own, phase] = ledger.forward()
            kept, resting[own, phase] = ledger.use, ledger.at_rest()
            actions["backward", own, phase] = ledger.backward(reduces=False)
        # Only the first forward pass gathers; the later ones are those of "summed" without its gradients.
        actions["forward", own, "fresh"], resting[own, "fresh"] = actions["forward", own, "none"], resting[own, "none"]
        later, sums = actions["forward", own, "summed"], resting[own, "summed"].use.gradients
        actions["forward", own, "none"] = Fullest(later.tensors - sums, later.use._replace(gradients=0))
        actions["reduce", own, "summed"] = ledger.reduce()
        resting[own, "reduced"] = ledger.at_rest()
        # A stage holds its output too, while its input lies in a buffer.
        stashes.append(Use(0, kept.activations + stream * (stage.first - stage.last), kept.logits))
    # Every micro-batch has its own buffer to receive into, in both directions.
    directions = [(not stage.first) + (not stage.last) for stage in stages]
    receiving = sum(directions) * job.microbatches

    peaks = []
    states = fullest_states(job.schedule, job.layout.pp, rank, job.microbatches)
    if job.keeps_gradients and job.layout.accumulation > 1:  # later rounds start from the sums of earlier ones
        later_rounds = [state for state in states if state.action != "reduce"]
        states = [*states, *(state._replace(gradients=("summed",) * len(stages)) for state in later_rounds)]
    for state in states:
        action, active, gradients, in_flight, finished = state
        running = action != "reduce"
        # The interleaved schedule waits for its sends, and so lets go of them, only when the round ends.
        sent = sum(map(mul, directions, finished)) if len(stages) > 1 else 0
        in_buffer = running and not stages[active].first
        held = Use(activations=-stream * in_buffer, buffers=(receiving + sent) * stream)
        for own, count in enumerate(in_flight):
            held = held.plus(stashes[own], count - (running and own == active))
        others = [resting[own, phase] for own, phase in enumerate(gradients) if own != active]
        tensors, use, gathering = actions[action, active, gradients[active]]
        for other in others:
            tensors, use = tensors + other.tensors, use.plus(other.use)
        peaks.append(Fullest(tensors + sum(held), use.plus(held), gathering))
    return peaks


def _optimizer(job: PlannedJob, stages: list[Stage], weights: float) -> tuple[float, float]:
    """Its state, and the temporaries of its step."""
    settings = job.config.optimizer
    layers = sum(len(stage.layers) for stage in stages)
    in_blocks = layers * block_weights(job.shape, job.layout.tp, job.shards) / job.shards + expert_share(job, stages)
    in_muon = (settings.name == "Muon") * in_blocks
    matrix = job.shape.dim * max(job.shape.ffn_dim, job.shape.attention_dim)
    stacked = expert_weights(job) * 2 / 3 / job.layout.expert_shards  # a block's gates and up projections
    has_end = stages[0].first or stages[-1].last
    largest = max(matrix / job.layout.tp, has_end * job.loss.vocabulary * job.shape.dim) / job.shards
    largest = max(largest, stacked)
    widens = job.widens_to_update
    at_once = largest if widens or settings.implementation == "for-loop" else weights - in_muon
    copies = 2 * widens + {"fused": 0, "foreach": 1, "for-loop": 2}[settings.implementation]
    copied = (4 if widens else job.stored_width) * copies * at_once
    whole_matrices = 4 * max(4 * matrix + 2 * job.shape.dim**2, 3.5 * stacked) if in_muon else 0
    return (2 * weights - in_muon) * BYTES[settings.state_dtype], max(copied, whole_matrices)


def rank_memory(job: PlannedJob, pipeline_rank: int) -> PlannedMemory:
    layout, stages = job.layout, job.stages[pipeline_rank :: job.layout.pp]
    weights = stored_weights(job, stages)
    state, temporaries = _optimizer(job, stages, weights)
    rope = 8 * layout.seq_len // layout.cp * job.shape.head_dim * len(stages)
    inputs = rope + 16 * layout.local_batch_size * layout.seq_len
    peaks = _plain_peaks(job) if layout.pp == 1 else _pipeline_peaks(job, pipeline_rank)
    stored = job.stored_width * weights
    reduced = job.fsdp * stored - job.plain_experts * job.stored_width * expert_share(job, stages)
    peaks.append(Fullest(stored + temporaries, Use(gradients=stored - reduced, buffers=temporaries)))
    fullest = max((peak.use for peak in peaks), key=sum)
    parts = {
        "weights": stored,
        "gradients": fullest.gradients + reduced,
        "optimizer": state,
        "activations": fullest.activations + inputs,
        "logits": fullest.logits,
        "buffers": fullest.buffers + max(peak.gathering for peak in peaks),
    }
    tensors = stored + state + inputs + max(peak.tensors for peak in peaks)
    rank = pipeline_rank * layout.world_size // layout.pp
    return PlannedMemory(rank, round(tensors), {name: round(size) for name, size in parts.items()})
