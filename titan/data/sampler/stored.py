"""Samples training rows from token files, which it reads as one long sequence."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler
from titan.data.sampler.shuffle import shuffled_index
from titan.data.store.token_files import TokenFile, scan_token_files
from titan.spec.errors import InputError


class StoredTokens:
    """Token files, memory-mapped and read as one circular sequence."""

    def __init__(self, name: str, files: Sequence[TokenFile]) -> None:
        self.name = name
        self._files = [file for file in files if file.count]
        # Each map holds a file descriptor, and there may be more files than descriptors.
        mapped = functools.lru_cache(maxsize=256)(lambda index: self._files[index].mapped())
        self._set_parts([file.count for file in self._files], mapped)

    def _set_parts(self, counts: Sequence[int], mapped: Callable[[int], np.ndarray]) -> None:
        """Defines the sequence as parts of these lengths. `mapped(index)` returns the ids of one part."""
        self._starts, self._mapped = [0, *itertools.accumulate(counts)], mapped
        self.count = self._starts[-1]
        if self.count < 2:
            raise InputError(
                f"{self.name} holds {self.count} tokens, too few to predict one; give data that is not empty"
            )

    def read(self, start: int, length: int) -> np.ndarray:
        """Returns `length` tokens from `start` on. It wraps around at the end."""
        parts = []
        while length:
            start %= self.count
            index = bisect.bisect_right(self._starts, start) - 1
            within = start - self._starts[index]
            part = self._mapped(index)[within : within + length]
            parts.append(part)
            start, length = start + len(part), length - len(part)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.int64)

    def largest_id(self) -> int:
        return max(largest for _, largest in scan_token_files(self._files))

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        return _StoredSampler(self, seq_len, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        for file in self._files:
            yield from file.chunks()


class _StoredSampler(Sampler):
    """Cuts the endlessly repeated tokens into rows, and shuffles the rows that start in the same epoch.

    An epoch's last row continues into the next epoch, so no token is dropped or repeated to fill it.
    """

    def __init__(self, tokens: StoredTokens, seq_len: int, seed: int) -> None:
        self._tokens, self._seq_len, self._seed = tokens, seq_len, seed

    def _first_row(self, epoch: int) -> int:
        return -(-epoch * self._tokens.count // self._seq_len)

    def row(self, index: int) -> np.ndarray:
        epoch = index * self._seq_len // self._tokens.count
        first, end = self._first_row(epoch), self._first_row(epoch + 1)
        chosen = first + shuffled_index(index - first, end - first, f"{self._seed} {epoch}")
        return self._tokens.read(chosen * self._seq_len, self._seq_len + 1)

    def repeated_sources(self, count: int) -> list[str]:
        return [self._tokens.name] if count > self._first_row(1) else []
