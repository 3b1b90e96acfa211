"""Reads the documents or the conversations of a whole source, whatever its kind and its file formats."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from titan.data.file_hashes import content_hashes, read_unchanged
from titan.data.records.builtin import builtin_documents
from titan.data.records.columns import BadRecord, SplitColumn, TextColumn
from titan.data.records.conversations import conversation_of, expected_fields
from titan.data.records.csv_files import CsvFile
from titan.data.records.hub import HubDataset, HubRecords
from titan.data.records.json_files import JsonFile
from titan.data.records.plain_text import PlainTextFile
from titan.data.records.record_file import Passage, Record, RecordFile
from titan.data.sources.resolve import CSV_FORMATS, JSON_FORMATS, TABLE_FORMATS, TEXT_FORMATS, Source, Split, format_of
from titan.spec.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """The settings that say where in a source the text, the conversations or the token ids are."""

    split: Split = "train"
    column: str | None = None
    unit: str = "file"
    token_dtype: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    split_by_name: bool = True

    @property
    def prompt_and_answer(self) -> tuple[str, str] | None:
        if self.prompt_column and self.answer_column:
            return self.prompt_column, self.answer_column
        return None


class SourceText(NamedTuple):
    """An opened source of documents."""

    identity: object  # JSON values that identify the content, whatever its path; part of the cache key
    passages: Iterator[Passage]  # lazy, so that a cache hit reads nothing
    size_bytes: int | None  # for the progress bar, if it is known


class SourceConversations(NamedTuple):
    """An opened source of conversations."""

    identity: object  # as in `SourceText`
    records: Iterator[Record]  # lazy; each value is a `Conversation`


def reader_for(path: Path) -> RecordFile:
    """Returns the reader for the file's format. This is the only place that chooses one."""
    file_format = format_of(path)
    if file_format in JSON_FORMATS:
        return JsonFile(path)
    if file_format in CSV_FORMATS:
        return CsvFile(path)
    if file_format in TABLE_FORMATS:
        from titan.data.records.table_files import TableFile  # pyarrow is slow to import

        return TableFile(path)
    return PlainTextFile(path)


def open_text(source: Source, options: ReadOptions) -> SourceText:
    """Opens a source of documents, for pre-training."""
    if source.kind == "builtin":
        documents = builtin_documents(options.split)
        return SourceText(documents, map(Passage, documents), None)
    if source.kind == "hub":
        dataset = HubDataset(source.name, options.split, options.column)
        return SourceText(dataset.fingerprint, map(Passage, dataset.texts()), None)
    hashes = content_hashes(source.files)
    text_column = TextColumn(options.column, options.split_by_name)
    passages = (passage for path in source.files for passage in reader_for(path).passages(text_column, options.unit))
    is_uncompressed = all(path.suffix.lower() in TEXT_FORMATS for path in source.files)
    return SourceText(
        identity=[options.column, options.unit, _formats_and_hashes(source, hashes)],
        passages=read_unchanged(passages, source.files, hashes),
        size_bytes=sum(path.stat().st_size for path in source.files) if is_uncompressed else None,
    )


def open_conversations(source: Source, options: ReadOptions, dataset: HubRecords | None = None) -> SourceConversations:
    """Opens a source of conversations, for SFT. `dataset` is the source on the hub, if that is open already."""
    named_columns = list(options.prompt_and_answer or ())
    if options.column and not named_columns:
        named_columns = [options.column]
    if source.kind == "hub":
        dataset = dataset or HubRecords(source.name, options.split)
        return SourceConversations([named_columns, dataset.files], _conversations(dataset.records(), source, options))
    expected = expected_fields(named_columns)
    records_by_file = [reader_for(path).records(expected) for path in source.files]
    hashes = content_hashes(source.files)
    records = read_unchanged(itertools.chain.from_iterable(records_by_file), source.files, hashes)
    identity = [named_columns, _formats_and_hashes(source, hashes)]
    return SourceConversations(identity, _conversations(records, source, options))


def _formats_and_hashes(source: Source, hashes: list[str]) -> list[tuple[str | None, str]]:
    return list(zip(map(format_of, source.files), hashes, strict=True))


def _conversations(records: Iterable[Record], source: Source, options: ReadOptions) -> Iterator[Record]:
    """Parses each record as a conversation, and makes the checks that need more than one record."""
    is_from_hub = source.kind == "hub"
    split_column = SplitColumn()
    labels: set[int | None] = set()  # None stands for any label other than 0 and 1
    for record, location in records:
        try:
            if options.split_by_name and not is_from_hub and isinstance(record, dict):
                split_column.check(record)
            conversation = conversation_of(record, options.column, is_from_hub, options.prompt_and_answer)
        except BadRecord as problem:
            raise problem.at(location) from None
        if conversation.label is not None:
            labels.add(int(conversation.label) if conversation.label in (0, 1) else None)
        yield Record(conversation, location)
    if labels == {0, 1}:
        raise InputError(
            f"{source.name} has a 'label' of 0 or 1, which in preference data marks rejected and accepted answers; "
            "remove the rejected records, or rename the field if it is a class"
        )
