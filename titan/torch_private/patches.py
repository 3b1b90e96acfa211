"""Code that changes what PyTorch does, or reads the private state of its objects."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

# From torch 2.15 on, a schedule can be told that its round is not the step's last.
DEFERS_REDUCTIONS = "finalize_gradients" in inspect.signature(pipelining.Schedule1F1B.step).parameters


class AccumulatingStage(pipelining.PipelineStage):
    """Supports gradient accumulation. Before torch 2.15, a stage reduces and reshards after every round."""

    prepare_reduction: Callable[[nn.Module], None]

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        if DEFERS_REDUCTIONS:
            super().perform_reduce_grad(grad_scale_factor)
        elif isinstance(self.submod, FSDPModule) and torch.is_grad_enabled():
            self.prepare_reduction(self.submod)
            self.submod._get_fsdp_state()._root_post_backward_final_callback()


class LoneStage(AccumulatingStage):
    """A stage of a simulated job. Stages vote on whether all have declared their shapes, and here no peer would answer.

    Torch 2.16 skips that vote on a fake backend by itself.
    """

    def _warmup_backward_result(self, received_result: Tensor | None = None) -> Tensor:
        return torch.tensor([1])


class ScheduleActions:
    """Removes an interleaved schedule's own unshard and reshard actions, which no setting turns off."""

    def __init__(self, schedule: Any, rank: int) -> None:
        self._schedule, self._rank = schedule, rank
        self._all = getattr(schedule, "pipeline_order_with_comms", None)

    def leave_out(self, kinds: Collection[str]) -> None:
        if self._all is not None:
            own = [action for action in self._all[self._rank] if action.computation_type.name not in kinds]
            self._schedule.pipeline_order_with_comms = self._all | {self._rank: own}


def ready_for_training(schedule: Any) -> None:
    """Resets a schedule that first ran an evaluation. Before torch 2.13, its buffers would take no gradient."""
    for stages in ("stage", "stages") if torch.__version__ < "2.13.0.dev0" else ():
        if getattr(schedule, f"_{stages}_backward_initialized", None) is False:
            setattr(schedule, f"_{stages}_forward_initialized", False)


def free_reduction_buffers(root: FSDPModule) -> None:
    """Frees the last reduce-scatter's input.

    FSDP would hold it until the next backward pass, through the memory peak.
    """
    context: Any = root._get_fsdp_state()._comm_ctx
    if hasattr(context, "reduce_scatter_states"):
        held, context.reduce_scatter_states = context.reduce_scatter_states, []
    else:  # before torch 2.13 there is at most one
        held, context.reduce_scatter_state = filter(None, [context.reduce_scatter_state]), None
    for state in held:
        if state.event is not None:
            context.device_handle.current_stream().wait_event(state.event)


def plain_local(tensor: Tensor) -> Tensor:
    """Returns this rank's plain tensor, faster than `to_local`. It also unwraps torchao's float8 all-gather wrapper."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return getattr(local, "_tensor", local).detach()


def cast_shard_with(weight: Tensor, cast: Callable[[Tensor, Tensor, torch.dtype], Tensor]) -> None:
    """Replaces the three eager passes in which torchao scales and casts a shard before FSDP gathers it."""
    shard: Any = getattr(weight, "_local_tensor", None)
    if (scale := getattr(shard, "_precomputed_scale", None)) is not None:
        values, dtype = shard._tensor, shard._dtype
        shard.fsdp_pre_all_gather = lambda _mesh: ((cast(values, scale, dtype),), (scale,))


def local_corner(tensor: DTensor) -> tuple[int, ...]:
    """Returns the offsets at which this rank's shard begins, as DCP needs them."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def has_hooks(tensor: Tensor) -> bool:
    """Whether the tensor has gradient hooks. PyTorch has a public way to add them, but none to list them."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def takes_a_list(run: Any) -> Any:
    """Marks a compiled graph that is handed its inputs in one list, which it empties so that they can be freed."""
    run._boxed_call = True
    return run


@contextmanager
def watching_resizes(notice: Callable[[torch.UntypedStorage, int], None]) -> Iterator[None]:
    """Reports each resize of a storage. FSDP frees gathered weights that way, and it is not an operator."""
    resize = torch.UntypedStorage.resize_

    def watched(storage: torch.UntypedStorage, size: int) -> Any:
        notice(storage, size)
        return resize(storage, size)

    torch.UntypedStorage.resize_ = watched  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign]
