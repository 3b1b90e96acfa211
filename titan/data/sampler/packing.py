"""Sequence packing for SFT: fills each row with whole conversations.

A row is an array [3, seq_len] of tokens, labels and document ids. The document id numbers the conversations within
the row, from 1; padding has 0. A label outside the loss mask is IGNORE_INDEX.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler
from titan.data.sampler.shuffle import shuffled_index
from titan.spec.token_counts import IGNORE_INDEX, TokenCounts

# A conversation to pack: the offset of its ids, the positions that it takes, and its number of labels.
PACKING_ENTRY = np.dtype([("start", np.int64), ("length", np.int64), ("trained", np.int64)])


def best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Returns the row of each length, by best-fit decreasing: longest first, each into the fullest row with room."""
    order = np.argsort(-lengths, kind="stable")
    free_sizes: list[int] = []  # each amount of free space that some row has, in rising order
    rows_by_free_size: defaultdict[int, list[int]] = defaultdict(list)
    rows, n_rows = np.empty(len(lengths), np.int64), 0
    for item, length in zip(order, map(int, lengths[order]), strict=True):
        best = bisect.bisect_left(free_sizes, length)
        if best == len(free_sizes):
            row, free = n_rows, seq_len
            n_rows += 1
        else:
            free = free_sizes[best]
            row = rows_by_free_size[free].pop()
            if not rows_by_free_size[free]:
                del free_sizes[best]
        rows[item] = row
        free -= length
        if free:
            if not rows_by_free_size[free]:
                bisect.insort(free_sizes, free)
            rows_by_free_size[free].append(row)
    return rows


def packed_row(conversations: Sequence[tuple[np.ndarray, np.ndarray]], seq_len: int) -> np.ndarray:
    """Builds a row from pairs of ids and loss mask. The last id is only a label, so n ids take n - 1 positions."""
    row = np.zeros((3, seq_len), np.int64)
    row[1] = IGNORE_INDEX
    start = 0
    for document_id, (ids, loss_mask) in enumerate(conversations, 1):
        end = start + len(ids) - 1
        tokens, labels, document_ids = row[:, start:end]
        tokens[:], document_ids[:] = ids[:-1], document_id
        np.copyto(labels, ids[1:], where=loss_mask[1:])
        start = end
    return row


class PackedConversations:
    """Conversations packed into rows. The packing does not depend on the seed; each epoch shuffles the rows."""

    def __init__(
        self, name: str, ids: np.ndarray, loss_mask: np.ndarray, entries: np.ndarray, seq_len: int, packs: bool
    ) -> None:
        """`entries` has a `PACKING_ENTRY` for each conversation to use. Without `packs`, each gets its own row."""
        self.name, self._ids, self._loss_mask, self._seq_len = name, ids, loss_mask, seq_len
        rows = best_fit(entries["length"], seq_len) if packs else np.arange(len(entries))
        self._entries = entries[np.argsort(rows, kind="stable")]
        self._row_starts = np.cumsum([0, *np.bincount(rows)])
        self.n_rows = len(self._row_starts) - 1

    def largest_id(self) -> int:
        return int(self._ids.max())

    def row(self, number: int) -> np.ndarray:
        ranges = [slice(start, start + length + 1) for start, length, _ in self._entries_of(number).tolist()]
        return packed_row([(self._ids[tokens], self._loss_mask[tokens]) for tokens in ranges], self._seq_len)

    def token_counts(self, number: int) -> TokenCounts:
        entries = self._entries_of(number)
        return TokenCounts(entries["length"].tolist(), int(entries["trained"].sum()))

    def _entries_of(self, number: int) -> np.ndarray:
        return self._entries[self._row_starts[number] : self._row_starts[number + 1]]

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        return _PackedSampler(self, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        """Yields the rows in a fixed shuffle. Packing sorts them by length, which would bias a short validation."""
        return map(_PackedSampler(self, 0).row, range(self.n_rows))


class _PackedSampler(Sampler):
    def __init__(self, packed: PackedConversations, seed: int) -> None:
        self._packed, self._seed = packed, seed

    def _row_number(self, index: int) -> int:
        epoch, position = divmod(index, self._packed.n_rows)
        return shuffled_index(position, self._packed.n_rows, f"{self._seed} {epoch}")

    def row(self, index: int) -> np.ndarray:
        return self._packed.row(self._row_number(index))

    def token_counts(self, index: int) -> TokenCounts:
        return self._packed.token_counts(self._row_number(index))

    def repeated_sources(self, count: int) -> list[str]:
        return [self._packed.name] if count > self._packed.n_rows else []
