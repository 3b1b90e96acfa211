"""The interface of a sampler. Row k depends only on the seed and on k, whichever rank asks for it."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.spec.token_counts import TokenCounts


class Sampler:
    """An endless, numbered series of training rows. Ask for them in rising order.

    A row is seq_len + 1 tokens of text, or packed conversations as `packing.py` describes them.
    """

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        """Announces that rank r will ask next for the rows from `firsts[r]` up to `ends[r]`. All peers call it."""

    def row(self, index: int) -> np.ndarray:
        raise NotImplementedError

    def token_counts(self, index: int) -> TokenCounts:
        """Returns the lengths and the number of labels of a row of conversations. It may be another rank's row."""
        raise NotImplementedError

    def source_of(self, index: int) -> int:
        """Returns the number of the source that a row comes from."""
        return 0

    def begin_phase(self, row: int) -> None:
        """Takes the rows from `row` on from the next phase's data. All peers call it."""
        raise NotImplementedError

    def repeated_sources(self, count: int) -> list[str]:
        """Returns the names of the sources that begin a second epoch within the first `count` rows."""
        return []

    def state_after(self, count: int) -> Any:
        """Returns what is needed, besides `count`, to resume after that many rows. It consists of JSON values."""
        return None

    def load_state(self, state: Any) -> None:
        """Resumes from a result of `state_after`. Only a stream has state; other rows follow from their number."""


class TokenSource(Protocol):
    """Where the tokens of a corpus come from: files, a stream, a mixture or a random generator."""

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        """Returns the shuffled rows, for training. Only a stream shares work with `peers`."""

    def in_order(self) -> Iterator[np.ndarray]:
        """Yields all data once, for validation: text in pieces of any length, or conversations row by row."""
