"""Tensor parallelism's gathers in float8.

With one scale a tensor, casting the slices under their common scale gives the same bits as casting the whole. Half the
bytes travel, and the gather lies right beside its matmul, where asynchronous TP can fuse the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole, LinearMMConfig
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from titan.parallel.collectives import all_gather, largest, reduce_scatter


def _cast_and_gather(
    x: Tensor, size: int, group: str, dtype: torch.dtype, matmuls: LinearMMConfig, role: GemmInputRole
) -> Tensor:
    scale = amax_to_scale(largest(x.abs().max(), group), dtype)
    own = to_fp8_saturated(x.float() * scale, dtype)
    # Gloo knows no float8. Only there does it travel as bytes, which inductor would hand to a fused matmul unchanged.
    if dist.get_backend() == "gloo":
        whole = all_gather(own.view(torch.uint8), size, group).view(dtype)
    else:
        whole = all_gather(own, size, group)
    return Float8TrainingTensor(whole, scale, x.dtype, matmuls, role)


# Dynamo cannot follow torchao's tensors through a function of ours; the tracer behind it can.
@torch.compiler.allow_in_graph
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, group: str, dtype: torch.dtype, matmuls: LinearMMConfig) -> Tensor:
        ctx.ranks = size, group
        return _cast_and_gather(x, size, group, dtype, matmuls, GemmInputRole.INPUT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return reduce_scatter(grad, *ctx.ranks), None, None, None, None


@torch.compiler.allow_in_graph
class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, group: str, dtype: torch.dtype, matmuls: LinearMMConfig) -> Tensor:
        ctx.arguments = size, group, dtype, matmuls, GemmInputRole.GRAD_OUTPUT
        return reduce_scatter(x, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _cast_and_gather(grad, *ctx.arguments), None, None, None, None


class _OnGroup(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.size, self.group = group.size(), group.group_name


class CastThenGather(_OnGroup):
    def forward(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        dtype = layers[0].config.cast_config_input.target_dtype
        x = _Gather.apply(x, self.size, self.group, dtype, layers[0].linear_mm_config)
        return [layer(x) for layer in layers]


class ScatterWithCastGradient(_OnGroup):
    def forward(self, x: Tensor, layer: Any) -> Tensor:
        dtype = layer.config.cast_config_grad_output.target_dtype
        return _Scatter.apply(layer(x), self.size, self.group, dtype, layer.linear_mm_config)
