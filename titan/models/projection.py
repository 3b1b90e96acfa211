"""Linear projections, and the column-parallel and row-parallel slots through which a block calls them.

A block never calls a projection directly. It passes its input projections (such as Q, K and V) to a `ColumnParallel`
module and its output projection to a `RowParallel` module. On one device these only call the projections. Tensor
parallelism replaces them with the versions in `titan/parallel/column_row_parallel.py`, which also communicate.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn


class Projection(nn.Linear):
    """A linear layer with no bias. To change what it computes, as LoRA does, override `forward`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.mm: Callable[[Tensor, Tensor], Tensor] | None = None  # a matmul kernel to use in place of PyTorch's

    def forward(self, input: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        """Only an adapter has dropout, and uses the seeds."""
        return F.linear(input, self.weight) if self.mm is None else self.mm(input, self.weight.T)

    def plain_weight(self) -> Tensor | None:
        """Returns the weight if `forward` is nothing more than a matmul with it, and None otherwise.

        Code that wants to do that matmul itself, for example to overlap it with communication, must ask here.
        """
        return self.weight if type(self).forward is Projection.forward else None


def seeded(module: nn.Module, dropout_seeds: Tensor | None) -> Callable[..., Tensor]:
    """Returns the module, bound to the tokens' dropout seeds if there are any."""
    return module if dropout_seeds is None else partial(module, dropout_seeds=dropout_seeds)


class ColumnParallel(nn.Module):
    """Applies several projections to one input. Under tensor parallelism, each rank has some of their outputs."""

    def forward(self, x: Tensor, *projections: nn.Module) -> Sequence[Tensor]:
        return [projection(x) for projection in projections]


class RowParallel(nn.Module):
    """Applies an output projection. Under tensor parallelism, each rank has some of its inputs."""

    def forward(self, x: Tensor, projection: nn.Module) -> Tensor:
        return projection(x)
