"""Samples rows from a streamed data set, which is tokenized as it arrives.

The ranks share the work through a `StreamBuffer`. Neither a row nor the saved state shows which rank did what, so the
state is the same on all ranks, and a run can resume on any number of them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler
from titan.data.sampler.shuffle import shuffled_index, shuffled_order
from titan.data.sampler.stream_buffer import ShardPass, Shards, StreamBuffer, StreamPosition
from titan.data.tokenizers.tokenizer import Tokenizer

BLOCK_TOKENS = 1 << 20


class Stream:
    """A data set that is read shard by shard. Its rows are shuffled within blocks of `block_tokens`."""

    def __init__(self, shards: Shards, tokenizer: Tokenizer, block_tokens: int = BLOCK_TOKENS) -> None:
        self.shards = shards
        self.block_tokens = block_tokens
        self._tokenizer = tokenizer

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        return _StreamSampler(self, seq_len, seed, peers)

    def in_order(self) -> Iterator[np.ndarray]:
        buffer, start = self._in_order(SINGLE_RANK), 0
        while buffer.read_round():
            yield buffer.distribute(np.array([start]), np.array([0]), buffer.end - start)[start]
            start = buffer.end
            buffer.discard_before(start)

    def validation_slices(
        self, labels: int, dp_ranks: Sequence[int], dp_size: int, peers: Peers
    ) -> Iterator[np.ndarray]:
        """Yields this rank's slice of each validation step: `labels` + 1 tokens, in order.

        Each slice starts with the last token of the one before. A step has `dp_size` slices, and rank r gets number
        `dp_ranks[r]`. In the last step, a slice may be short or empty.
        """
        buffer = self._in_order(peers)
        for start in itertools.count(0, dp_size * labels):
            buffer.discard_before(start)
            while buffer.end <= start + dp_size * labels and buffer.read_round():
                pass
            if buffer.end <= start + 1:
                return
            [run] = buffer.distribute(start + labels * np.array(dp_ranks), np.arange(peers.size), labels + 1).values()
            yield run

    def _in_order(self, peers: Peers) -> StreamBuffer:
        return self.buffer((ShardPass(0, shard, shard) for shard in range(self.shards.n_shards)), 0, peers)

    def buffer(self, passes: Iterator[ShardPass], start: int, peers: Peers) -> StreamBuffer:
        return StreamBuffer(
            self.shards, self._tokenizer, passes, start, peers, part_size=max(self.block_tokens // 4, 1)
        )


class _Block(NamedTuple):
    first_row: int
    end_row: int
    epoch: int


class _StreamSampler(Sampler):
    """Shuffles the shards in each epoch, and the rows within each block.

    Its state is where the current block starts.
    """

    def __init__(self, stream: Stream, seq_len: int, seed: int, peers: Peers) -> None:
        self._stream, self._seq_len, self._seed, self._peers = stream, seq_len, seed, peers
        self._block_rows = max(stream.block_tokens // seq_len, 1)
        # The latest order is cached, since a block of short rows lasts for many steps.
        self._order = functools.lru_cache(1)(lambda first, end: shuffled_order(end - first, f"{seed} block {first}"))
        self._go_to(0, StreamPosition())

    def _go_to(self, row: int, position: StreamPosition) -> None:
        passes = _passes(self._stream.shards.n_shards, self._seed, position)
        self._buffer = self._stream.buffer(passes, row * self._seq_len - position.token, self._peers)
        self._blocks = [_Block(row, row, position.epoch)]
        self._last_position = self._blocks[0], position
        self._fetched: dict[int, np.ndarray] = {}

    def _next_block(self) -> _Block:
        """Reads until the block is full or the epoch ends. An epoch's last row continues into the next epoch."""
        buffer, first, rows = self._buffer, self._blocks[-1].end_row, self._block_rows
        start = first * self._seq_len
        while buffer.end <= start:
            buffer.read_round()
        epoch = buffer.epoch_at(start)
        while True:
            if epoch in buffer.epoch_ends:
                rows = min(rows, -(-(buffer.epoch_ends[epoch] - start) // self._seq_len))
            # The block's last token is also the first of the next block.
            if buffer.end > start + rows * self._seq_len:
                return _Block(first, first + rows, epoch)
            buffer.read_round()

    def _read_blocks_until(self, count: int, keep_from: int) -> None:
        """Reads blocks until they cover `count` rows, and drops those that end before row `keep_from`."""
        while True:
            while len(self._blocks) > 1 and self._blocks[0].end_row <= keep_from:
                del self._blocks[0]
                self._buffer.discard_before(self._blocks[0].first_row * self._seq_len)
            if self._blocks[-1].end_row >= count:
                return
            self._blocks.append(self._next_block())

    def fetch(self, firsts: Sequence[int], ends: Sequence[int]) -> None:
        self._read_blocks_until(max(ends), keep_from=min(firsts))
        length, rank, wanted_from, wanted_to = self._seq_len, self._peers.rank, np.array(firsts), np.array(ends)
        # For each row that this rank sends or receives: its number, its offset in the stream, and its receiver.
        found = [np.empty((3, 0), np.int64)]
        for first, end, _ in self._blocks:
            receives = max(firsts[rank], first) < min(ends[rank], end)
            if not (receives or self._buffer.holds_any(first * length, end * length + 1)):
                continue
            low = wanted_from.clip(first, end)
            counts = wanted_to.clip(first, end) - low
            receivers = np.repeat(np.arange(len(counts)), counts)
            rows = (low + counts - counts.cumsum())[receivers] + np.arange(len(receivers))
            found.append(np.stack([rows, (first + self._order(first, end)[rows - first]) * length, receivers]))
        rows, starts, receivers = np.concatenate(found, axis=1)
        runs, own = self._buffer.distribute(starts, receivers, length + 1), receivers == rank
        self._fetched = {row: runs[start] for row, start in zip(rows[own].tolist(), starts[own].tolist(), strict=True)}

    def row(self, index: int) -> np.ndarray:
        if index not in self._fetched:
            assert self._peers.size == 1, "ranks that share a stream fetch their rows together"
            self.fetch([index], [index + 1])
        return self._fetched[index]

    def repeated_sources(self, count: int) -> list[str]:
        self._read_blocks_until(count, keep_from=count)
        return [self._stream.shards.name] if self._blocks[-1].epoch else []

    def state_after(self, count: int) -> Any:
        self._read_blocks_until(count, keep_from=count)
        block = self._blocks[-1]
        if block != self._last_position[0]:
            self._last_position = block, self._buffer.position(block.first_row * self._seq_len)
        return {"row": block.first_row, **self._last_position[1]._asdict()}

    def load_state(self, state: Any) -> None:
        self._go_to(state["row"], StreamPosition(*(state[field] for field in StreamPosition._fields)))


def _passes(count: int, seed: int, start: StreamPosition) -> Iterator[ShardPass]:
    """Yields the shards in their shuffled order, epoch after epoch, from `start` on."""
    first = start.epoch * count + start.shard
    for number in itertools.count(first):
        epoch, position = divmod(number, count)
        shard = shuffled_index(position, count, f"{seed} shards {epoch}")
        yield ShardPass(epoch, position, shard, start.record if number == first else 0)
