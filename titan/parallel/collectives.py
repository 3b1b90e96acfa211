"""Differentiable collectives along the first dimension, on plain tensors, eager or compiled.

Each defines its own backward pass and waits for its result, because PyTorch's lazy results and built-in gradients have
differed between versions, sometimes without an error.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from titan.torch_private import all_gather_op, all_reduce_op, all_to_all_op, reduce_scatter_op, wait_op


def wait(started: Tensor) -> Tensor:
    return wait_op(started)


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    return wait(all_gather_op(x.contiguous(), size, group))


def start_reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    """The result may be read only through `wait`."""
    return reduce_scatter_op(x.contiguous(), "sum", size, group)


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return wait(start_reduce_scatter(x, size, group))


def all_to_all(x: Tensor, size: int, group: str) -> Tensor:
    parts = [len(x) // size] * size
    return wait(all_to_all_op(x.contiguous(), parts, parts, group))


def all_reduce_max(x: Tensor, group: str) -> Tensor:
    """Returns the maximum over the group's ranks. It has no gradient."""
    return wait(all_reduce_op(x, "max", group))


class AllReduceSum(torch.nn.Module):
    """Sums over all ranks of some groups, one group after the other. It has no gradient."""

    def __init__(self, *groups: dist.ProcessGroup) -> None:
        super().__init__()
        self.groups = tuple(group.group_name for group in groups if group.size() > 1)

    def forward(self, x: Tensor) -> Tensor:
        for group in self.groups:
            x = wait(all_reduce_op(x, "sum", group))
        return x


_ADJOINT = {all_gather: reduce_scatter, reduce_scatter: all_gather, all_to_all: all_to_all}


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: "Collective") -> Tensor:
        ctx.adjoint, ctx.size, ctx.group = collective.adjoint, collective.size, collective.group
        return collective.operation(x, collective.size, collective.group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.adjoint(grad, ctx.size, ctx.group), None


class Collective(torch.nn.Module):
    """An all-gather, reduce-scatter or all-to-all, whose backward pass is the opposite collective."""

    def __init__(self, operation: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.operation, self.adjoint = operation, _ADJOINT[operation]
        self.size, self.group = group.size(), group.group_name

    def forward(self, x: Tensor) -> Tensor:
        return _WithAdjoint.apply(x, self)


def all_reduce_coalesced(tensors: list[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
    """Sums many tensors in place with one all-reduce. They may be offloaded, so it works on a copy on `device`."""
    if tensors:
        flat = torch.cat([t.flatten() for t in tensors]).to(device)
        dist.all_reduce(flat, group=group)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
