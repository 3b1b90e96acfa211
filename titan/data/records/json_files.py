"""Reads JSON Lines files and JSON arrays, with one record in memory at a time.

It uses Python's own parser. Those of ijson and pyarrow refuse files that Python writes, such as one with a NaN.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from titan.data.records.columns import (
    COLUMN_SETTING,
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    TOO_LONG,
    BadRecord,
    TextColumn,
    checked_text,
    columns_of,
)
from titan.data.records.record_file import ExpectedFields, Passage, Record, RecordFile
from titan.data.records.text_files import open_text_file

READ_CHARACTERS = 1 << 18
TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep; flatten it"
# Files joined with `cat` keep their byte-order marks.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_UNCLOSED_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
# A number, a keyword or an escape that the end of the buffer cuts off gives an error at most this far before that end.
_LONGEST_CUT_TOKEN = 16


class JsonFile(RecordFile):
    def passages(self, text_column: TextColumn, unit: str) -> Generator[Passage, None, None]:
        """Yields the text of each record, which is a string or an object. The first object decides the field."""
        column = None
        with self._open() as parser:
            for record in parser:
                if isinstance(record, str):
                    yield Passage(checked_text(record, "the record"))
                    continue
                if not isinstance(record, dict):
                    raise BadRecord('the record is neither an object nor a string; write it as {"text": "..."}')
                if column is None:
                    column = text_column.choose(columns_of(record), parser.location())
                elif text_column.is_inferred:
                    text_column.check_columns(columns_of(record), parser.location())
                text_column.check_values(record)
                if column not in record:
                    raise BadRecord(
                        f"the record has no {column!r}; add it, or choose another field with {COLUMN_SETTING}"
                    )
                yield Passage(checked_text(record[column], column))

    def records(self, expected: ExpectedFields) -> Iterator[Record]:
        with self._open() as parser:
            for record in parser:
                yield Record(record, parser.location())

    def first_columns(self) -> Record | None:
        with self._open() as parser:
            for record in parser:
                return Record(columns_of(record) if isinstance(record, dict) else None, parser.location())
        return None

    def id_rows(self, column: str, masks: Sequence[str]) -> Iterator[Record]:
        with self._open() as parser:
            for record in parser:
                if not isinstance(record, dict) or column not in record:
                    raise BadRecord(f"the record has no {column!r}, as the first one does; add it or remove the record")
                arrays = {name: _as_array(record[name]) for name in (column, *masks) if name in record}
                yield Record(arrays, parser.location())

    @contextlib.contextmanager
    def _open(self) -> Iterator["_JsonParser"]:
        """Yields a parser of the file. A `BadRecord` in the block gets the file's name and the current line."""
        with open_text_file(self.path) as file:
            parser = _JsonParser(file, self.path)
            try:
                yield parser
            except BadRecord as problem:
                raise problem.at(parser.location()) from None


def _as_array(value: Any) -> np.ndarray | None:
    # The types are checked here because NumPy would read a `true` among numbers as 1.
    if isinstance(value, list) and set(map(type, value)) in (set(), {int}, {bool}):
        return np.array(value)
    return None


class _JsonParser:
    """Iterates over the top-level values of a file, or over the items of its one array."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._buffer = ""
        self._start = 0  # the offset in the buffer of the current record
        self._end = 0  # the offset up to which the buffer is parsed
        self._line = 1  # the line number at the offset `_counted`
        self._counted = 0

    def location(self) -> str:
        """Returns the file and the line of the current record."""
        self._count_lines(self._start)
        return f"{self._path}, line {self._line}"

    def _count_lines(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._counted, end)
        self._counted = end

    def __iter__(self) -> Iterator[Any]:
        if not self._take("["):
            while self._peek():
                yield self._parse_value()
            return
        while not self._take("]"):
            if not self._peek():
                raise BadRecord("the file ends before its array does; check that it is whole")
            yield self._parse_value()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise BadRecord("a comma is missing before this record; add it")
        if self._peek():
            raise BadRecord("more follows the end of the array; write one array, or one object a line")

    def _read_more(self) -> bool:
        """Drops the parsed part of the buffer and reads on. Returns False at the end of the file."""
        more = self._file.read(max(READ_CHARACTERS, len(self._buffer) - self._end))
        if more:
            self._count_lines(self._end)
            self._buffer = self._buffer[self._end :] + more
            self._start = self._end = self._counted = 0
        return bool(more)

    def _peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._end)):
            self._end = len(self._buffer)
            if not self._read_more():
                return ""
        self._start = self._end = found.start()
        return found[0]

    def _take(self, character: str) -> bool:
        """Consumes the next character if it is `character`, and returns whether it was."""
        if self._peek() != character:
            return False
        self._end += 1
        return True

    def _parse_value(self) -> Any:
        while True:
            try:
                value, self._end = _DECODER.raw_decode(self._buffer, self._start)
                break
            except json.JSONDecodeError as error:
                may_be_cut_off = self._may_be_cut_off(error.pos)
                if may_be_cut_off and len(self._buffer) - self._start > MAX_RECORD_CHARACTERS:
                    raise BadRecord(TOO_LONG) from None
                if not (may_be_cut_off and self._read_more()):
                    cause = f"{error.msg.removesuffix(' at')} at character {error.pos - self._start + 1} of the record"
                    raise BadRecord(f"not valid JSON ({cause}); repair or remove the record") from None
            except RecursionError:
                raise BadRecord(TOO_DEEP) from None
            except ValueError:
                raise BadRecord("a number has too many digits; put it in quotes") from None
        if self._end - self._start > MAX_RECORD_CHARACTERS:
            raise BadRecord(TOO_LONG)
        if _is_too_deep(value):
            raise BadRecord(TOO_DEEP)
        return value

    def _may_be_cut_off(self, error_offset: int) -> bool:
        """Whether the parser may have failed only because the rest of the record is not in the buffer yet."""
        is_near_the_end = error_offset > len(self._buffer) - _LONGEST_CUT_TOKEN
        return is_near_the_end or _UNCLOSED_STRING.match(self._buffer, error_offset) is not None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRecord(f"the key {key!r} comes twice, so one value would be lost; keep one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return True
