"""A distributed buffer of a stream's token ids. Each rank tokenizes and holds a part of one long sequence.

The ranks take turns reading shards. In each round, the reading rank splits some text into one part for every rank, each
rank tokenizes its part, and all learn the lengths of the parts. So every rank knows who holds each token, and ids can
be sent straight to the rank that trains on them.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from titan.data.encoding.text import encode_passages
from titan.data.records.record_file import Passage
from titan.data.sampler.peers import Peers
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.errors import InputError, TitanError


class Shards(Protocol):
    """A data set whose shards can be read separately."""

    name: str
    n_shards: int

    def shard_texts(self, shard: int, skip: int = 0) -> Iterator[str]: ...


class ShardPass(NamedTuple):
    """One pass over one shard. `skip` is the number of records to skip when resuming."""

    epoch: int
    position: int  # in the epoch's order of shards
    shard: int
    skip: int = 0


class StreamPosition(NamedTuple):
    """The position of a token in the stream. Checkpoints store these fields."""

    epoch: int = 0
    shard: int = 0  # counted in the epoch's order of shards
    record: int = 0
    token: int = 0


class _Round(NamedTuple):
    shard_pass: ShardPass
    edges: list[int]  # Part n runs from offset edges[n] to edges[n + 1].
    first_holder: int  # the rank that holds part 0; the next rank holds the next part
    # This rank's part:
    start: int
    ids: np.ndarray
    records: list[int]
    record_starts: list[int]


class StreamBuffer:
    """Holds the tokens from offset `start` on. All peers call `read_round`, `position` and `distribute` together."""

    def __init__(
        self,
        shards: Shards,
        tokenizer: Tokenizer,
        passes: Iterator[ShardPass],
        start: int,
        peers: Peers,
        part_size: int,
    ) -> None:
        """`part_size` is the number of characters that one rank tokenizes in a round."""
        self._shards, self._tokenizer, self._peers, self._part_size = shards, tokenizer, peers, part_size
        self._passes, self._current_pass = passes, next(passes, None)
        self._texts: Iterator[str] | None = None  # only on the reading rank
        self._record = self._reader = self._first_holder = 0
        self._error: TitanError | None = None
        self._rounds: list[_Round] = []
        self.end = self._epoch_start = start
        self.epoch_ends: dict[int, int] = {}

    def read_round(self) -> bool:
        """Reads and tokenizes more text. Returns False when all has been read.

        An error in reading is raised on every rank, but only after the text before it has been used.
        """
        if self._error is not None:
            self._error.is_on_every_rank = True
            raise self._error
        if (shard_pass := self._current_pass) is None:
            return False
        peers, reader = self._peers, self._reader
        parts, is_last, error = self._read(shard_pass) if peers.rank == reader else ([], False, None)
        # The parts rotate among the ranks. With few documents in a round, the same ranks would otherwise get all work.
        first_record, texts = peers.scatter(parts[-self._first_holder :] + parts[: -self._first_holder], reader)
        records = [record for record, text in enumerate(texts, first_record) if text.strip()]
        ids, lengths = encode_passages([Passage(texts[record - first_record]) for record in records], self._tokenizer)
        counts, is_last, self._error = peers.broadcast((peers.gather(len(ids), reader), is_last, error), reader)

        edges = np.cumsum([self.end, *counts[self._first_holder :], *counts[: self._first_holder]]).tolist()
        start = edges[(peers.rank - self._first_holder) % peers.size]
        if edges[-1] > self.end:
            record_starts = np.cumsum([start, *lengths[:-1]]).tolist()
            self._rounds.append(_Round(shard_pass, edges, self._first_holder, start, ids, records, record_starts))
        self.end, self._first_holder = edges[-1], (self._first_holder + 1) % peers.size
        if is_last:
            self._start_next_pass(shard_pass.epoch)
        return True

    def _read(self, shard_pass: ShardPass) -> tuple[list[tuple[int, list[str]]], bool, TitanError | None]:
        """Returns the parts, each with the number of its first record; whether the shard has ended; and any error."""
        if self._texts is None:
            self._texts, self._record = self._shards.shard_texts(shard_pass.shard, shard_pass.skip), shard_pass.skip
        texts, sizes, is_last, error = [], [0], False, None
        wanted = self._part_size * self._peers.size
        try:
            for text in self._texts:
                texts.append(text)
                sizes.append(sizes[-1] + len(text) + 1)
                if sizes[-1] >= wanted:
                    break
            else:
                is_last = True
        except TitanError as problem:
            error = problem
        cuts = np.searchsorted(sizes, np.linspace(0, sizes[-1], self._peers.size + 1)).tolist()
        parts = [(self._record + first, texts[first:end]) for first, end in itertools.pairwise(cuts)]
        self._record += len(texts)
        return parts, is_last, error

    def _start_next_pass(self, epoch: int) -> None:
        self._current_pass, self._texts = next(self._passes, None), None
        self._reader = (self._reader + 1) % self._peers.size
        if self._current_pass is not None and self._current_pass.epoch > epoch:
            if self.end == self._epoch_start:
                self._error = InputError(f"{self._shards.name} holds no text; give data that is not empty")
            self.epoch_ends[epoch] = self._epoch_start = self.end

    def discard_before(self, before: int) -> None:
        """Frees the rounds that end at or before the offset."""
        while self._rounds and self._rounds[0].edges[-1] <= before:
            del self._rounds[0]
        if self._rounds:
            self.epoch_ends = {e: end for e, end in self.epoch_ends.items() if e >= self._rounds[0].shard_pass.epoch}

    def epoch_at(self, offset: int) -> int:
        return self._find(offset)[0].shard_pass.epoch

    def position(self, offset: int) -> StreamPosition:
        """Returns the position in the stream of the token at `offset`."""
        stored_round, holder, _ = self._find(offset)
        found = StreamPosition()
        if holder == self._peers.rank:
            at = bisect.bisect(stored_round.record_starts, offset) - 1
            found = StreamPosition(
                stored_round.shard_pass.epoch,
                stored_round.shard_pass.position,
                stored_round.records[at],
                offset - stored_round.record_starts[at],
            )
        return self._peers.broadcast(found, holder)

    def holds_any(self, start: int, end: int) -> bool:
        """Whether this rank holds a token between the offsets."""
        return any(
            max(stored_round.start, start) < min(stored_round.start + len(stored_round.ids), end)
            for stored_round in self._rounds
        )

    def distribute(self, starts: np.ndarray, receivers: np.ndarray, length: int) -> dict[int, np.ndarray]:
        """Sends rank `receivers[n]` the `length` ids from `starts[n]` on, or fewer at the end of the stream.

        Returns this rank's slices by their start. A rank may omit the slices of which it neither receives nor holds
        anything.
        """
        # Sender and receiver agree on the order within a message: by slice, and then by offset.
        order = np.argsort(starts)
        starts, receivers = starts[order], receivers[order]
        own_starts = starts[receivers == self._peers.rank].tolist()
        slices = {start: np.empty(max(min(length, self.end - start), 0), np.uint32) for start in own_starts}
        targets = self._targets_by_holder(slices)
        incoming = {holder: np.empty(sum(map(len, pieces)), np.uint32) for holder, pieces in targets.items()}
        self._peers.exchange(self._outgoing(starts, receivers, length), incoming)
        for holder, pieces in targets.items():
            offset = 0
            for piece in pieces:
                piece[:] = incoming[holder][offset : offset + len(piece)]
                offset += len(piece)
        return slices

    def _outgoing(self, starts: np.ndarray, receivers: np.ndarray, length: int) -> dict[int, np.ndarray]:
        """Returns one message for each receiver: the ids that this rank holds of its slices. `starts` is sorted."""
        pieces = []
        for stored_round in self._rounds:
            first, ids = stored_round.start, stored_round.ids
            overlapping = slice(*np.searchsorted(starts, [first - length + 1, first + len(ids)]))
            for start, receiver in zip(starts[overlapping].tolist(), receivers[overlapping].tolist(), strict=True):
                piece = ids[max(start - first, 0) : start + length - first]
                if len(piece):
                    pieces.append((start, receiver, piece))
        by_receiver: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        for _, receiver, piece in sorted(pieces, key=lambda entry: entry[0]):
            by_receiver[receiver].append(piece)
        return {receiver: np.concatenate(parts) for receiver, parts in by_receiver.items()}

    def _targets_by_holder(self, slices: dict[int, np.ndarray]) -> dict[int, list[np.ndarray]]:
        """Cuts this rank's empty slices into views, grouped by the rank that holds the ids to fill them."""
        targets: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        for start, ids in slices.items():
            offset = start
            while offset < start + len(ids):
                _, holder, end = self._find(offset)
                targets[holder].append(ids[offset - start : end - start])
                offset = end
        return targets

    def _find(self, offset: int) -> tuple[_Round, int, int]:
        """Returns the round that has a token, the rank that holds it, and where that rank's part ends."""
        stored_round = self._rounds[bisect.bisect(self._rounds, offset, key=lambda each: each.edges[-1])]
        part = bisect.bisect(stored_round.edges, offset) - 1
        return stored_round, (stored_round.first_holder + part) % self._peers.size, stored_round.edges[part + 1]
