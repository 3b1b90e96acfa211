"""Follows the memory of one pipeline stage through the forward and backward pass of one micro-batch.

The timeline visits the stage's FSDP units in order, allocates and frees what the model and FSDP2 would, and remembers
the peak. FSDP makes its all-gather buffers and reduced gradients on CUDA streams of their own, so these are counted
apart from the compute stream. All figures are bytes.
"""

from typing import NamedTuple, Self

from titan.plan.fsdp_units import FsdpUnit, root_unit
from titan.plan.job import PlannedJob
from titan.plan.live_bytes import LiveBytes
from titan.plan.weights import stage_expert_weights, stage_weights
from titan.spec.pipeline import Stage

_NOTHING = LiveBytes(0)


class MemoryUse(NamedTuple):
    """The bytes on the compute stream, by their purpose."""

    gradients: float = 0
    activations: float = 0
    logits: float = 0
    buffers: float = 0

    def plus(self, other: Self, times: float = 1) -> "MemoryUse":
        return MemoryUse._make([mine + times * theirs for mine, theirs in zip(self, other, strict=True)])


class MemoryPeak(NamedTuple):
    """Three maxima over a part of the step. They need not occur at the same time."""

    tensors: float = 0  # on all streams together
    use: MemoryUse = MemoryUse()  # on the compute stream
    all_gather: float = 0  # on the all-gather stream


