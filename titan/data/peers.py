"""The ranks that share the work on a stream. This class is a rank on its own; `gloo_peers.py` has the many."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from titan.spec.errors import TitanError

T = TypeVar("T")


class Peers:
    """All ranks make the same calls in the same order, each from one thread at a time."""

    rank = 0
    size = 1

    def scatter(self, values: Sequence[T], root: int) -> T:
        """The root has a value for each rank."""
        return values[0]

    def gather(self, count: int, root: int) -> list[int]:
        """Every rank's count, on the root alone."""
        return [count]

    def broadcast(self, value: T, root: int) -> T:
        return value

    def swap(self, outgoing: Mapping[int, np.ndarray], incoming: Mapping[int, np.ndarray]) -> None:
        """Sends arrays to some ranks and fills arrays from some. Only those ranks take part."""
        if self.rank in incoming:
            incoming[self.rank][:] = outgoing[self.rank]

    def once(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its error."""
        result: T | TitanError | None = None
        if self.rank == 0:
            try:
                result = work()
            except TitanError as error:
                result = error
        if isinstance(result := self.broadcast(result, 0), TitanError):
            raise result
        return result  # type: ignore[return-value]


ALONE = Peers()
