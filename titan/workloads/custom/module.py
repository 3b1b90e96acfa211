"""Builds a user's module from the seed, checks that it can be sharded, and adapts it to mixed precision."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from titan.spec.config import JobConfig, Model
from titan.spec.errors import ConfigError
from titan.spec.lists import join_limited
from titan.spec.model import shape_overrides
from titan.torch_private import tree_leaves
from titan.torch_private.patches import has_hooks
from titan.workloads.custom.importing import explained, find_builder

log = logging.getLogger(__name__)


def build_module(config: JobConfig) -> nn.Module:
    name, seed = config.model.name, config.debug.seed
    builder = find_builder(name)
    with ExitStack() as undo, explained(name, "building it"):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        given = config.model_copy(deep=True)
        with _watching(given.model) as read:
            module = builder(given)
    sizes = shape_overrides(config.model).keys() | ({"dropout"} if config.model.dropout is not None else set())
    if "__dict__" not in read and (idle := sorted(sizes - read - {"vocab_size"})):
        log.warning(f"{name} did not read {' or '.join(f'model.{key}' for key in idle)}, so that setting has no effect")
    if problem := _flaw(module):
        raise ConfigError(f"model.name={name!r}: {problem}")
    scalars = {key: parameter for key, parameter in module.named_parameters() if parameter.ndim == 0}
    for parameter in scalars.values():
        parameter.data = parameter.data.reshape(1)
    if scalars:
        names = join_limited(list(scalars), 3, ", ")
        log.info(f"FSDP cannot shard a scalar, so these parameters become vectors of one element: {names}")
    return module if module.training else module.train()  # `from_pretrained` leaves one in evaluation mode


@contextmanager
def _watching(section: Model) -> Iterator[set[str]]:
    """Records which keys of the section are read. A copy or a dump reads `__dict__`, which counts as all of them."""
    read: set[str] = set()

    class WatchedModel(Model):
        def __getattribute__(self, key: str) -> Any:
            read.add(key)
            return super().__getattribute__(key)

    object.__setattr__(section, "__class__", WatchedModel)
    try:
        yield read
    finally:
        object.__setattr__(section, "__class__", Model)


def _flaw(module: Any) -> str | None:
    """Returns why titan cannot train this module, with the remedy, or None."""
    if not isinstance(module, nn.Module):
        return f"it returned a {type(module).__name__}; return an nn.Module"
    if not isinstance(getattr(module, "layers", None), nn.ModuleList | nn.ModuleDict) or not len(module.layers):  # type: ignore[arg-type]
        return "its module has no `layers`; keep the repeated blocks in an nn.ModuleList or nn.ModuleDict of that name"
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return "its module has no parameter to train"
    for key, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            return f"{key} has no size yet; give a lazy module its sizes"
        if has_hooks(parameter):
            return f"{key} has a gradient hook, which sharding would lose; put it on a tensor within forward"
        if parameter.is_meta and not hasattr(module, "initial_std"):
            return f"{key} is on the meta device, so it has no values; give the module a method initial_std(name)"
    for path, each in module.named_modules():
        for key, value in vars(each).items():
            is_own = key == "_parameters" or isinstance(each, nn.RNNBase)
            if not is_own and any(isinstance(leaf, nn.Parameter) for leaf in tree_leaves(value)):
                place = f"{path}.{key}".lstrip(".")
                return f"{place} holds a parameter that sharding could not follow; use an nn.ParameterList"
    for key, buffer in module.named_buffers():
        if buffer.is_meta:
            return f'the buffer {key} is on the meta device, so it has no values; make it with device="cpu"'
    return None


def layers_of(module: Any) -> list[nn.Module]:
    """Returns each layer once, even if the model runs it several times."""
    return list(module.layers.children())


def self_contained(module: nn.Module) -> list[nn.Module]:
    """Returns the layers that share no parameter with the rest of the model. FSDP can gather each of them by itself."""
    holders = Counter(id(p) for each in module.modules() for p in each.parameters(recurse=False))
    inside = {
        layer: Counter(id(p) for each in layer.modules() for p in each.parameters(recurse=False))
        for layer in layers_of(module)
    }
    users = Counter(key for own in inside.values() for key in own)
    return [layer for layer, own in inside.items() if all(own[key] == holders[key] and users[key] == 1 for key in own)]


def replace_parameters(module: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replaces each parameter with `make(parameter)`. Unlike `to_empty`, it keeps tied weights tied."""
    new = {p: nn.Parameter(make(p), p.requires_grad) for p in module.parameters()}
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        assign(module, name, new[old])


def assign(module: nn.Module, name: str, value: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, value)


def adapt(module: nn.Module, name: str, device: str, dtype: torch.dtype) -> nn.Module:
    """Makes `forward` return a checked, summed loss. With bfloat16 weights it runs under autocast, so float32 buffers
    work and the loss stays in float32.
    """
    forward, narrow = module.forward, dtype == torch.bfloat16

    def summed_loss(tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            loss = forward(tokens, labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ConfigError(f"model.name={name!r}: its forward returned a {what}; return the summed loss, one number")
        return loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))

    module.forward = summed_loss
    for layer in layers_of(module) if narrow else ():
        layer.register_forward_pre_hook(partial(_narrow_stream, dtype=dtype))
    return module


def _narrow_stream(_layer: nn.Module, args: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """Casts a layer's input. A float32 position table would otherwise upcast the hidden states of all layers."""
    is_stream = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
    return (args[0].to(dtype), *args[1:]) if is_stream else args
