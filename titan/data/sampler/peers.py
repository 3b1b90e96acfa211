"""Communication between the ranks that read a stream together. `gloo_peers.py` implements it for several ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from titan.spec.errors import TitanError

T = TypeVar("T")


class Peers:
    """A group of ranks. This base class is a group of one.

    All ranks must make the same calls in the same order, each from one thread at a time.
    """

    rank = 0
    size = 1

    def scatter(self, values: Sequence[T], root: int) -> T:
        """Sends `values[r]` from the root to rank r, and returns this rank's value."""
        return values[0]

    def gather(self, count: int, root: int) -> list[int]:
        """Returns every rank's count on the root, and an empty list elsewhere."""
        return [count]

    def broadcast(self, value: T, root: int) -> T:
        """Returns the root's value on every rank."""
        return value

    def exchange(self, outgoing: Mapping[int, np.ndarray], incoming: Mapping[int, np.ndarray]) -> None:
        """Sends arrays to the ranks in `outgoing`, and fills the arrays in `incoming`. Only those ranks take part."""
        if self.rank in incoming:
            incoming[self.rank][:] = outgoing[self.rank]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only. Every rank returns its result, or raises its error."""
        result: T | TitanError | None = None
        if self.rank == 0:
            try:
                result = work()
            except TitanError as error:
                result = error
        result = self.broadcast(result, 0)
        if isinstance(result, TitanError):
            raise result
        return result  # type: ignore[return-value]


SINGLE_RANK = Peers()
