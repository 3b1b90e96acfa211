"""A data set on the Hugging Face hub, or a folder laid out like one, read shard by shard through `datasets`."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titan.data.cache import content_hash, fingerprint_of
from titan.data.records import BadRecord, checked_text, choose_field
from titan.data.sources import Split
from titan.spec.errors import InputError, TitanError

BATCH_RECORDS = 256


class HubDataset:
    """`name` is OWNER/NAME[@REVISION][:SUBSET[:SPLIT]]. `datasets` itself retries a lost connection.

    A pickled copy holds the list of files, and asks the hub for nothing until it reads a shard.
    """

    def __init__(self, name: str, default_split: Split, column: str | None) -> None:
        import datasets

        location, subset, split = (*name.split(":"), "", "")[:3]
        repository, _, revision = location.partition("@")
        split = split or default_split
        self.name = name
        try:
            builder = datasets.load_dataset_builder(repository, subset or None, revision=revision or None)
            files = builder.config.data_files
            if split not in files:
                raise ValueError(f"it has no split {split!r}, only {', '.join(map(str, files))}")
            self._dataset = builder.as_streaming_dataset(split)
            with contextlib.closing(iter(self._dataset)) as records:
                first = next(records, None)
        except Exception as error:  # What `datasets` and the clients under it raise has no common base.
            raise InputError(
                f"cannot open data set {name}: {_reason(error)}; check the name (OWNER/NAME[:SUBSET[:SPLIT]]) and "
                "the network, run `hf auth login` if it is gated, or use dataset_path for local files"
            ) from None
        if first is None:
            raise InputError(f"data set {name} is empty; choose another split")
        try:
            self._column = choose_field(first, column)
        except BadRecord as problem:
            raise problem.at(f"data set {name}") from None
        self.n_shards: int = self._dataset.num_shards
        # A hub file's address holds its commit, so a run reads one revision from start to end.
        commit = re.search(r"@([0-9a-f]{40})/", files[split][0])
        self.revision = commit[1] if commit else None
        contents = [content_hash(Path(file)) if Path(file).is_file() else file for file in files[split]]
        self.fingerprint = fingerprint_of(contents, self._column)

    def texts(self) -> Iterator[str]:
        for shard in range(self.n_shards):
            yield from self.shard_texts(shard)

    def shard_texts(self, shard: int, skip: int = 0) -> Iterator[str]:
        """The texts of one shard after the first `skip`."""
        number = skip
        try:
            with contextlib.closing(self._dataset.shard(self.n_shards, shard).iter(BATCH_RECORDS)) as batches:
                values = itertools.chain.from_iterable(map(self._values, batches))
                for value in itertools.islice(values, skip, None):
                    number += 1
                    yield checked_text(value, self._column)
        except BadRecord as problem:
            raise problem.at(f"data set {self.name}, shard {shard + 1}, record {number:,}") from None
        except Exception as error:
            raise TitanError(
                f"reading data set {self.name} failed in shard {shard + 1} after record {number:,}: {_reason(error)}; "
                "check the network and the shard, then run again, or make a local copy with `titan prepare`"
            ) from None

    def _values(self, batch: dict[str, list[Any]]) -> list[Any]:
        return batch[self._column] if self._column in batch else [None] * max(map(len, batch.values()), default=1)


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
