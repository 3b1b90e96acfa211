"""Rows from a data set that is tokenized as it arrives.

The ranks share the work through a `Tape`, and which rank does what never shows in a row or a bookmark. So the
position is the same everywhere, and a run resumes on any number of ranks.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from titan.data.peers import ALONE, Peers
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.data.tokens.sampling import Rows, shuffled_index, shuffled_order
from titan.data.tokens.tape import Position, Shards, Tape, Visit

BLOCK_TOKENS = 1 << 20


class Stream:
    def __init__(self, shards: Shards, tokenizer: Tokenizer, block_tokens: int = BLOCK_TOKENS) -> None:
        self.shards = shards
        self.block_tokens = block_tokens
        self._tokenizer = tokenizer

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        return _StreamRows(self, seq_len, seed, peers)

    def in_order(self) -> Iterator[np.ndarray]:
        tape, start = self._in_order(ALONE), 0
        while tape.grow():
            yield tape.deal(np.array([start]), np.array([0]), tape.end - start)[start]
            tape.forget(start := tape.end)

    def runs(self, labels: int, places: Sequence[int], per_window: int, peers: Peers) -> Iterator[np.ndarray]:
        """Cuts the tokens, in order, into runs of `labels` + 1, each starting with the last token of the one before.

        Of each window of runs, rank r gets number `places[r]`. In the last window it may be short or empty.
        """
        tape = self._in_order(peers)
        for start in itertools.count(0, per_window * labels):
            tape.forget(start)
            while tape.end <= start + per_window * labels and tape.grow():
                pass
            if tape.end <= start + 1:
                return
            [run] = tape.deal(start + labels * np.array(places), np.arange(peers.size), labels + 1).values()
            yield run

    def _in_order(self, peers: Peers) -> Tape:
        return self.tape((Visit(0, shard, shard) for shard in range(self.shards.n_shards)), 0, peers)

    def tape(self, visits: Iterator[Visit], start: int, peers: Peers) -> Tape:
        return Tape(self.shards, self._tokenizer, visits, start, peers, part_size=max(self.block_tokens // 4, 1))


class _Block(NamedTuple):
    first_row: int
    end_row: int
    epoch: int


class _StreamRows(Rows):
    """Shuffles the shards each epoch, and the rows within each block. A bookmark is where a block starts."""

    def __init__(self, stream: Stream, seq_len: int, seed: int, peers: Peers) -> None:
        self._stream, self._seq_len, self._seed, self._peers = stream, seq_len, seed, peers
        self._block_rows = max(stream.block_tokens // seq_len, 1)
        # The latest is kept, since a block of short rows lasts for many steps.
        self._order = functools.lru_cache(1)(lambda first, end: shuffled_order(end - first, f"{seed} block {first}"))
        self._go_to(0, Position())

    def _go_to(self, row: int, position: Position) -> None:
        visits = _visits(self._stream.shards.n_shards, self._seed, position)
        self._tape = self._stream.tape(visits, row * self._seq_len - position.token, self._peers)
        self._blocks = [_Block(row, row, position.epoch)]
        self._marked = self._blocks[0], position
        self._fetched: dict[int, np.ndarray] = {}

    def _next_block(self) -> _Block:
        """Takes rows until the block is full or the epoch ends. An epoch's last row runs on into the next."""
        tape, first, rows = self._tape, self._blocks[-1].end_row, self._block_rows
        start = first * self._seq_len
        while tape.end <= start:
            tape.grow()
        epoch = tape.epoch_at(start)
        while True:
            if epoch in tape.epoch_ends:
                rows = min(rows, -(-(tape.epoch_ends[epoch] - start) // self._seq_len))
            # The block's last token is also the first of the next block.
            if tape.end > start + rows * self._seq_len:
                return _Block(first, first + rows, epoch)
            tape.grow()

    def _reach(self, count: int, keep_from: int) -> None:
        while True:
            while len(self._blocks) > 1 and self._blocks[0].end_row <= keep_from:
                del self._blocks[0]
                self._tape.forget(self._blocks[0].first_row * self._seq_len)
            if self._blocks[-1].end_row >= count:
                return
            self._blocks.append(self._next_block())

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        self._reach(max(ends), keep_from=min(firsts))
        length, rank, wanted_from, wanted_to = self._seq_len, self._peers.rank, np.array(firsts), np.array(ends)
        found = [np.empty((3, 0), np.int64)]
        for first, end, _ in self._blocks:
            takes = max(firsts[rank], first) < min(ends[rank], end)
            if not (takes or self._tape.holds_any(first * length, end * length + 1)):
                continue
            low = wanted_from.clip(first, end)
            counts = wanted_to.clip(first, end) - low
            takers = np.repeat(np.arange(len(counts)), counts)
            rows = (low + counts - counts.cumsum())[takers] + np.arange(len(takers))
            found.append(np.stack([rows, (first + self._order(first, end)[rows - first]) * length, takers]))
        rows, starts, takers = np.concatenate(found, axis=1)
        runs, own = self._tape.deal(starts, takers, length + 1), takers == rank
        self._fetched = {row: runs[start] for row, start in zip(rows[own].tolist(), starts[own].tolist(), strict=True)}

    def row(self, index: int) -> np.ndarray:
        if index not in self._fetched:
            assert self._peers.size == 1, "ranks that share a stream fetch their rows together"
            self.fetch([index], [index + 1])
        return self._fetched[index]

    def repeated(self, count: int) -> list[str]:
        self._reach(count, keep_from=count)
        return [self._stream.shards.name] if self._blocks[-1].epoch else []

    def bookmark(self, count: int) -> Any:
        self._reach(count, keep_from=count)
        if (block := self._blocks[-1]) != self._marked[0]:
            self._marked = block, self._tape.position(block.first_row * self._seq_len)
        return {"row": block.first_row, **self._marked[1]._asdict()}

    def restore(self, bookmark: Any) -> None:
        self._go_to(bookmark["row"], Position(*(bookmark[field] for field in Position._fields)))


def _visits(count: int, seed: int, start: Position) -> Iterator[Visit]:
    for number in itertools.count(first := start.epoch * count + start.shard):
        epoch, place = divmod(number, count)
        shard = shuffled_index(place, count, f"{seed} shards {epoch}")
        yield Visit(epoch, place, shard, start.record if number == first else 0)
