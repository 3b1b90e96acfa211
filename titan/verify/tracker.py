"""Counts the bytes of live tensors, real or fake, operator by operator.

PyTorch's own memory trackers refuse a second micro-batch and overcount fused optimizers. This one tracks only storages.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from titan.torch_private import FakeTensorMode, TorchDispatchMode, is_wrapper_type, tree_leaves, wait_op
from titan.torch_private.patches import watching_resizes


class TensorTracker(TorchDispatchMode):
    """Counts tensors made while it is active, and those passed to `add`. It cannot see a kernel's scratch space."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: FakeTensorMode | None = None) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._fake_mode, self._counting = fake_mode, True
        self._sizes: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would not run under this mode

    def add(self, tensors: Any) -> None:
        for tensor in tree_leaves(tensors):
            # The compiler and DTensor make fake and meta tensors of their own, which do not count.
            ours = isinstance(tensor, Tensor) and getattr(tensor, "fake_mode", None) is self._fake_mode
            if ours and not tensor.is_meta and id(storage := tensor.untyped_storage()) not in self._sizes:
                self._set(id(storage), storage.nbytes() if self._counting else 0)
                weakref.finalize(storage, self._forget, id(storage))

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        self._counting = False
        try:
            yield
        finally:
            self._counting = True

    def _set(self, key: int, size: int) -> None:
        self.live_bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    def _resized(self, storage: torch.UntypedStorage, size: int) -> None:
        if id(storage) in self._sizes:
            self._set(id(storage), size)

    def __enter__(self) -> Self:
        self._watching = ExitStack()
        self._watching.enter_context(watching_resizes(self._resized))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._watching.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper_type, types)):
            return NotImplemented  # the subclass calls back with operators on its plain inner tensors
        if func is wait_op.default and self._fake_mode is not None:
            return args[0]  # as the real operator does; the fake one makes a copy
        result = func(*args, **(kwargs or {}))
        self.add(result)
        return result
