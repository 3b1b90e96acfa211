"""Rows of whole conversations. A row is [3, seq_len]: tokens, labels, and for each position the number of its
conversation within the row, from 1. Padding has the number 0.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from titan.data.peers import ALONE, Peers
from titan.data.tokens.sampling import IGNORE_INDEX, Contents, Rows, shuffled_index


def best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """For each length its row. The longest go first, each into the fullest row that still has room for it."""
    order = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []  # that some row has, in rising order
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    rows, count = np.empty(len(lengths), np.int64), 0
    for number, length in zip(order, map(int, lengths[order]), strict=True):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, seq_len, count + 1
        else:
            row = rows_with[room := rooms[at]].pop()
            if not rows_with[room]:
                del rooms[at]
        rows[number] = row
        if left := room - length:
            if not rows_with[left]:
                bisect.insort(rooms, left)
            rows_with[left].append(row)
    return rows


def row_of(conversations: Sequence[tuple[np.ndarray, np.ndarray]], seq_len: int) -> np.ndarray:
    """Each has its ids, and whether each is trained. Its last id is only a label, so n ids take n - 1 positions."""
    row, at = np.zeros((3, seq_len), np.int64), 0
    row[1] = IGNORE_INDEX
    for number, (ids, trained) in enumerate(conversations, 1):
        tokens, labels, documents = row[:, at : (at := at + len(ids) - 1)]
        tokens[:], documents[:] = ids[:-1], number
        np.copyto(labels, ids[1:], where=trained[1:])
    return row


class PackedConversations:
    """They are packed once, whatever the seed, and each epoch shuffles the rows."""

    def __init__(
        self, name: str, ids: np.ndarray, trained: np.ndarray, index: np.ndarray, seq_len: int, shares_rows: bool
    ) -> None:
        """`index` has the "start", the "length" in positions and the "trained" tokens of those to use."""
        self.name, self._ids, self._trained, self._seq_len = name, ids, trained, seq_len
        rows = best_fit(index["length"], seq_len) if shares_rows else np.arange(len(index))
        self._index, self._edges = index[np.argsort(rows, kind="stable")], np.cumsum([0, *np.bincount(rows)])
        self.n_rows = len(self._edges) - 1

    def largest(self) -> int:
        return int(self._ids.max())

    def row(self, number: int) -> np.ndarray:
        places = [slice(start, start + length + 1) for start, length, _ in self._entries(number).tolist()]
        return row_of([(self._ids[place], self._trained[place]) for place in places], self._seq_len)

    def contents(self, number: int) -> Contents:
        entries = self._entries(number)
        return Contents(entries["length"].tolist(), int(entries["trained"].sum()))

    def _entries(self, number: int) -> np.ndarray:
        return self._index[self._edges[number] : self._edges[number + 1]]

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        return _PackedRows(self, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        """The rows are sorted by length, and a validation of a few steps should be a fair sample."""
        return map(_PackedRows(self, 0).row, range(self.n_rows))


class _PackedRows(Rows):
    def __init__(self, packed: PackedConversations, seed: int) -> None:
        self._packed, self._seed = packed, seed

    def _number(self, index: int) -> int:
        epoch, place = divmod(index, self._packed.n_rows)
        return shuffled_index(place, self._packed.n_rows, f"{self._seed} {epoch}")

    def row(self, index: int) -> np.ndarray:
        return self._packed.row(self._number(index))

    def contents(self, index: int) -> Contents:
        return self._packed.contents(self._number(index))

    def repeated(self, count: int) -> list[str]:
        return [self._packed.name] if count > self._packed.n_rows else []


class SyntheticConversations(Rows):
    """Random ids. A conversation has up to half a row, and its second half is trained. Rows end in some padding."""

    def __init__(self, vocab_size: int, seq_len: int, seed: int, shares_rows: bool) -> None:
        self._vocab_size, self._seq_len, self._seed, self._shares_rows = vocab_size, seq_len, seed, shares_rows

    def contents(self, index: int) -> Contents:
        generator, lengths = self._generator(index, 0), list[int]()
        room = self._seq_len - int(generator.integers(self._seq_len // 16 + 1))
        while room:
            drawn = int(generator.integers(self._seq_len // 2 + 1)) + 1 if self._shares_rows else room
            lengths.append(min(drawn, room))
            room -= lengths[-1]
        return Contents(lengths, sum(length - length // 2 for length in lengths))

    def row(self, index: int) -> np.ndarray:
        draw, lengths = self._generator(index, 1).integers, self.contents(index).lengths
        return row_of([(draw(self._vocab_size, size=n + 1), np.arange(n + 1) > n // 2) for n in lengths], self._seq_len)

    def _generator(self, index: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(index, purpose)))

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        return SyntheticConversations(self._vocab_size, seq_len, seed, self._shares_rows)

    def in_order(self) -> Iterator[np.ndarray]:
        """Other rows than those of training."""
        return map(self.row, itertools.count(1 << 62))
