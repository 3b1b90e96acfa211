"""Mixes the rows of several sources by weight."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler, TokenSource
from titan.spec.token_counts import TokenCounts


class Mixture:
    """Interleaves the rows of several sources evenly, in proportion to their weights."""

    def __init__(self, parts: Sequence[tuple[Fraction, TokenSource]]) -> None:
        self._parts = parts

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        parts = enumerate(self._parts)
        return interleave(
            [(weight, part.sampler(seq_len, seed_of_part(seed, number), peers)) for number, (weight, part) in parts]
        )

    def in_order(self) -> Iterator[np.ndarray]:
        for _, tokens in self._parts:
            yield from tokens.in_order()


def seed_of_part(seed: int, number: int) -> int:
    """Gives each part its own seed. Otherwise a source that is named twice would repeat each row at once."""
    return seed + (number << 64)


def interleave(parts: Sequence[tuple[Fraction, Sampler]]) -> Sampler:
    weights, mixed = [weight for weight, _ in parts], parts[-1][1]
    for position in reversed(range(len(parts) - 1)):
        mixed = _InterleavedSampler(parts[position][1], mixed, weights[position] / sum(weights[position:]))
    return mixed


def rows_by_part(weights: Sequence[Fraction], count: int) -> list[int]:
    """Returns how many of the first `count` rows `interleave` takes from each part."""
    counts = []
    for position, weight in enumerate(weights):
        counts.append(int(count * weight / sum(weights[position:])))
        count -= counts[-1]
    return counts


class _InterleavedSampler(Sampler):
    """Takes the fraction `share` of its rows from `first`, and the others from `rest`."""

    def __init__(self, first: Sampler, rest: Sampler, share: Fraction) -> None:
        self._first, self._rest, self._share = first, rest, share

    def _from_first(self, count: int) -> int:
        """Returns how many of the first `count` rows come from `first`."""
        return count * self._share.numerator // self._share.denominator

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        taken = {count: self._from_first(count) for count in {*firsts, *ends}}
        self._first.fetch([taken[count] for count in firsts], [taken[count] for count in ends])
        self._rest.fetch([count - taken[count] for count in firsts], [count - taken[count] for count in ends])

    def _find(self, index: int) -> tuple[Sampler, int]:
        """Returns the sampler that has row `index`, and the row's number there."""
        taken = self._from_first(index)
        return (self._first, taken) if self._from_first(index + 1) > taken else (self._rest, index - taken)

    def row(self, index: int) -> np.ndarray:
        sampler, own = self._find(index)
        return sampler.row(own)

    def token_counts(self, index: int) -> TokenCounts:
        sampler, own = self._find(index)
        return sampler.token_counts(own)

    def source_of(self, index: int) -> int:
        sampler, own = self._find(index)
        return 0 if sampler is self._first else 1 + sampler.source_of(own)

    def repeated_sources(self, count: int) -> list[str]:
        taken = self._from_first(count)
        return self._first.repeated_sources(taken) + self._rest.repeated_sources(count - taken)

    def state_after(self, count: int) -> Any:
        taken = self._from_first(count)
        return [self._first.state_after(taken), self._rest.state_after(count - taken)]

    def load_state(self, state: Any) -> None:
        self._first.load_state(state[0])
        self._rest.load_state(state[1])
