"""Makes the compiler write a tensor to memory instead of recomputing it in each kernel that reads it."""

from typing import Any

import torch
from torch import Tensor, nn

from titan.torch_private import with_strides


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return with_strides(x, x.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Materialize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Materialize.apply(x)
