"""Makes a user's layer compute the same result when activation checkpointing recomputes it.

PyTorch restores only its own random state for that. This also restores Python's and NumPy's, the layer's own
generators, and the numbers and small buffers that its forward pass may change, as spectral norm and batch norm do.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

LARGEST_BUFFER = 1 << 16  # in elements. A larger buffer is a mask or a table, and too costly to copy in every pass.


class _Slot(NamedTuple):
    """Reads and writes one piece of state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def replayed(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward` for one call of `checkpoint`, so that every later run starts from the state that the first run
    saw.
    """
    before: list[tuple[_Slot, Any]] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiled graph takes such values as inputs, once
            return forward(*args, **kwargs)
        if not before:
            before.extend((slot, _copy(slot.get())) for slot in _slots(layer))
            return forward(*args, **kwargs)
        with _rewound(before):
            return forward(*args, **kwargs)

    return run


@contextmanager
def _rewound(before: list[tuple[_Slot, Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for slot, value in before:
            undo.callback(slot.set, slot.get())
            slot.set(_copy(value))
        yield


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _slots(layer: nn.Module) -> list[_Slot]:
    slots = [_Slot(random.getstate, random.setstate), _Slot(np.random.get_state, np.random.set_state)]
    modules = list(layer.modules())
    owners: list[Any] = [*modules, *_source_files(modules)]
    generators = {}
    for owner in owners:
        for value in vars(owner).values():
            if slot := _generator(value):
                generators[id(value)] = slot
    for module in modules:
        names = [name for name, value in vars(module).items() if type(value) in (int, float)]
        names += [name for name, buffer in module.named_buffers(recurse=False) if buffer.numel() <= LARGEST_BUFFER]
        slots += [_Slot(partial(getattr, module, name), partial(setattr, module, name)) for name in names]
    return [*slots, *generators.values()]


def _source_files(modules: list[nn.Module]) -> set[Any]:
    """Returns the Python modules that define these classes. They may hold a random generator as a global."""
    names = {kind.__module__ for module in modules for kind in type(module).__mro__}
    return {sys.modules[name] for name in names & sys.modules.keys() if name.split(".")[0] not in ("torch", "builtins")}


def _generator(value: Any) -> _Slot | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Slot(value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState | torch.Generator):
        return _Slot(value.get_state, value.set_state)
    if issubclass(kind, np.random.Generator):
        return _Slot(partial(getattr, value.bit_generator, "state"), partial(setattr, value.bit_generator, "state"))
    return None
