"""`ParallelModel`: this rank's share of a model, with the same interface in every parallel layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from titan.batch import Batch, BatchInfo, loss_token_share
from titan.parallel.async_tp import AsyncTP
from titan.parallel.collectives import all_reduce_coalesced
from titan.parallel.float8 import ShardCasts
from titan.parallel.fsdp import Accumulation, gradient_divisor, reshard_all
from titan.parallel.grad_norm import total_grad_norm
from titan.parallel.mesh import Mesh
from titan.parallel.pipeline import Pipeline
from titan.parallel.shards import Shard
from titan.runtime.activity import doing
from titan.spec.step_parts import BACKWARD, FORWARD
from titan.torch_private import foreach_zero_


class Loss(NamedTuple):
    """One rank's share of the loss. With both summed over all ranks, `total` / `tokens` is the mean loss."""

    total: Tensor
    tokens: Tensor


@runtime_checkable
class HoldsCopies(Protocol):
    """A module that caches casts or transposes of its weights from one local batch to the next."""

    def drop_copies(self) -> None: ...


@dataclass
class ParallelModel:
    parts: list[nn.Module]
    shards: list[Shard]
    mesh: Mesh
    pipeline: Pipeline | None
    accumulation: Accumulation
    loss_parallel: bool  # whether tensor parallelism splits the vocabulary
    microbatch_size: int | None  # set under pipeline parallelism
    async_tp: AsyncTP | None
    compiled: list[str]
    graph_breaks: set[str]  # their causes, known once a step has run
    may_leave_unused: bool  # whether a parameter may get no gradient
    takes_batch_info: bool
    float8_layers: int
    float8_casts: ShardCasts | None

    @cached_property
    def trained(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.parameter.requires_grad]

    @cached_property
    def _holders(self) -> list[HoldsCopies]:
        return [module for part in self.parts for module in part.modules() if isinstance(module, HoldsCopies)]

    def forward_backward(self, batch: Batch, progress: Callable[[], None] = lambda: None) -> Loss:
        """Runs this rank's share of a step, one local batch at a time (gradient accumulation).

        Afterwards each shard has the gradient of the mean loss over the loss tokens of all ranks.
        """
        size = self.mesh.layout.local_batch_size
        host_batches, batches = batch.split(size), batch.to(self.mesh.world.device).split(size)
        tokens = self._loss_tokens(batches)
        global_tokens = tokens.clone()
        if self.mesh.world.size > 1:
            dist.all_reduce(global_tokens)
        scale = (gradient_divisor(self.mesh) / global_tokens.clamp(min=1)).float()
        total = torch.zeros_like(tokens)
        for number, (local_batch, on_host) in enumerate(zip(batches, host_batches, strict=True), 1):
            if self.pipeline is None:
                self.accumulation.prepare(self.parts[0], last=number == len(batches))
            else:
                self.pipeline.prepare_round(self.accumulation, first=number == 1, last=number == len(batches))
            total += self._run(local_batch, on_host, scale)
            progress()
        with doing(BACKWARD):
            self._finish_gradients()
        return Loss(total, tokens)

    def _finish_gradients(self) -> None:
        self._drop_copies()
        if self.async_tp is not None:
            self.async_tp.after_training_pass()
        if self.may_leave_unused:
            self._fill_missing_gradients()
        self._all_reduce_replicated_gradients()
        # The fake process group leaves the results of its reductions uninitialized.
        if self.mesh.world.simulated and self.trained:
            foreach_zero_([shard.grad for shard in self.trained])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns dropout off. Afterwards each module gets its own mode back, as a frozen one may stay in eval mode."""
        modes = {module: module.training for part in self.parts for module in part.modules()}
        try:
            for part in self.parts:
                part.eval()
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Loss:
        """Returns the loss of one local batch, with no backward pass."""
        on_device = batch.to(self.mesh.world.device)
        total = self._run(on_device, batch, None).double()
        for part in self.parts:
            reshard_all(part)
        self._drop_copies()
        return Loss(total, self._loss_tokens([on_device]))

    def grad_norm(self) -> Tensor:
        return total_grad_norm(self.trained, self.mesh.world, self.accumulation.norm_dtype)

    def zero_grad(self) -> None:
        for shard in self.shards:
            shard.parameter.grad = None

    def weights_changed(self) -> None:
        """Call this after an optimizer step or a checkpoint load."""
        if self.float8_casts is not None:
            for part in self.parts:
                self.float8_casts.prepare(part)

    def _drop_copies(self) -> None:
        """Drops cached copies of the weights, before the optimizer changes them."""
        for module in self._holders:
            module.drop_copies()

    def _own_positions(self, x: Tensor) -> Tensor:
        """Returns this context-parallel rank's part of each sequence."""
        return x[:, self.mesh.positions.start : self.mesh.positions.stop].contiguous()

    def _loss_tokens(self, batches: Sequence[Batch]) -> Tensor:
        """Counts the tokens that have a label, so that the sum over all ranks has each of them once."""
        count = torch.stack([(self._own_positions(batch.labels) >= 0).sum() for batch in batches]).sum().double()
        is_last_stage = self.mesh.pp_rank == self.mesh.layout.pp - 1
        return count * is_last_stage / self.mesh.layout.tp

    def _batch_info(self, on_host: Batch, scale: Tensor | None) -> BatchInfo:
        info = BatchInfo() if scale is None else BatchInfo(scale, loss_token_share(on_host))
        if on_host.document_ids is None:
            return info
        rows = len(on_host.labels)
        microbatches = rows // (self.microbatch_size or rows)
        # Without loss parallelism, each tensor-parallel rank's output layer gets a slice of the tokens.
        token_slices = 1 if self.loss_parallel else self.mesh.layout.tp
        documents_per_row = 1 + on_host.document_ids.diff(dim=1).ne(0).sum(1)
        has_label = self._own_positions(on_host.labels) >= 0
        return replace(
            info,
            max_documents=int(documents_per_row.view(microbatches, -1).sum(1).max()),
            max_loss_tokens=int(has_label.view(microbatches * token_slices, -1).sum(1).max()),
        )

    def _run(self, batch: Batch, on_host: Batch, scale: Tensor | None) -> Tensor:
        """Runs one local batch, and returns its summed loss.

        `scale` is the loss's gradient; None skips the backward.
        """
        inputs: dict[str, Any] = {}
        for name, tensor in batch.tensors.items():
            # Attention sees whole sequences, even under context parallelism.
            inputs[name] = tensor if name == "document_ids" else self._own_positions(tensor)
        tokens = inputs.pop("tokens")
        if self.takes_batch_info:
            inputs["info"] = self._batch_info(on_host, scale)
        if self.pipeline is not None:
            loss = self.pipeline.run(tokens, inputs, scale)
        else:
            with doing(FORWARD):
                loss = self.parts[0](tokens, **inputs)
            if scale is not None:
                with doing(BACKWARD):
                    loss.backward(scale)
        # Under loss parallelism, each tensor-parallel rank ends up with the whole loss.
        return loss.detach().double() / (self.mesh.layout.tp if self.loss_parallel else 1)

    def _fill_missing_gradients(self) -> None:
        """Gives an unused parameter a zero gradient, as it would get if only another rank's tokens had reached it."""
        for shard in self.trained:
            if shard.parameter.grad is None:
                shard.parameter.grad = torch.zeros_like(shard.parameter)

    def _all_reduce_replicated_gradients(self) -> None:
        """Sums the gradients that FSDP does not: of what tensor parallelism does not split, such as norms and one of
        LoRA's two factors, and of a pipeline's tied weights.
        """
        mesh, device = self.mesh, self.mesh.world.device
        if mesh.has_tensor_parallel:
            all_reduce_coalesced([shard.grad for shard in self.trained if shard.tp_dim is None], mesh.tp, device)
        if tied := [shard.grad for shard in self.trained if shard.stages > 1]:
            assert mesh.pipeline_ends is not None
            all_reduce_coalesced(tied, mesh.pipeline_ends, device)
