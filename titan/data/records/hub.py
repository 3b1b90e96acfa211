"""Streams a data set from the Hugging Face hub, or from a folder with the same layout, through `datasets`."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titan.data.file_hashes import content_hashes, require_unchanged
from titan.data.records.columns import BadRecord, TextColumn, checked_text, columns_of
from titan.data.records.csv_files import SAMPLE_ROWS, check_header, csv_columns
from titan.data.records.record_file import Record
from titan.data.sources.folders import MAPPED_TABLE
from titan.data.sources.resolve import Split
from titan.runtime.build_cache import fingerprint_of
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError, TitanError
from titan.spec.secrets import redact

BATCH_RECORDS = 256
_Batch = dict[str, list[Any]]  # the values of each column


class HubRecords:
    """Reads whole records, shard by shard. `name` is OWNER/NAME[@REVISION][:SUBSET[:SPLIT]].

    `datasets` retries a lost connection by itself. A pickled copy holds the list of files, so other ranks ask the hub
    for nothing until they read a shard.
    """

    def __init__(self, name: str, default_split: Split) -> None:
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
            _check_files(name, files[split])
            self._dataset = builder.as_streaming_dataset(split)
            with contextlib.closing(iter(self._dataset)) as records:
                sample = list(itertools.islice(records, SAMPLE_ROWS if builder.name == "csv" else 1))
        except InputError:
            raise
        except Exception as error:  # What `datasets` and the clients under it raise has no common base.
            is_remote = not Path(repository).is_dir()
            where = f", which is not a path under {Path.cwd()}" if is_remote else ""
            raise InputError(f"cannot open data set {name}{where}: {_reason(error)}; {_remedy(is_remote)}") from None
        if not sample:
            raise InputError(f"data set {name} is empty; choose another split")
        self._inspect(sample, is_csv=builder.name == "csv")
        self.n_shards: int = self._dataset.num_shards
        # A hub file's address holds its commit, so a run reads one revision from start to end.
        commit = re.search(r"@([0-9a-f]{40})/", files[split][0])
        self.revision = commit[1] if commit else None
        local = [file for file in files[split] if Path(file).is_file()]
        hashes = dict(zip(local, content_hashes(list(map(Path, local))), strict=True)) if local else {}
        self.files = [hashes.get(file, file) for file in files[split]]
        self._local_hashes = hashes

    def _require_unchanged(self) -> None:
        if self._local_hashes:
            require_unchanged(list(map(Path, self._local_hashes)), list(self._local_hashes.values()))

    def _inspect(self, sample: list[dict[str, Any]], is_csv: bool) -> None:
        """Lets a subclass look at the first records."""

    def records(self) -> Iterator[Record]:
        """Yields every record of every shard, in order."""
        for shard in range(self.n_shards):
            for number, record in self._read_shard(shard):
                yield Record(record, self._location(shard, number))

    def _location(self, shard: int, number: int) -> str:
        return f"data set {self.name}, shard {shard + 1}, record {number:,}"

    def _values(self, batch: _Batch) -> list[Any]:
        """Splits a batch of columns into one value for each record."""
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def _read_shard(self, shard: int, skip: int = 0) -> Iterator[tuple[int, Any]]:
        """Yields the number and the value of each record of a shard, after the first `skip`."""
        number = skip
        try:
            with contextlib.closing(self._dataset.shard(self.n_shards, shard).iter(BATCH_RECORDS)) as batches:
                values = itertools.chain.from_iterable(map(self._values, _with_progress(batches)))
                for value in itertools.islice(values, skip, None):
                    number += 1
                    yield number, value
            self._require_unchanged()
        except BadRecord as problem:
            raise problem.at(self._location(shard, number)) from None
        except InputError:
            raise
        except Exception as error:
            raise TitanError(
                f"reading data set {self.name} failed in shard {shard + 1} after record {number:,}: {_reason(error)}; "
                "check the network and the shard, then run again, or make a local copy with `titan prepare`"
            ) from None


class HubDataset(HubRecords):
    """Reads only the text column of a data set."""

    def __init__(self, name: str, default_split: Split, column: str | None) -> None:
        self._text_column = TextColumn(column)
        super().__init__(name, default_split)
        self.fingerprint = fingerprint_of(self.files, self._column)

    def _inspect(self, sample: list[dict[str, Any]], is_csv: bool) -> None:
        try:
            self._column = self._choose(sample, is_csv)
        except BadRecord as problem:
            raise problem.at(f"data set {self.name}") from None

    def _choose(self, sample: list[dict[str, Any]], is_csv: bool) -> str:
        location = f"data set {self.name}, record 1"
        if not is_csv or self._text_column.wanted:
            return self._text_column.choose(columns_of(sample[0]), location)
        # `datasets` takes any first row for the header.
        header = list(sample[0])
        rows = [["" if value is None else str(value) for value in record.values()] for record in sample]
        ids = {name: content for name, content in csv_columns(header, rows).items() if content == "ids"}
        column = self._text_column.choose({**columns_of(sample[0]), **ids}, location)
        if self._text_column.is_inferred:
            check_header(header, column, rows)
        return column

    def texts(self) -> Iterator[str]:
        """Yields every text of every shard, in order."""
        for shard in range(self.n_shards):
            yield from self.shard_texts(shard)

    def shard_texts(self, shard: int, skip: int = 0) -> Iterator[str]:
        """Yields the texts of one shard, after the first `skip`."""
        for number, value in self._read_shard(shard, skip):
            try:
                yield checked_text(value, self._column)
            except BadRecord as problem:
                raise problem.at(self._location(shard, number)) from None

    def _values(self, batch: _Batch) -> list[Any]:
        """Checks the other columns of a batch, and returns its text column."""
        if self._text_column.is_inferred:
            filled = {name: next((one for one in values if one is not None), None) for name, values in batch.items()}
            self._text_column.check_columns(columns_of(filled), "a later record")
        checked = self._text_column.checked_columns(batch)
        for values in zip(*(batch[name] for name in checked), strict=True):
            self._text_column.check_values(dict(zip(checked, values, strict=True)))
        if self._column in batch:
            return batch[self._column]
        return [None] * max(map(len, batch.values()), default=1)  # `checked_text` reports the missing text.


def _with_progress(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    for batch in batches:
        note_progress()
        yield batch


def _check_files(name: str, files: list[str]) -> None:
    """Refuses a folder from `save_to_disk`, whose metadata and cache files `datasets` would stream as data."""
    names = [file.rpartition("/")[2] for file in files]
    mapped = list(filter(MAPPED_TABLE.fullmatch, names))
    if "state.json" in names:
        stray = "state.json"
    elif 0 < len(mapped) < len(names):
        stray = mapped[0]
    else:
        return
    raise InputError(
        f"data set {name} was written by save_to_disk, and a stream would read {stray} as data; give a local copy of "
        "the folder as dataset_path"
    )


def _remedy(is_remote: bool) -> str:
    from huggingface_hub import constants

    if is_remote and constants.HF_HUB_OFFLINE:
        return (
            "HF_HUB_OFFLINE is set, and a hub data set is read over the network; unset it, or make a copy with "
            "`titan prepare --out` where there is network access, and give that as dataset_path"
        )
    return (
        "check the name (OWNER/NAME[:SUBSET[:SPLIT]]) and the network, run `hf auth login` if it is gated, or use "
        "dataset_path for local files"
    )


def _reason(error: Exception) -> str:
    return " ".join(redact(str(error)).split())[:400].rstrip(".") or type(error).__name__
