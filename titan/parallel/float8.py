"""Float8 matmuls through torchao."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from titan import torch_private
from titan.spec.config import Float8
from titan.spec.errors import ConfigError
from titan.spec.float8 import is_filtered, name_filters
from titan.torch_private.patches import cast_shard_with


def check_filters(whole_model: nn.Module, settings: Float8) -> None:
    names = [name for name, module in whole_model.named_modules() if isinstance(module, nn.Linear)]
    for pattern in name_filters(settings):
        if not any(pattern in name for name, _ in whole_model.named_modules()):
            raise ConfigError(
                f"quantize.linear.float8.filter_fqns entry {pattern!r} matches no module; "
                f"use part of a name such as {names[0]!r}, or remove it"
            )


def require_layers(count: int) -> None:
    if not count:
        raise ConfigError("quantize.linear.float8.filter_fqns leaves no layer in float8; remove an entry")


def chosen_layers(part: nn.Module, settings: Float8) -> dict[str, nn.Linear]:
    layers = {name: module for name, module in part.named_modules() if isinstance(module, nn.Linear)}
    return {n: one for n, one in layers.items() if not is_filtered(n, one.out_features, one.in_features, settings)}


def inductor_options(settings: Float8) -> dict[str, Any]:
    # When a cast is fused into a norm, it may round differently from the pass that computed its row's scale. The loss
    # then stalls, and becomes NaN after about 40 steps (pytorch/pytorch#150859).
    return {} if settings.recipe_name == "tensorwise" else {"emulate_precision_casts": True}


def convert_to_float8(part: nn.Module, settings: Float8) -> int:
    """Converts the linear layers that no filter names, and returns their number."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    chosen = chosen_layers(part, settings)
    for name, linear in chosen.items():
        if any(size % 16 for size in linear.weight.shape):
            raise ConfigError(
                f"float8 needs sizes that are multiples of 16, and a rank's {name} is {list(linear.weight.shape)}; "
                "add it to quantize.linear.float8.filter_fqns or change the tensor-parallel degree"
            )
    config = replace(
        Float8LinearConfig.from_recipe_name(settings.recipe_name),
        emulate=settings.emulate,
        enable_fsdp_float8_all_gather=settings.enable_fsdp_float8_all_gather,
    )
    convert_to_float8_training(part, config=config, module_filter_fn=lambda _module, name: name in chosen)
    return len(chosen)


class ShardCasts:
    """Prepares a step's float8 all-gathers after the weights have changed."""

    def __init__(self, compiler: Callable[[Any], Any] | None) -> None:
        self._compiled = compiler(_scaled_cast) if compiler else None

    def prepare(self, part: nn.Module) -> None:
        """Computes the scales of all weights with one all-reduce, instead of one for each weight's all-gather."""
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        precompute_float8_dynamic_scale_for_fsdp(part)
        if self._compiled:
            for weight in part.parameters():
                cast_shard_with(weight, self._cast)

    def _cast(self, shard: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        assert self._compiled is not None
        values = shard.flatten().detach()
        torch_private.mark_dynamic(values, 0)  # one kernel for weights of every size
        return self._compiled(values, scale.detach(), dtype).view(shard.shape)


def _scaled_cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype)
