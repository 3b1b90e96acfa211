"""Caches the transposes of float8 weights for a whole step.

A float8 matmul needs its second operand in column-major order, so the backward pass needs each weight transposed.
torchao makes that copy for every micro-batch. When the gathered weights are kept for the whole step, their transposes
can be kept too.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole, LinearMMConfig


def _cast(x: Tensor, dtype: torch.dtype, matmuls: LinearMMConfig, role: GemmInputRole) -> Tensor:
    if isinstance(x, Float8TrainingTensor):  # tensor parallelism has already cast it
        return x
    return _stored(hp_tensor_to_float8_dynamic(x, dtype, matmuls, gemm_input_role=role))


def _stored(x: Tensor) -> Tensor:
    """Makes inductor write the tensor to memory once. It would otherwise make a copy for each matmul."""
    return x.as_strided(x.shape, x.stride())


# Dynamo cannot trace torchao's tensor subclass through a custom autograd function, but AOTAutograd can.
@torch.compiler.allow_in_graph
class _Matmul(torch.autograd.Function):
    """Follows torchao's tensorwise recipe, given both the weight and its transpose."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, transposed: Tensor, dtypes: tuple[Any, Any], matmuls: LinearMMConfig
    ) -> Tensor:
        x = _cast(x, dtypes[0], matmuls, GemmInputRole.INPUT)
        ctx.save_for_backward(x, transposed)
        ctx.cast = dtypes[1], matmuls, GemmInputRole.GRAD_OUTPUT
        return torch.mm(x, weight.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, transposed = ctx.saved_tensors
        grad = _cast(grad, *ctx.cast)
        x, across = (_stored(one.t().contiguous()) for one in (x, grad))
        return torch.mm(grad, transposed.t()), torch.mm(across, x.t()), None, None, None


class TransposedOnce(Float8Linear):
    transposed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.transposed is None:  # no backward pass follows
            return super().forward(input)
        dtypes = self.config.cast_config_input.target_dtype, self.config.cast_config_grad_output.target_dtype
        return _Matmul.apply(input, self.weight, self.transposed, dtypes, self.linear_mm_config)

    def drop_copies(self) -> None:
        self.transposed = None


def _transposes(*weights: Tensor) -> list[Tensor]:
    return [weight.t().contiguous() for weight in weights]


def _before_block(layers: list[TransposedOnce], transposes: Callable[..., list[Tensor]], *_: Any) -> None:
    """Transposes a block's weights. It runs after FSDP's hook, so they are gathered and in float8."""
    if torch.is_grad_enabled() and layers[0].transposed is None:
        for layer, copy in zip(layers, transposes(*(layer.weight.detach() for layer in layers)), strict=True):
            layer.transposed = copy


def transpose_once(blocks: Iterable[nn.Module], compiler: Callable[[Any], Any] | None) -> None:
    transposes = compiler(_transposes) if compiler else _transposes
    for block in blocks:
        layers: list[Any] = [module for module in block.modules() if isinstance(module, Float8Linear)]
        for layer in layers:
            layer.__class__ = TransposedOnce
        if layers:
            block.register_forward_pre_hook(partial(_before_block, layers, transposes))
