"""Faster all-gather and reduce-scatter for FSDP on gloo.

Gloo's own versions copy every buffer twice, and implement reduce-scatter as an all-reduce. Here each piece is sent
once, directly to the rank that needs it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from titan.torch_private import AllGather, ReduceScatter


def _shift(received: Tensor, sent: Tensor, distance: int, group: dist.ProcessGroup) -> None:
    """Sends from every rank to the rank `distance` places further around the ring."""
    sources, targets = [0] * group.size(), [0] * group.size()
    sources[group.rank() - distance] = targets[(group.rank() + distance) % group.size()] = len(sent)
    dist.all_to_all_single(received, sent, sources, targets, group)


class _Allocates:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class DirectAllGather(_Allocates, AllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        pieces = output_tensor.view(group.size(), -1)
        pieces[group.rank()].copy_(input_tensor)
        for distance in range(1, group.size()):
            _shift(pieces[group.rank() - distance], input_tensor, distance, group)


class DirectReduceScatter(_Allocates, ReduceScatter):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        assert op == dist.ReduceOp.SUM
        pieces = input_tensor.view(group.size(), -1)
        own = pieces[group.rank()]
        for distance in range(1, group.size()):
            _shift(output_tensor, pieces[(group.rank() + distance) % group.size()], distance, group)
            torch.add(own, output_tensor, out=output_tensor if distance == group.size() - 1 else own)