class MemoryTimeline:
    """The memory of one stage. Call its methods in the order of a step; each returns the peak of its own part."""

    def __init__(self, job: PlannedJob, stage: Stage, units: list[FsdpUnit], has_gradients: bool) -> None:
        """`has_gradients` says that an earlier micro-batch of this step has finished its backward pass."""
        self._job, self._stage, self._units, self._root = job, stage, units, root_unit(job, stage)
        weights, experts = stage_weights(job, stage).trained, stage_expert_weights(job, stage).trained
        fsdp_experts = 0 if job.experts_outside_fsdp else experts
        accumulates = job.layout.accumulation > 1

        # Unsharded gradients are either accumulated until the last micro-batch, or reduced after each one.
        defers_reduction = job.keeps_gradients or job.layout.pp > 1 or not job.fsdp
        has_reduced = has_gradients and not defers_reduction
        self._has_gradients = has_gradients
        self._has_unsharded_gradients = has_gradients and defers_reduction
        self._starts_gathered = has_gradients and (defers_reduction or job.keeps_weights)
        self._stays_gathered_after_reduce = job.keeps_weights and not job.keeps_gradients and accumulates
        self._reshards_after_forward = job.reshards and not defers_reduction
        # By default the last unit stays gathered, because its backward pass comes next.
        self._last_unit = max(index for index, unit in enumerate(units) if any(unit.weights))
        reshards_all = job.config.parallelism.fsdp_reshard_after_forward == "always"
        self._unit_kept_gathered = None if reshards_all else self._last_unit

        self._activations = self._logits = self._gradients = 0.0
        if self._has_unsharded_gradients:
            self._gradients += (weights + fsdp_experts) * job.reduce_bytes
        if has_gradients and job.experts_outside_fsdp:
            self._gradients += experts * job.weight_bytes

        self._all_gather_buffers = self._gathered_weights = 0.0
        if job.fsdp:
            self._gathered_weights += self._root.gathered_bytes
            if self._starts_gathered:
                self._gathered_weights += sum((u.gathered_bytes + u.transposed_bytes) * u.repeats for u in units)

        self._all_sharded_gradients = job.weight_bytes * (
            weights / job.shards + fsdp_experts / job.layout.expert_shards
        )
        earlier_round_reduced = job.fsdp and job.layout.pp > 1 and accumulates and not job.keeps_gradients
        self._sharded_gradients = self._all_sharded_gradients if has_reduced or earlier_round_reduced else 0.0
        # The micro-batch before ended by reducing the first unit. That buffer lives until the last unit runs.
        reduced_last = units[0].weights.trained or self._root.weights.trained
        if job.lora:  # the embedding is frozen
            reduced_last = next((unit.weights.trained for unit in units if unit.weights.trained), 0)
        self._reduce_buffer = reduced_last * job.reduce_bytes if has_reduced else 0
        self._peak = MemoryPeak()

    @property
    def use(self) -> MemoryUse:
        """What the compute stream holds at this point."""
        return MemoryUse(self._gradients, self._activations, self._logits, self._gathered_weights + self._reduce_buffer)

    def idle(self) -> MemoryPeak:
        """Returns the gathered weights and gradients that the stage holds while its rank runs another stage."""
        use = MemoryUse(gradients=self._gradients, buffers=self._gathered_weights)
        return MemoryPeak(sum(use) + self._sharded_gradients, use)

    def forward(self) -> MemoryPeak:
        """Runs the forward pass."""
        self._peak = MemoryPeak()
        gathers = self._job.fsdp and not self._starts_gathered
        communicates = gathers and self._job.shards > 1
        self._all_gather_buffers = self._root.gathered_bytes if communicates else 0
        for index, unit in enumerate(self._units):
            if gathers and self._job.shape.n_experts:  # in a MoE model, each unit prefetches the next
                dense, experts = self._all_gather_sizes(unit)
                self._all_gather_buffers = experts if unit.gathered_expert_bytes else dense
                if index + 1 < len(self._units):
                    self._all_gather_buffers += sum(self._all_gather_sizes(self._units[index + 1]))
            elif communicates and any(unit.weights):  # a unit's buffer lives until the next unit has arrived
                self._all_gather_buffers += unit.gathered_bytes
                self._update_peak()
                self._all_gather_buffers = unit.gathered_bytes
            if gathers:
                self._gathered_weights += (unit.gathered_bytes + unit.transposed_bytes) * unit.repeats
            if index >= self._last_unit:
                self._reduce_buffer = 0
            for point in unit.footprint.forward:
                self._update_peak(point)
            self._activations += unit.repeats * unit.footprint.saved.activations
            self._logits += unit.repeats * unit.footprint.saved.logits
            if self._reshards(index):
                self._gathered_weights -= unit.gathered_bytes * unit.repeats
        return self._peak

    def backward(self, reduces: bool) -> MemoryPeak:
        """Runs the backward pass. With `reduces`, FSDP reduces each unit's gradients as soon as they are complete."""
        self._peak = MemoryPeak()
        dtype_bytes = self._job.sizes.dtype_bytes
        new_gradients = not self._has_unsharded_gradients
        # In the same dtype, autograd adds each gradient to its sum as soon as it has computed it.
        accumulates_in_place = self._has_unsharded_gradients and dtype_bytes == self._job.reduce_bytes
        tied_gradient = 0.0
        for index, unit in reversed(list(enumerate(self._units))):
            if self._reshards(index):
                if unit.forward_only:
                    unit = unit._replace(gathered_bytes=0)
                self._gathered_weights += unit.gathered_bytes * unit.repeats
            self._activations -= unit.repeats * unit.footprint.saved.activations
            self._logits -= unit.repeats * unit.footprint.saved.logits
            next_unit = self._units[index - 1]
            prefetches = index > 0 and self._reshards(index - 1) and not next_unit.forward_only
            self._all_gather_buffers = sum(self._all_gather_sizes(next_unit)) if prefetches else 0
            accumulated = 0.0
            for activations, logits, gradients in unit.footprint.backward:
                pending = gradients
                if accumulates_in_place:
                    pending = min(gradients - accumulated, unit.largest_weight * dtype_bytes)
                self._update_peak(LiveBytes(activations, logits, pending))
                accumulated = gradients
            if any(unit.weights):
                self._finish_unit(unit, reduces, new_gradients)
            elif index > 0 and (self._stage.first or not accumulates_in_place):
                # The gradient of a tied head is held until the root unit finishes.
                tied_gradient = unit.largest_weight * dtype_bytes
                self._gradients += tied_gradient
        self._gradients -= tied_gradient
        self._finish_unit(self._root, reduces, new_gradients)
        return self._peak

    def reduce(self) -> MemoryPeak:
        """Reduces all gradients, as a pipeline stage does after its last micro-batch."""
        self._peak = MemoryPeak()
        for unit in (self._root, *self._units):
            self._finish_unit(unit, reduces=True, new_gradients=False)
        return self._peak

    def _reshards(self, index: int) -> bool:
        return self._reshards_after_forward and index != self._unit_kept_gathered

    def _all_gather_sizes(self, unit: FsdpUnit) -> tuple[float, float]:
        """Returns the all-gather buffers of a unit's dense weights and of its experts. One shard needs no buffer."""
        dense = unit.gathered_bytes - unit.gathered_expert_bytes if self._job.shards > 1 else 0
        experts = unit.gathered_expert_bytes if self._job.layout.expert_shards > 1 else 0
        return dense, experts

    def _finish_unit(self, unit: FsdpUnit, reduces: bool, new_gradients: bool) -> None:
        """Runs FSDP's post-backward step. `new_gradients` says that they were not added to earlier unsharded ones."""
        job = self._job
        dense_bytes = unit.gathered_bytes - unit.gathered_expert_bytes
        if any(unit.expert_weights) and not job.experts_outside_fsdp:
            # The experts are finished first, while the block's dense gradients wait.
            experts = unit._replace(weights=unit.expert_weights, gathered_bytes=unit.gathered_expert_bytes)
            dense_gradients = unit.weights.trained * job.sizes.dtype_bytes if new_gradients else 0
            # Of merged blocks that reshard, only one is gathered at a time.
            not_gathered = (unit.repeats - 1) * dense_bytes if self._reshards_after_forward else 0
            self._gradients += dense_gradients
            self._gathered_weights -= not_gathered
            self._finish_weights(job.layout.expert_shards, experts, reduces, new_gradients)
            self._gathered_weights += not_gathered
            self._gradients -= dense_gradients
            largest_dense = min(unit.largest_weight, unit.weights.trained)
            unit = unit._replace(gathered_bytes=dense_bytes, largest_weight=largest_dense)
        elif any(unit.expert_weights):
            if new_gradients and not self._has_gradients:
                self._gradients += unit.repeats * unit.expert_weights.trained * job.weight_bytes
            if job.keeps_weights:  # the experts' copies in the compute dtype stay until the step ends
                unit = unit._replace(gathered_bytes=dense_bytes)
        self._finish_weights(job.shards, unit, reduces, new_gradients)

    def _finish_weights(self, shards: int, unit: FsdpUnit, reduces: bool, new_gradients: bool) -> None:
        """Keeps or reduces the gradients of weights that are all split into `shards` shards."""
        job, dtype_bytes, trained = self._job, self._job.sizes.dtype_bytes, unit.weights.trained
        unsharded_gradients = unit.repeats * trained * job.reduce_bytes
        if not (reduces and job.fsdp):
            if new_gradients:
                self._gradients += unsharded_gradients
                if dtype_bytes < job.reduce_bytes:  # they are upcast one at a time
                    self._update_peak(LiveBytes(0, gradients=unit.largest_weight * dtype_bytes))
            return
        if not self._stays_gathered_after_reduce:
            self._gathered_weights -= unit.repeats * unit.gathered_bytes
        if not trained:
            return
        if not new_gradients:
            self._gradients -= unsharded_gradients
        self._reduce_buffer = trained * job.reduce_bytes
        shard = job.weight_bytes * trained / shards
        self._sharded_gradients = min(self._sharded_gradients + (unit.repeats - 1) * shard, self._all_sharded_gradients)
        # First the gradients are copied into the reduce-scatter buffer. Then they are freed, and the shard is made.
        copied = trained * (dtype_bytes if new_gradients else job.reduce_bytes)
        self._update_peak(LiveBytes(job.sizes.residual_bytes, gradients=copied))
        self._sharded_gradients += shard
        temporaries = self._reduce_buffer / shards if job.reduce_bytes > job.weight_bytes else 0  # before the downcast
        if shards > 1 and unit.largest_weight == trained:
            temporaries += copied  # FSDP frees a unit's last gradient late, which matters if it is the only one
        self._update_peak(LiveBytes(job.sizes.residual_bytes, gradients=temporaries))
        self._sharded_gradients = min(self._sharded_gradients, self._all_sharded_gradients)

    def _update_peak(self, extra: LiveBytes = _NOTHING) -> None:
        """Raises the peak to what is allocated at this point, plus `extra`."""
        lasting = self._gradients + self._activations + self._logits + self._gathered_weights + self._reduce_buffer
        compute_stream = lasting + sum(extra)
        all_streams = compute_stream + self._sharded_gradients + self._all_gather_buffers
        tensors, use, all_gather = self._peak
        if compute_stream > sum(use):
            use = MemoryUse(
                self._gradients + extra.gradients,
                self._activations + extra.activations,
                self._logits + extra.logits,
                self._gathered_weights + self._reduce_buffer,
            )
        elif all_streams <= tensors and self._all_gather_buffers <= all_gather:
            return
        self._peak = MemoryPeak(max(tensors, all_streams), use, max(all_gather, self._all_gather_buffers))
