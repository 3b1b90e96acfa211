"""Checks that the timed steps really update the weights. The check itself is not timed."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from titan.spec.errors import TitanError

_VALUES = 64


def sample(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a few evenly spaced values of each tensor that is not empty."""
    flat = {name: tensor.detach().view(-1) for name, tensor in tensors.items() if tensor.numel()}
    return {name: values[:: max(len(values) // _VALUES, 1)].to("cpu", copy=True) for name, values in flat.items()}


class UpdateCheck:
    """Remembers a sample of the weights, and checks that it changes from call to call."""

    def __init__(self, read_sample: Callable[[], dict[str, Tensor]]) -> None:
        """`read_sample` returns copies of some of the current weights, under the names that an error should use."""
        self._read_sample, self._before = read_sample, read_sample()

    def __call__(self) -> None:
        """Raises `TitanError` unless every tensor has changed since the last call, and is finite."""
        now = self._read_sample()
        for name, values in now.items():
            if not values.isfinite().all() or torch.equal(values, self._before[name]):
                what = "unchanged" if values.isfinite().all() else "infinite or NaN"
                raise TitanError(
                    f"the steps left {name} {what}, so their time is not that of real updates; "
                    "if they worked at first, lower timing.seconds"
                )
        self._before = now
