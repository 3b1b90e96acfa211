"""Column-parallel and row-parallel (colwise, rowwise) linear layers: Megatron-style tensor and sequence parallelism.

Between layers each rank holds a slice of the tokens. A column-parallel layer all-gathers the tokens before its matmuls,
and a row-parallel layer reduce-scatters them after its matmul. These modules replace `ColumnParallel` and `RowParallel`
of `titan/models/projection.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from titan.parallel.collectives import Collective, all_gather, reduce_scatter, start_reduce_scatter, wait
from titan.spec.exchange import ProjectionPlan

Matmul = Callable[[Tensor, Tensor], Tensor]


class AnyProjection(Protocol):
    """All that tensor parallelism may use of a projection. See `titan.models.projection.Projection`."""

    def __call__(self, x: Tensor, /) -> Tensor: ...

    def plain_weight(self) -> Tensor | None: ...


class AllGatherColumnParallel(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.gather = Collective(all_gather, group)

    def forward(self, x: Tensor, *projections: AnyProjection) -> Sequence[Tensor]:
        x = self.gather(x)
        return [projection(x) for projection in projections]


class ReduceScatterRowParallel(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.scatter = Collective(reduce_scatter, group)

    def forward(self, x: Tensor, projection: AnyProjection) -> Tensor:
        return self.scatter(projection(x))


class OverlappedColumnParallel(AllGatherColumnParallel):
    """Overlaps the reduce-scatter of the input gradient with the matmuls of the weight gradients.

    It does the matmuls itself, which is right only for plain projections. Any others are called, without the overlap.
    """

    def __init__(self, group: dist.ProcessGroup, plan: ProjectionPlan, mm: Matmul) -> None:
        super().__init__(group)
        self.size, self.group, self.mm = group.size(), group.group_name, mm
        self.fused_forward, self.fused_backward = plan.fused_forward, plan.fused_backward

    def forward(self, x: Tensor, *projections: AnyProjection) -> Sequence[Tensor]:
        weights = [projection.plain_weight() for projection in projections]
        plain_weights = [weight for weight in weights if weight is not None]
        if len(plain_weights) < len(weights):
            return super().forward(x, *projections)
        products = _OverlappedMatmuls.apply(x, self, *plain_weights)
        return products[0].split([len(weight) for weight in plain_weights], 1) if self.fused_forward else products


class _OverlappedMatmuls(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: OverlappedColumnParallel, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.size, ctx.group, ctx.mm, ctx.fused = layer.size, layer.group, layer.mm, layer.fused_backward
        x = all_gather(x, layer.size, layer.group)
        ctx.save_for_backward(x, *weights)
        return tuple(layer.mm(x, weight.T) for weight in ([torch.cat(weights)] if layer.fused_forward else weights))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        rows = [len(weight) for weight in weights]
        if ctx.fused:
            grads = grads if len(grads) == 1 else (torch.cat(grads, 1),)
            # Written differently from the forward pass's `cat`, or the compiler would save that copy for every layer.
            weights = [torch.cat([weight.flatten() for weight in weights]).view(sum(rows), -1)]
        x_grad = ctx.mm(grads[0], weights[0])
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            x_grad += ctx.mm(grad, weight)
        del weights
        x_grad = start_reduce_scatter(x_grad, ctx.size, ctx.group)
        weight_grads = [ctx.mm(grad.T, x) for grad in grads]
        return wait(x_grad), None, *(weight_grads[0].split(rows) if ctx.fused else weight_grads)
