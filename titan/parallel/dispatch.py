"""The MoE token dispatcher for a rank that holds all experts: permute to the experts (dispatch), and unpermute
(combine).

A "row" is one (token, chosen expert) pair. Rows are moved only by gathers, in the backward pass too, so no sum depends
on the order in which GPU threads run. The permutation is built once, for both passes.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Chunk(NamedTuple):
    """Some of this rank's experts, and the range of dispatched rows that belongs to them."""

    experts: slice
    rows: slice
    ends: Tensor  # where each expert's rows end within the chunk, in int32


def unpermute(values: Tensor, order: Tensor) -> Tensor:
    """Undoes `values[order]` for a vector."""
    return torch.empty_like(values).scatter_(0, order, values)


class TokenDispatcher:
    """Sorts one micro-batch's rows by expert. `choices` is [tokens, active experts]."""

    dynamic = False  # whether the number of dispatched rows depends on the routing

    def __init__(self, choices: Tensor, experts: int) -> None:
        self._choices = choices.shape
        chosen, self._order = choices.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=choices.device)
        self.ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)  # where each expert's rows end
        self._lay_out(self._arrange())

    def _arrange(self) -> Tensor:
        """Sets `chunks`, and returns the order in which the rows are sent."""
        self.chunks = [Chunk(slice(None), slice(None), self.ends)]
        return self._order

    def _lay_out(self, order: Tensor) -> None:
        self._tokens = order // self._choices[1]
        # [tokens, active]: the index of each choice among the rows that `combine` returns.
        self.places = unpermute(torch.arange(len(order), device=order.device), order).view(self._choices)

    def dispatch(self, *by_token: Tensor) -> tuple[list[Tensor], Iterator[Chunk]]:
        """Returns the experts' rows for each [tokens, dim] tensor. A chunk may be read once the iterator has yielded
        it.
        """
        return [one.index_select(0, self._tokens) for one in by_token], iter(self.chunks)

    def combine(self, by_chunk: Iterable[Tensor]) -> Callable[[], Tensor]:
        """Sends each chunk's results back. The returned function waits for all of them."""
        [results] = by_chunk
        return lambda: results

    def dispatch_scores(self, scores: Tensor) -> Tensor:
        """Takes [tokens, active], and returns one score for each of the experts' rows."""
        return scores.flatten().index_select(0, self._order)

    def combine_scores(self, scores: Tensor) -> Callable[[], Tensor]:
        """The inverse of `dispatch_scores`. The returned function waits for the result."""
        return lambda: unpermute(scores, self._order).view(self._choices)
