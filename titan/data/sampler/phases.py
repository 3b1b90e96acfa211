"""Samples the rows of a run whose mixture changes at given rows.

Each source has one sampler for the whole run, so a source that is in several phases goes on where it was.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from titan.data.sampler.mixture import interleave, rows_by_part, seed_of_part
from titan.data.sampler.peers import Peers
from titan.data.sampler.rows import Sampler, TokenSource
from titan.spec.token_counts import TokenCounts

_FIRST_ROWS = "first_rows"  # a key that only the state of a later phase has


class PhasedSampler(Sampler):
    """In the first phase, its rows and its state are those of a run without phases. So a resume can add a phase."""

    def __init__(
        self,
        sources: Sequence[TokenSource],
        phases: Sequence[dict[int, Fraction]],
        seq_len: int,
        seed: int,
        peers: Peers,
    ) -> None:
        """`sources` are in the order of their first use. Each phase gives weights to some of them, by index."""
        self._samplers = [one.sampler(seq_len, seed_of_part(seed, index), peers) for index, one in enumerate(sources)]
        self._phases = phases
        self._paused: dict[int, Any] = {}  # the state of each source when its last phase ended
        self._enter([0])

    def _enter(self, first_rows: list[int]) -> None:
        """`first_rows` has the first row of each phase up to the current one."""
        self._first_rows, self._weights = first_rows, self._phases[len(first_rows) - 1]
        taken = self._rows_taken(first_rows)
        parts = [(weight, _Shifted(self._samplers[index], taken[index])) for index, weight in self._weights.items()]
        self._current = _Shifted(interleave(parts), -first_rows[-1])

    def _rows_taken(self, first_rows: list[int]) -> list[int]:
        """Returns how many rows each source gives before the last of `first_rows`."""
        taken = [0] * len(self._samplers)
        for weights, first, end in zip(self._phases, first_rows, first_rows[1:], strict=False):
            for index, count in zip(weights, rows_by_part(list(weights.values()), end - first), strict=True):
                taken[index] += count
        return taken

    def begin_phase(self, row: int) -> None:
        first_rows = [*self._first_rows, row]
        taken = self._rows_taken(first_rows)
        self._paused |= {index: self._samplers[index].state_after(taken[index]) for index in self._weights}
        self._enter(first_rows)

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        self._current.fetch(firsts, ends)

    def row(self, index: int) -> np.ndarray:
        return self._current.row(index)

    def token_counts(self, index: int) -> TokenCounts:
        return self._current.token_counts(index)

    def source_of(self, index: int) -> int:
        return list(self._weights)[self._current.source_of(index)]

    def repeated_sources(self, count: int) -> list[str]:
        return self._current.repeated_sources(count)

    def state_after(self, count: int) -> Any:
        current = self._current.state_after(count)
        if len(self._first_rows) == 1:
            return current
        paused = [[index, state] for index, state in self._paused.items() if index not in self._weights]
        return {_FIRST_ROWS: self._first_rows, "paused": sorted(paused), "current": current}

    def load_state(self, state: Any) -> None:
        if isinstance(state, dict) and _FIRST_ROWS in state:
            self._paused = dict(state["paused"])
            for index, paused in self._paused.items():
                self._samplers[index].load_state(paused)
            self._enter(state[_FIRST_ROWS])
            state = state["current"]
        self._current.load_state(state)


class _Shifted(Sampler):
    """Its row k is row k + `offset` of `inner`."""

    def __init__(self, inner: Sampler, offset: int) -> None:
        self._inner, self._offset = inner, offset

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        self._inner.fetch([row + self._offset for row in firsts], [row + self._offset for row in ends])

    def row(self, index: int) -> np.ndarray:
        return self._inner.row(index + self._offset)

    def token_counts(self, index: int) -> TokenCounts:
        return self._inner.token_counts(index + self._offset)

    def source_of(self, index: int) -> int:
        return self._inner.source_of(index + self._offset)

    def repeated_sources(self, count: int) -> list[str]:
        return self._inner.repeated_sources(count + self._offset)

    def state_after(self, count: int) -> Any:
        return self._inner.state_after(count + self._offset)

    def load_state(self, state: Any) -> None:
        self._inner.load_state(state)
