"""`Trainer`: one optimizer step, and the state that a checkpoint holds. It has no clocks, files or printing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from titan.batch import Batch
from titan.checkpoint.manifest import Base
from titan.data.corpus import Corpus
from titan.data.loader import TrainLoader, ValidationLoader
from titan.metrics.sources import SourceRows
from titan.models.dropout import with_dropout_seeds
from titan.optim.optimizer import ShardOptimizer
from titan.optim.schedule import learning_rate, muon_learning_rate
from titan.parallel.model import Loss, ParallelModel
from titan.runtime.activity import doing
from titan.runtime.world import World
from titan.spec.config import JobConfig
from titan.spec.layout import Layout
from titan.spec.shapes import Counts, DecoderShape
from titan.spec.step_parts import HOST, OPTIMIZER
from titan.train.source_losses import SourceLosses
from titan.workloads.choose import count_model
from titan.workloads.workload import Workload, seed_host_generators


class StepResult(NamedTuple):
    """The tensors stay on the device, because reading one would make the host wait for the GPU."""

    loss: Loss
    grad_norm: Tensor
    lr: float
    attention_span: float  # the length of a token's document or sequence, averaged over the tokens
    routing: Tensor | None = None  # see `Workload.take_routing`
    updated: bool = True
    sources: SourceRows | None = None


def trained_names(model: ParallelModel) -> set[str]:
    """Returns the names of the trained parameters of all pipeline stages. Every rank must call it."""
    return set().union(*model.mesh.world.gather([shard.name for shard in model.trained]))


@dataclass
class Evaluator:
    """A parallelized model without an optimizer: enough to compute losses and to load or save weights."""

    config: JobConfig
    world: World
    layout: Layout
    dtype: torch.dtype
    workload: Workload
    model: ParallelModel
    base: Base | None = field(default=None, kw_only=True)  # under LoRA, set when the weights are loaded

    def losses(self, batches: Iterable[Batch]) -> Iterator[Loss]:
        with self.model.evaluating():
            for batch in batches:
                yield self.model.evaluate(batch)

    def weights(self) -> dict[str, DTensor]:
        """Returns views of this rank's weights, named alike in every layout. Loading into them loads the model."""
        return {shard.name: shard.distributed(shard.weight) for shard in self.model.shards}

    def buffers(self) -> dict[str, Tensor]:
        """Returns this rank's buffers among those that belong to the model's state."""
        if not (saved := set(self.workload.saved_buffers)):
            return {}
        # A user's forward pass may make one tensor the value of two buffers.
        held = (pair for part in self.model.parts for pair in part.named_buffers(remove_duplicate=False))
        return {name: buffer for name, buffer in held if name in saved}


@dataclass
class Trainer(Evaluator):
    optimizer: ShardOptimizer
    corpus: Corpus
    loader: TrainLoader
    validation_corpus: Corpus | None
    validation_loader: ValidationLoader | None = None
    step: int = 0  # steps done
    tokens_seen: int = 0  # without padding
    skipped_steps: int = 0  # those of the steps done that made no update

    @cached_property
    def counts(self) -> Counts:
        return count_model(self.workload)

    @cached_property
    def _source_losses(self) -> SourceLosses:
        return SourceLosses(self.model, self.workload.is_custom)

    def train_step(
        self,
        batch: Batch,
        progress: Callable[[], None] = lambda: None,
        accepts: Callable[[Loss, Tensor], bool] | None = None,
    ) -> StepResult:
        """Runs forward, backward and the optimizer. `batch` is this rank's share of the global batch.

        `progress` is called after each local batch, to tell the watchdog that the job is alive. `accepts` gets the loss
        and the gradient norm. If it returns False, the step leaves the weights, buffers and moments as they were.
        """
        buffers = {name: buffer.clone() for name, buffer in self.buffers().items()} if accepts else {}
        with nullcontext() if batch.sources is None else self._source_losses.collecting():
            loss, updated = self.backward(batch, progress), True
        sources = None if batch.sources is None else self._source_losses.take(batch)
        with doing(OPTIMIZER):
            if accepts is None:
                grad_norm, lr = self.update()
            else:
                grad_norm = self.model.grad_norm()
                with doing(HOST):
                    updated = accepts(loss, grad_norm)
                lr = self.update(grad_norm)[1] if updated else self._skip_update(buffers)
            self.model.zero_grad()
        routing = self.workload.take_routing(self.model.parts)
        return StepResult(loss, grad_norm, lr, self._attention_span(batch), routing, updated, sources)

    def backward(self, batch: Batch, progress: Callable[[], None] = lambda: None) -> Loss:
        """Runs the forward and backward passes, and leaves the gradients in the model."""
        self.tokens_seen += batch.counts.non_padding_tokens if batch.counts else self.layout.tokens_per_step
        if self.workload.is_custom:
            seed_host_generators(self.config.debug.seed, self.step + 1)
        if self.workload.lora and self.workload.lora.dropout:
            first_row = self.model.mesh.dp_rank * len(batch.tokens)
            batch = with_dropout_seeds(batch, self.config.debug.seed, self.step + 1, first_row)
        self.workload.take_routing(self.model.parts)  # a pass that no step followed must not count towards this one
        return self.model.forward_backward(batch, progress)

    def update(self, grad_norm: Tensor | None = None) -> tuple[Tensor, float]:
        """Clips the gradients and applies them. Returns their norm before clipping, and the learning rate."""
        self.step += 1
        training, lr = self.config.training, learning_rate(self.step, self.config)
        with torch.profiler.record_function("titan::optimizer"):
            norm = self.model.grad_norm() if grad_norm is None else grad_norm
            divisor = ((norm + 1e-6) / training.max_norm).clamp(min=1) if training.max_norm else torch.ones_like(norm)
            self.optimizer.step(self.step - self.skipped_steps, lr, divisor, muon_learning_rate(self.step, self.config))
            self.workload.balance_routers(self.model.parts, self.model.mesh)
            self.model.weights_changed()
        return norm, lr

    def _skip_update(self, buffers: dict[str, Tensor]) -> float:
        """Counts the step, and gives the buffers their earlier values back. Returns the step's learning rate."""
        self.step += 1
        self.skipped_steps += 1
        for name, buffer in self.buffers().items():
            buffer.copy_(buffers[name])
        self.model.weights_changed()  # float8 prepares its casts anew for each step
        return learning_rate(self.step, self.config)

    def moments(self) -> dict[str, DTensor]:
        """Returns views of the optimizer's state, named `<parameter name>.<moment>`."""
        return {
            f"{shard.name}.{kind}": shard.distributed(moment)
            for shard in self.model.trained
            for kind, moment in self.optimizer.moments[shard.name].items()
        }

    def _attention_span(self, batch: Batch) -> float:
        """Returns the span that the step's attention FLOPs are counted with."""
        if batch.counts is not None:
            lengths = torch.tensor(batch.counts.document_lengths)
        elif batch.document_ids is not None:
            lengths = torch.cat([row.bincount() for row in batch.document_ids])
        else:
            return self.layout.seq_len
        shape, tokens = self.workload.shape, int(lengths.sum())
        span = int((lengths * lengths).sum()) / tokens
        if not (isinstance(shape, DecoderShape) and shape.sliding_window):
            return span
        return shape.equivalent_span(span, int((lengths * lengths.clamp(max=shape.sliding_window)).sum()) / tokens)
