"""Expert parallelism: a rank holds some of the experts, and rows travel to them and back.

How many rows arrive depends on the data. A compiled block knows that number only as a symbol, and all else about the
exchange is inside two operators, so one graph serves every routing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from titan.parallel.collectives import all_to_all, wait
from titan.torch_private import all_to_all_op, assume
from titan.torch_private.waits import as_a_wait


class ExpertExchange(nn.Module):
    """Has each rank `compute` its own experts' rows, which come sorted by expert, and brings the results back."""

    def __init__(self, group: dist.ProcessGroup, simulated: bool) -> None:
        super().__init__()
        # A simulated rank names no group. It has no peers, and gets its own rows in place of theirs.
        self.size, self.group = group.size(), "" if simulated else group.group_name

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor, compute: Callable[..., Tensor]) -> Tensor:
        arriving, sizes, total = _trade_counts(counts, self.size, self.group)
        arrived = total.item() if self.group else len(rows)
        assume(arrived >= 0)
        here = [_trade_rows(one, arriving, sizes, arrived, self.group, False) for one in (rows, weights)]
        results = compute(*here, arriving.sum(0))
        return _trade_rows(results, arriving, sizes, len(rows), self.group, True)


@torch.library.custom_op("titan::all_to_all_counts", mutates_args=())
def _trade_counts(counts: Tensor, ranks: int, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that arrive, [ranks, own experts]. On the host: [leaving and arriving, ranks], and all that arrive."""
    arriving = (all_to_all(counts, ranks, group) if group else counts.clone()).view(ranks, -1)
    with as_a_wait():  # the layer's one wait for the device, and so for the slowest peer
        sizes = torch.stack([counts.view(ranks, -1), arriving]).sum(2).cpu()
    return arriving, sizes, sizes[1].sum()


@_trade_counts.register_fake
def _counts_like(counts: Tensor, ranks: int, _group: str) -> tuple[Tensor, Tensor, Tensor]:
    on_host = (counts.new_empty(size, device="cpu") for size in ((2, ranks), ()))
    return counts.new_empty(ranks, len(counts) // ranks), next(on_host), next(on_host)


@torch.library.custom_op("titan::all_to_all_rows", mutates_args=())
def _trade_rows(rows: Tensor, arriving: Tensor, sizes: Tensor, count: int, group: str, back: bool) -> Tensor:
    """To the experts, where they end up sorted by expert, or `back`. The result has `count` rows."""
    leaving, coming = sizes.tolist()
    if back:
        return _send(regroup(rows, arriving.T), coming, leaving, group)
    return regroup(_send(rows, leaving, coming, group), arriving)


def _send(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return wait(all_to_all_op(rows.contiguous(), received, sent, group)) if group else rows.clone()


def regroup(rows: Tensor, counts: Tensor) -> Tensor:
    """`rows` lie in runs of `counts[i, j]`, ordered by i and then j. Orders them by j and then i."""
    if 1 in counts.shape or not len(rows):
        return rows
    starts = (counts.flatten().cumsum(0).view(counts.shape) - counts).T.flatten()
    lengths = counts.T.flatten()
    moves = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths, output_size=len(rows))
    return rows.index_select(0, torch.arange(len(rows), device=rows.device) + moves)


def _save_plan(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, arriving, sizes, _, group, back = inputs
    # Were the tensors saved, recomputation would run all the way to the last exchange.
    ctx.way_back = arriving, sizes, rows.shape[0], group, not back


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _trade_rows(grad, *ctx.way_back), None, None, None, None, None


_trade_rows.register_fake(lambda rows, _arriving, _sizes, count, *_: rows.new_empty(count, rows.shape[1]))
_trade_rows.register_autograd(_backward, setup_context=_save_plan)
