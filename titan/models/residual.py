"""A block's ways off and back onto the residual stream, which tensor parallelism replaces."""

from collections.abc import Sequence

from torch import Tensor, nn


class Enter(nn.Module):
    """The way off the residual stream, into layers that share their input. Tensor parallelism gathers here."""

    def forward(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        return [layer(x) for layer in layers]


class Leave(nn.Module):
    """The way back onto it, where tensor parallelism scatters."""

    def forward(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return layer(x)
