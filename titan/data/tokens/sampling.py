"""The order of training rows. Row k follows from the seed and k, whichever rank asks for it."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from titan.data.peers import ALONE, Peers

_Index = TypeVar("_Index", int, np.ndarray)

IGNORE_INDEX = -100


class Contents(NamedTuple):
    """Of rows of conversations."""

    lengths: list[int]  # the positions that each takes
    trained: int

    @property
    def real(self) -> int:
        return sum(self.lengths)


class Rows:
    """An endless, numbered series of rows: seq_len + 1 tokens, or packed conversations. Ask in rising order."""

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        """All peers say together which rows come next: rank r will ask for those from `firsts[r]` up to `ends[r]`."""

    def row(self, index: int) -> np.ndarray:
        raise NotImplementedError

    def contents(self, index: int) -> Contents:
        """Of any rank's row of conversations."""
        raise NotImplementedError

    def repeated(self, count: int) -> list[str]:
        """The sources that have started over within the first `count` rows."""
        return []

    def bookmark(self, count: int) -> Any:
        """What it takes besides `count` to go on after that many rows, as JSON values."""
        return None

    def restore(self, bookmark: Any) -> None:
        """Go to a bookmark. Rows that follow from their number alone have nothing to restore."""


class Tokens(Protocol):
    """Where a corpus's tokens come from."""

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        """Only a stream has work to share with `peers`."""

    def in_order(self) -> Iterator[np.ndarray]:
        """Every token once, in pieces of any length; or every row of conversations."""


def shuffled_index(index: int, size: int, key: str) -> int:
    """Where a permutation of range(size), chosen by `key`, sends `index`. It takes no table."""
    half = _half_bits(size)
    while (index := _permuted(index, half, key)) >= size:
        pass
    return index


def shuffled_order(size: int, key: str) -> np.ndarray:
    """`shuffled_index` of all of range(size)."""
    half = _half_bits(size)
    table = _permuted(np.arange(4**half, dtype=np.uint64), half, key).astype(np.int64)
    order = table[:size].copy()
    while (outside := order >= size).any():
        order[outside] = table[order[outside]]
    return order


def _half_bits(size: int) -> int:
    return max(((size - 1).bit_length() + 1) // 2, 2)


def _permuted(index: _Index, half: int, key: str) -> _Index:
    """A Feistel network permutes the next even power of two; repeating it walks back into range."""
    mask = (1 << half) - 1
    left, right = index >> half, index & mask
    for round_key in _round_keys(key):
        mixed = ((right + round_key) * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
        mixed = ((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9) >> 32
        left, right = right, left ^ (mixed & mask)
    return (left << half) | right


@functools.lru_cache(maxsize=64)
def _round_keys(key: str) -> tuple[int, ...]:
    digest = hashlib.sha512(key.encode()).digest()
    return tuple(int.from_bytes(digest[start : start + 8]) for start in range(0, 48, 8))


class Synthetic:
    """Uniform random tokens."""

    def __init__(self, vocab_size: int, seed: int) -> None:
        self._vocab_size = vocab_size
        self._seed = seed

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        return _RandomRows(self._vocab_size, seq_len, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(np.random.SeedSequence(self._seed))
        while True:
            yield generator.integers(self._vocab_size, size=1 << 16)


class _RandomRows(Rows):
    def __init__(self, vocab_size: int, seq_len: int, seed: int) -> None:
        self._vocab_size, self._seq_len, self._seed = vocab_size, seq_len, seed

    def row(self, index: int) -> np.ndarray:
        generator = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(index,)))
        return generator.integers(self._vocab_size, size=self._seq_len + 1)


class Mixture:
    """Rows from several sources, interleaved evenly in proportion to their weights."""

    def __init__(self, parts: Sequence[tuple[Fraction, Tokens]]) -> None:
        self._parts = parts

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        # A seed for each part, or a source named twice would give every row twice in a row.
        rows = [part.shuffled(seq_len, seed + (place << 64), peers) for place, (_, part) in enumerate(self._parts)]
        weights = [weight for weight, _ in self._parts]
        mixed = rows[-1]
        for place in reversed(range(len(rows) - 1)):
            mixed = _Interleaved(rows[place], mixed, weights[place] / sum(weights[place:]))
        return mixed

    def in_order(self) -> Iterator[np.ndarray]:
        for _, tokens in self._parts:
            yield from tokens.in_order()


class _Interleaved(Rows):
    def __init__(self, first: Rows, rest: Rows, share: Fraction) -> None:
        self._first, self._rest, self._share = first, rest, share

    def _from_first(self, count: int) -> int:
        return count * self._share.numerator // self._share.denominator

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        taken = {count: self._from_first(count) for count in {*firsts, *ends}}
        self._first.fetch([taken[count] for count in firsts], [taken[count] for count in ends])
        self._rest.fetch([count - taken[count] for count in firsts], [count - taken[count] for count in ends])

    def _find(self, index: int) -> tuple[Rows, int]:
        taken = self._from_first(index)
        return (self._first, taken) if self._from_first(index + 1) > taken else (self._rest, index - taken)

    def row(self, index: int) -> np.ndarray:
        rows, own = self._find(index)
        return rows.row(own)

    def contents(self, index: int) -> Contents:
        rows, own = self._find(index)
        return rows.contents(own)

    def repeated(self, count: int) -> list[str]:
        taken = self._from_first(count)
        return self._first.repeated(taken) + self._rest.repeated(count - taken)

    def bookmark(self, count: int) -> Any:
        taken = self._from_first(count)
        return [self._first.bookmark(taken), self._rest.bookmark(count - taken)]

    def restore(self, bookmark: Any) -> None:
        self._first.restore(bookmark[0])
        self._rest.restore(bookmark[1])
