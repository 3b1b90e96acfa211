"""A block's ways off and back onto the residual stream under tensor parallelism: a collective with its matmuls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from titan.parallel.collectives import Collective, all_gather, reduce_scatter, start_reduce_scatter, wait
from titan.spec.exchange import Exchange

Matmul = Callable[[Tensor, Tensor], Tensor]


class GatherThenProject(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.gather = Collective(all_gather, group)

    def forward(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        x = self.gather(x)
        return [layer(x) for layer in layers]


class ProjectThenScatter(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.scatter = Collective(reduce_scatter, group)

    def forward(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self.scatter(layer(x))


class OverlappedProjections(nn.Module):
    """`GatherThenProject`, with a backward pass that scatters the input's gradient while it takes the weights'."""

    def __init__(self, group: dist.ProcessGroup, exchange: Exchange, mm: Matmul) -> None:
        super().__init__()
        self.size, self.group, self.mm = group.size(), group.group_name, mm
        self.joined_forward, self.joined_backward = exchange.joined_forward, exchange.joined_backward

    def forward(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        products = _Overlapped.apply(x, self, *(layer.weight for layer in layers))
        return products[0].split([layer.out_features for layer in layers], 1) if self.joined_forward else products


class _Overlapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: OverlappedProjections, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.size, ctx.group, ctx.mm, ctx.joined = how.size, how.group, how.mm, how.joined_backward
        x = all_gather(x, how.size, how.group)
        ctx.save_for_backward(x, *weights)
        return tuple(how.mm(x, weight.T) for weight in ([torch.cat(weights)] if how.joined_forward else weights))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        rows = [len(weight) for weight in weights]
        if ctx.joined:
            grads = grads if len(grads) == 1 else (torch.cat(grads, 1),)
            # Spelt unlike the forward pass's copy, which the compiler would otherwise keep for every layer.
            weights = [torch.cat([weight.flatten() for weight in weights]).view(sum(rows), -1)]
        x_grad = ctx.mm(grads[0], weights[0])
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            x_grad += ctx.mm(grad, weight)
        del weights
        x_grad = start_reduce_scatter(x_grad, ctx.size, ctx.group)
        weight_grads = [ctx.mm(grad.T, x) for grad in grads]
        return wait(x_grad), None, *(weight_grads[0].split(rows) if ctx.joined else weight_grads)
