"""Column-parallel and row-parallel layers whose all-gathers are in float8.

With one scale per tensor, casting each slice with the common scale gives the same bits as casting the whole tensor. The
all-gather moves half the bytes, and lies right before its matmul, where async TP can fuse the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole, LinearMMConfig
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from titan.parallel.collectives import all_gather, all_reduce_max, reduce_scatter


def _cast_and_gather(
    x: Tensor, size: int, group: str, dtype: torch.dtype, matmuls: LinearMMConfig, role: GemmInputRole
) -> Tensor:
    scale = amax_to_scale(all_reduce_max(x.abs().max(), group), dtype)
    own = to_fp8_saturated(x.float() * scale, dtype)
    # Gloo has no float8, so it gets bytes. NCCL must not: inductor would pass the bytes on to a fused matmul.
    if dist.get_backend() == "gloo":
        whole = all_gather(own.view(torch.uint8), size, group).view(dtype)
    else:
        whole = all_gather(own, size, group)
    return Float8TrainingTensor(whole, scale, x.dtype, matmuls, role)


# Dynamo cannot trace torchao's tensor subclass through a custom autograd function, but AOTAutograd can.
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


class Float8ColumnParallel(_OnGroup):
    """Casts the input to float8, and then all-gathers it."""

    def forward(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        dtype = layers[0].config.cast_config_input.target_dtype
        x = _Gather.apply(x, self.size, self.group, dtype, layers[0].linear_mm_config)
        return [layer(x) for layer in layers]


class Float8RowParallel(_OnGroup):
    """Reduce-scatters the output. The backward pass casts its gradient to float8 before the all-gather."""

    def forward(self, x: Tensor, layer: Any) -> Tensor:
        dtype = layer.config.cast_config_grad_output.target_dtype
        return _Scatter.apply(layer(x), self.size, self.group, dtype, layer.linear_mm_config)
