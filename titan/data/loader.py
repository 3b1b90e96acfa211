"""The data loaders for training and validation.

The number of ranks changes which rank gets a row, but never which rows a step has.
"""

import itertools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torchdata.nodes import IterableWrapper, Prefetcher

from titan.batch import Batch, positions_in_documents
from titan.data.corpus import Corpus, phase_facts, source_names, training_sampler
from titan.data.sampler.packing import packed_row
from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler
from titan.data.sampler.stream import Stream
from titan.data.store.watch import check_all, check_some
from titan.spec.errors import ConfigError, InputError, TitanError
from titan.spec.token_counts import IGNORE_INDEX, TokenCounts

log = logging.getLogger(__name__)

STEPS_AHEAD = 8  # how far the thread prefetches
_SAMPLER_STATE_KEY = "bookmark"  # its name in checkpoints


class LoaderGroup(NamedTuple):
    """The ranks that read a stream together, and the data-parallel rank of each. Several may have the same one."""

    peers: Peers
    dp_ranks: Sequence[int]


class _Step(NamedTuple):
    batch: Batch
    rows_done: int
    rows_left_out: int
    sampler_state: Any
    repeated: list[str]


class TrainLoader:
    """Yields this rank's part of each step's global batch, without end. A thread prefetches the next steps.

    All ranks of a `group` must take equally many batches and close together. The thread uses the group's peers, so
    nothing else may.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        global_batch_size: int,
        dp_rank: int,
        dp_size: int,
        seed: int,
        pin_memory: bool = False,
        group: LoaderGroup | None = None,
        total_rows: int | None = None,
    ) -> None:
        """For SFT, rows after `total_rows` are padding, so that the last epoch ends exactly."""
        if global_batch_size % dp_size:
            raise ConfigError(
                f"training.global_batch_size={global_batch_size} cannot be split over {dp_size} data-parallel ranks; "
                f"use a multiple of {dp_size}"
            )
        rows_per_rank = global_batch_size // dp_size
        self._corpus = corpus
        self._phases, self._source_names = dict(corpus.phases), source_names(corpus)
        self._seq_len = seq_len
        self._seed = seed
        self._total_rows = total_rows if corpus.is_chat and total_rows else sys.maxsize
        self._global_batch_size = global_batch_size
        self._own_rows = range(dp_rank * rows_per_rank, (dp_rank + 1) * rows_per_rank)
        self._peers, dp_ranks = group or LoaderGroup(SINGLE_RANK, [dp_rank])
        self._first_rows = [rank * rows_per_rank for rank in dp_ranks]
        self._last_step: int | None = None
        # A new thread would pin memory through GPU 0, and so every rank would create a CUDA context there.
        self._pin_device = torch.cuda.current_device() if pin_memory else None
        self._steps_done = self._rows_done = self._rows_left_out = 0  # the rows done include those left out
        self._gaps: Mapping[int, int] = {}
        self._sampler_state: Any = None
        self._announced: set[str] = set()
        self._prefetcher: Prefetcher[_Step | TitanError] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._prefetcher is None:
            sampler = training_sampler(self._corpus, self._seq_len, self._seed, self._peers)
            if self._sampler_state is not None:
                sampler.load_state(self._sampler_state)
            steps = IterableWrapper(self._steps(sampler, self._steps_done, self._rows_done, self._rows_left_out))
            self._prefetcher = Prefetcher(steps, STEPS_AHEAD, snapshot_frequency=0)
        step = next(self._prefetcher)
        if isinstance(step, TitanError):
            self._prefetcher = None
            raise step
        self._steps_done += 1
        if phase := self._phases.get(self._steps_done):
            log.info("step %d begins a new phase: %s", self._steps_done, phase.description)
        self._rows_done, self._rows_left_out = step.rows_done, step.rows_left_out
        self._sampler_state = step.sampler_state
        for name in sorted(set(step.repeated) - self._announced):
            log.info("All of %s has been read; from here on the data repeats, in a new order", name)
            self._announced.add(name)
        return step.batch

    def _steps(self, sampler: Sampler, steps_done: int, first: int, left_out: int) -> Iterator[_Step | TitanError]:
        """Loads step after step. It runs in the prefetch thread."""
        try:
            for step in itertools.count(steps_done + 1):
                if self._last_step is not None and step > self._last_step:
                    return
                if step in self._phases:
                    sampler.begin_phase(first)
                gap = self._gaps.get(step, 0) * self._global_batch_size
                first, left_out = first + gap, left_out + gap
                check_some(self._corpus.watched, first // self._global_batch_size)
                firsts = [first + offset for offset in self._first_rows]
                sampler.fetch(firsts, [row + len(self._own_rows) for row in firsts])
                end = min(first + self._global_batch_size, self._total_rows + left_out)
                batch = self._batch(sampler, first, end)
                yield _Step(batch, end, left_out, sampler.state_after(end), sampler.repeated_sources(end))
                first += self._global_batch_size
        except TitanError as error:
            # If the thread raised it, torchdata would raise it again with a traceback inside its message.
            yield error

    def _batch(self, sampler: Sampler, first: int, end: int) -> Batch:
        """Builds this rank's batch for the step that has the rows from `first` up to `end`."""
        indexes = [first + offset for offset in self._own_rows if first + offset < end]
        own = [sampler.row(index) for index in indexes]
        if self._corpus.is_chat:
            by_row = [sampler.token_counts(index) for index in range(first, end)]
            lengths = [length for row in by_row for length in row.document_lengths]
            counts = TokenCounts(lengths, sum(row.loss_tokens for row in by_row))
            batch = sft_batch(_padded_rows(own, len(self._own_rows), self._seq_len), self._corpus, counts)
        else:
            block = np.stack(own, dtype=np.int64)
            tokens, labels = torch.from_numpy(block[:, :-1].copy()), torch.from_numpy(block[:, 1:].copy())
            batch = text_batch(tokens, labels, self._corpus)
        if self._source_names:
            batch = replace(batch, sources=tuple(self._source_names[sampler.source_of(index)] for index in indexes))
        if self._pin_device is None:
            return batch
        torch.cuda.set_device(self._pin_device)
        return batch.map(Tensor.pin_memory)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the batches yielded so far, as JSON values that are the same on every rank."""
        state = {
            "rows": self._rows_done,
            "seq_len": self._seq_len,
            "seed": self._seed,
            _SAMPLER_STATE_KEY: self._sampler_state,
        }
        optional = {"rows_left_out": self._rows_left_out, "phases": phase_facts(self._corpus, self._steps_done)}
        return state | {key: value for key, value in optional.items() if value}

    def load_state_dict(self, state: dict[str, Any], step: int = 0, gaps: Mapping[int, int] | None = None) -> None:
        """Resumes from the result of `state_dict` after `step`. The number of ranks and the batch size may differ.

        `gaps` says, by step, how many global batches are left out before that step's own.
        """
        for setting, saved, now in (
            ("training.seq_len", state["seq_len"], self._seq_len),
            ("debug.seed", state["seed"], self._seed),
        ):
            if saved != now:
                raise InputError(
                    f"the data position was saved with {setting}={saved} and is not valid with {now}; set it back, "
                    "or start a new run from these weights with checkpoint.initial_load_path"
                )
        self.close()
        self._rows_done, self._sampler_state = state["rows"], state[_SAMPLER_STATE_KEY]
        self._steps_done, self._rows_left_out, self._gaps = step, state.get("rows_left_out", 0), gaps or {}

    def close(self) -> None:
        """Stops the prefetch thread. The position is kept."""
        if self._prefetcher is not None and self._peers.size > 1:
            # If this thread stopped now, another rank's thread could wait for it forever. So all threads go on to
            # the same step, which none of them can have passed yet.
            self._last_step = self._steps_done + STEPS_AHEAD + 1
            for _ in self._prefetcher:
                pass
        # torchdata stops the thread when the last reference to the prefetcher is gone.
        self._prefetcher = self._last_step = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # The other ranks may not know of the error, so do not wait for them.
            self._prefetcher = None
        self.close()


def rows_trained(state: dict[str, Any]) -> int:
    """Returns how many rows a `TrainLoader` had yielded when it returned this state."""
    return int(state["rows"] - state.get("rows_left_out", 0))


class ValidationLoader:
    """Yields the corpus in order, for at most `steps` batches, or for all if that is -1. `sequences` has priority.

    Each token of text but the first is a label exactly once, and so is each SFT token inside the loss mask. All ranks
    get equally many batches of full shape; after the end of the data, the labels are IGNORE_INDEX. The `group` reads a
    stream once, and each rank keeps its own ids for later passes.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        local_batch_size: int,
        dp_rank: int,
        dp_size: int,
        steps: int,
        sequences: int | None = None,
        group: LoaderGroup | None = None,
    ) -> None:
        self._sequences = sequences
        if sequences is not None:
            steps = -(-sequences // (dp_size * local_batch_size))
        if steps == -1 and corpus.is_endless:
            raise ConfigError("validation.steps=-1 reads the whole set, and synthetic data has no end; give a count")
        self._corpus, self._seq_len, self._tokens_per_rank = corpus, seq_len, local_batch_size * seq_len
        self._dp_rank, self._dp_size, self._steps = dp_rank, dp_size, None if steps == -1 else steps
        self._stream_slices: Iterator[np.ndarray] | None = None
        if isinstance(corpus.tokens, Stream):
            peers, dp_ranks = group or LoaderGroup(SINGLE_RANK, [dp_rank])
            self._stream_slices = itertools.islice(
                corpus.tokens.validation_slices(self._tokens_per_rank, dp_ranks, dp_size, peers), self._steps
            )

    def __iter__(self) -> Iterator[Batch]:
        check_all(self._corpus.watched)
        return itertools.starmap(self._within_limit, enumerate(self._batches()))

    def _within_limit(self, number: int, batch: Batch) -> Batch:
        """Takes the rows after the first `sequences` of the corpus out of the loss."""
        rows = len(batch.labels)
        if self._sequences is not None:
            batch.labels[max(self._sequences - (number * self._dp_size + self._dp_rank) * rows, 0) :] = IGNORE_INDEX
        return batch

    def _batches(self) -> Iterator[Batch]:
        if self._corpus.is_chat:
            return itertools.islice(self._conversations(), self._steps)
        if self._stream_slices is not None:
            self._stream_slices, slices = itertools.tee(self._stream_slices)
            return map(self._batch, slices)
        own = slice(self._dp_rank * self._tokens_per_rank, (self._dp_rank + 1) * self._tokens_per_rank + 1)
        windows = _windows(self._corpus.tokens.in_order(), self._dp_size * self._tokens_per_rank)
        return (self._batch(window[own]) for window in itertools.islice(windows, self._steps))

    def _conversations(self) -> Iterator[Batch]:
        rows, count = self._corpus.tokens.in_order(), self._tokens_per_rank // self._seq_len
        while window := list(itertools.islice(rows, count * self._dp_size)):
            own = window[self._dp_rank * count :][:count]
            yield sft_batch(_padded_rows(own, count, self._seq_len), self._corpus)

    def _batch(self, ids: np.ndarray) -> Batch:
        own = torch.from_numpy(ids.astype(np.int64))
        n_labels = max(len(own) - 1, 0)
        tokens = torch.zeros(self._tokens_per_rank, dtype=torch.int64)
        labels = torch.full((self._tokens_per_rank,), IGNORE_INDEX)
        tokens[:n_labels], labels[:n_labels] = own[:n_labels], own[1:]
        return text_batch(tokens.view(-1, self._seq_len), labels.view(-1, self._seq_len), self._corpus)


def text_batch(tokens: Tensor, labels: Tensor, corpus: Corpus) -> Batch:
    """Makes a batch of pre-training text. With document masking, the tokenizer's markers tell the documents apart."""
    if not corpus.masks_documents:
        return Batch(tokens, labels)
    if corpus.document_start_id is not None:
        return Batch(tokens, labels, document_ids=(tokens == corpus.document_start_id).cumsum(1))
    assert corpus.document_end_id is not None
    ends = tokens.eq(corpus.document_end_id).long()
    return Batch(tokens, labels, document_ids=ends.cumsum(1) - ends)


def sft_batch(rows: np.ndarray, corpus: Corpus, counts: TokenCounts | None = None) -> Batch:
    """Makes a batch of conversations from [3, rows, seq_len].

    In packed rows, each conversation starts at position 0.
    """
    tokens, labels, document_ids = torch.from_numpy(rows)
    if not corpus.masks_documents:  # one conversation a row, for a user's model
        return Batch(tokens, labels, counts=counts)
    return Batch(tokens, labels, document_ids, positions_in_documents(document_ids), document_ids == 0, counts)


def _padded_rows(rows: list[np.ndarray], count: int, seq_len: int) -> np.ndarray:
    """Stacks rows of conversations to [3, count, seq_len], and fills up with rows of padding."""
    return np.stack(rows + [packed_row([], seq_len)] * (count - len(rows)), axis=1)


def _windows(chunks: Iterator[np.ndarray], labels: int) -> Iterator[np.ndarray]:
    """Yields windows of up to `labels` + 1 tokens, each starting with the last token of the one before."""
    buffer = np.empty(0, np.int64)
    for chunk in chunks:
        buffer = np.concatenate([buffer, chunk], dtype=np.int64)
        while len(buffer) > labels:
            yield buffer[: labels + 1]
            buffer = buffer[labels:]
    if len(buffer) > 1:
        yield buffer
