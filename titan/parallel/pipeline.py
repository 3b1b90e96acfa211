"""Runs this rank's stages under a schedule of `torch.distributed.pipelining`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule

from titan.parallel.data import Accumulation
from titan.parallel.mesh import Mesh
from titan.spec.config import Parallelism
from titan.spec.pipeline import Stage, microbatch_count, schedule_name

# From torch 2.15 on, a schedule can be told that its round is not the step's last.
DEFERS_REDUCTIONS = "finalize_gradients" in inspect.signature(pipelining.Schedule1F1B.step).parameters


class _Stage(pipelining.PipelineStage):
    """Before that, a stage ends every round as a whole step: it reduces the gradients and frees the weights."""

    prepare_reduction: Callable[[nn.Module], None]

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        if DEFERS_REDUCTIONS:
            super().perform_reduce_grad(grad_scale_factor)
        elif isinstance(self.submod, FSDPModule) and torch.is_grad_enabled():
            self.prepare_reduction(self.submod)
            self.submod._get_fsdp_state()._root_post_backward_final_callback()


class _LoneStage(_Stage):
    """A stage of a simulated job. Stages vote on whether all declared their shapes, and here no answer would come."""

    def _warmup_backward_result(self, received_result: Tensor | None = None) -> Tensor:
        return torch.tensor([1])


class Pipeline:
    def __init__(
        self,
        parts: Sequence[nn.Module],
        stages: Sequence[Stage],
        mesh: Mesh,
        settings: Parallelism,
        width: int,
        dtype: torch.dtype,
    ) -> None:
        layout, device = mesh.layout, mesh.world.device
        self._first, self._rank = stages[0].first, mesh.pp_rank
        self._scale = torch.ones((), device=device)
        # Declared shapes spare the stages a trial run to find them.
        tokens = torch.empty(
            settings.pipeline_parallel_microbatch_size, len(mesh.positions), dtype=torch.long, device="meta"
        )
        hidden = torch.empty(tokens.numel() // layout.tp, width, dtype=dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        self._runners = runners = [
            (_LoneStage if mesh.world.simulated else _Stage)(
                part,
                stage.index,
                stage.count,
                device,
                input_args=tokens if stage.first else hidden,
                output_args=loss if stage.last else hidden,
                group=mesh.pp,
            )
            for part, stage in zip(parts, stages, strict=True)
        ]
        # Gradients arrive already scaled, and may hold earlier batches of the step: the schedule must leave them be.
        self._schedule = getattr(pipelining, f"Schedule{schedule_name(settings)}")(
            runners if len(runners) > 1 else runners[0],
            microbatch_count(settings, layout),
            loss_fn=self._with_scaled_gradient,
            scale_grads=False,
        )
        # An interleaved schedule also has actions of its own that gather a stage and free it.
        self._actions = getattr(self._schedule, "pipeline_order_with_comms", None)
        self._round: dict[str, bool] = {}

    def prepare_round(self, accumulation: Accumulation, first: bool, last: bool) -> None:
        """A round is one local batch of a step."""
        if DEFERS_REDUCTIONS:
            self._round = {"finalize_gradients": last or not accumulation.keeps_gradients}
            return
        for runner in self._runners:
            runner.prepare_reduction = partial(accumulation.prepare, last=last)
        if accumulation.keeps_weights:
            self._leave_out({name for name, due in (("UNSHARD", first), ("RESHARD", last)) if not due})

    def _leave_out(self, kinds: set[str]) -> None:
        if self._actions is not None:
            own = [action for action in self._actions[self._rank] if action.computation_type.name not in kinds]
            self._schedule.pipeline_order_with_comms = self._actions | {self._rank: own}

    def _with_scaled_gradient(self, loss: Tensor, _target: Tensor) -> Tensor:
        return loss.detach() + (loss - loss.detach()) * self._scale

    def run(self, tokens: Tensor, inputs: dict[str, Tensor], scale: Tensor | None) -> Tensor:
        """The summed loss on the last stage's rank, and zero elsewhere. Without `scale` there is no backward pass."""
        losses: list[Tensor] = []
        if scale is None:
            self._leave_out(set())
        step = self._schedule.eval if scale is None else partial(self._schedule.step, **self._round)
        self._scale = self._scale if scale is None else scale
        step(*([tokens] if self._first else []), target=inputs["labels"], losses=losses, return_outputs=False, **inputs)
        return sum((loss.detach() for loss in losses), torch.zeros_like(self._scale))
