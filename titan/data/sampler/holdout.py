"""Holds documents out of the training data, for validation.

The hash of a document's text decides. So copies of a document stay on one side, and neither the seed, the tokenizer nor
the order of the files changes the split.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from titan.data.encoding.encoded import new_text_hash
from titan.data.sampler.stored import StoredTokens
from titan.data.sampler.stream_buffer import Shards
from titan.data.store.manifest import counted
from titan.data.store.token_files import CHUNK_TOKENS, TokenFile
from titan.spec.errors import ConfigError


class Holdout(NamedTuple):
    """One side of the split between training and validation documents."""

    share: float  # validation.holdout
    is_validation: bool  # which side is read
    excluded: frozenset[int] = frozenset()  # the hashes of documents that are also in separate validation data

    @property
    def key(self) -> tuple[object, ...]:
        """The values that identify this selection in the fingerprint of the data."""
        side = (self.share, self.is_validation) if self.share else ()
        return (*side, *sorted(self.excluded))

    def describe(self) -> str:
        if self.is_validation:
            return f"the {100 * self.share:g}% held out"
        parts = [f"the {100 * self.share:g}% held out"] if self.share else []
        parts += [f"{len(self.excluded):,} that validation has too"] if self.excluded else []
        return f"without {' and '.join(parts)}"

    def select(self, hashes: np.ndarray, name: str) -> np.ndarray:
        """Returns a mask of the documents on this side. Those with the lowest hashes are held out, at least one."""
        held = np.zeros(len(hashes), np.bool_)
        if self.share:
            last = max(round(self.share * len(hashes)), 1) - 1
            held = hashes <= np.partition(hashes, last)[last]
        if held.all():
            raise ConfigError(
                f"validation.holdout={self.share:g} leaves nothing to train on of the "
                f"{counted(len(hashes), 'document')} of {name}; lower it, or give more documents (a plain text file is "
                'one, unless training.text_unit is "paragraph" or "line")'
            )
        if self.excluded:
            held |= np.isin(hashes, np.array(list(self.excluded), np.uint64))
        if held.all():
            raise validation_leak_error(f"every document of {name} is also in the validation data")
        return held == self.is_validation


def without_validation_documents(
    holdout: Holdout | None, hashes: np.ndarray | None, validation: np.ndarray | None
) -> Holdout | None:
    """Extends the training side of `holdout` to exclude the documents that are also in the validation data.

    `hashes` and `validation` are the hashes of the documents on each side. A stream has no `hashes`.
    """
    if validation is not None and hashes is not None:
        validation = hashes[np.isin(hashes, validation)]
    if validation is None or not len(validation):
        return holdout
    return Holdout(holdout.share if holdout else 0, False, frozenset(validation.tolist()))


def validation_leak_error(finding: str) -> ConfigError:
    """Returns the error for validation data that is also training data."""
    return ConfigError(
        f"{finding}, so validation would score what is trained; name other data in validation.dataset_path, or unset "
        "it and set validation.holdout"
    )


class SelectedDocuments(StoredTokens):
    """Some documents of a token file, read as one sequence without copying them."""

    def __init__(self, name: str, file: TokenFile, ends: np.ndarray, selected: np.ndarray) -> None:
        super().__init__(name, [file])
        edges = np.flatnonzero(np.diff(selected, prepend=False, append=False))
        runs, whole = np.concatenate([[0], ends.astype(np.int64)])[edges].reshape(-1, 2), file.mapped()
        self._set_parts((runs[:, 1] - runs[:, 0]).tolist(), lambda index: whole[slice(*runs[index])])

    def in_order(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, CHUNK_TOKENS):
            yield self.read(start, min(CHUNK_TOKENS, self.count - start))


class FilteredShards:
    """Applies a holdout to a stream. Its length is unknown, so each document is held out with probability `share`."""

    def __init__(self, shards: Shards, holdout: Holdout) -> None:
        self.name, self.n_shards = shards.name, shards.n_shards
        self._shards, self._holdout = shards, holdout

    def shard_texts(self, shard: int, skip: int = 0) -> Iterator[str]:
        share, is_validation, excluded = self._holdout

        def is_selected(text: str) -> bool:
            digest = new_text_hash(text.encode()).intdigest()
            return (digest < share * 2**64 or digest in excluded) == is_validation

        return itertools.islice(filter(is_selected, self._shards.shard_texts(shard)), skip, None)
