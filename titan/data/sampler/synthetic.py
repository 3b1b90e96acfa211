"""Random tokens and random SFT conversations, for benchmarks that need no data."""

import itertools
from collections.abc import Iterator

import numpy as np

from titan.data.sampler.packing import packed_row
from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler
from titan.spec.token_counts import TokenCounts


class SyntheticTokens:
    """Uniformly random tokens."""

    def __init__(self, vocab_size: int, seed: int) -> None:
        self._vocab_size = vocab_size
        self._seed = seed

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        return _RandomSampler(self._vocab_size, seq_len, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(np.random.SeedSequence(self._seed))
        while True:
            yield generator.integers(self._vocab_size, size=1 << 16)


class _RandomSampler(Sampler):
    def __init__(self, vocab_size: int, seq_len: int, seed: int) -> None:
        self._vocab_size, self._seq_len, self._seed = vocab_size, seq_len, seed

    def row(self, index: int) -> np.ndarray:
        generator = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(index,)))
        return generator.integers(self._vocab_size, size=self._seq_len + 1)


class SyntheticConversations(Sampler):
    """Random conversations of up to half a row. The second half of each is in the loss mask; rows end in padding."""

    def __init__(self, vocab_size: int, seq_len: int, seed: int, packs: bool) -> None:
        self._vocab_size, self._seq_len, self._seed, self._packs = vocab_size, seq_len, seed, packs

    def token_counts(self, index: int) -> TokenCounts:
        generator, lengths = self._generator(index, 0), list[int]()
        room = self._seq_len - int(generator.integers(self._seq_len // 16 + 1))
        while room:
            drawn = int(generator.integers(self._seq_len // 2 + 1)) + 1 if self._packs else room
            lengths.append(min(drawn, room))
            room -= lengths[-1]
        return TokenCounts(lengths, sum(length - length // 2 for length in lengths))

    def row(self, index: int) -> np.ndarray:
        draw, lengths = self._generator(index, 1).integers, self.token_counts(index).document_lengths
        return packed_row(
            [(draw(self._vocab_size, size=n + 1), np.arange(n + 1) > n // 2) for n in lengths], self._seq_len
        )

    def _generator(self, index: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(index, purpose)))

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        return SyntheticConversations(self._vocab_size, seq_len, seed, self._packs)

    def in_order(self) -> Iterator[np.ndarray]:
        """Yields rows that training never reaches."""
        return map(self.row, itertools.count(1 << 62))
