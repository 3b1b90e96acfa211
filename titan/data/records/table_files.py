"""Reads Parquet and Arrow files, one batch of rows at a time."""

import contextlib
import json
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from titan.data.records.columns import ID_NAMES, BadRecord, Columns, TextColumn, checked_text, is_among
from titan.data.records.conversations import field_name
from titan.data.records.record_file import ExpectedFields, Passage, Record, RecordFile
from titan.data.records.turns import is_structured
from titan.data.sources.resolve import format_of
from titan.spec.errors import InputError


class TableFile(RecordFile):
    def passages(self, text_column: TextColumn, unit: str) -> Generator[Passage, None, None]:
        with self._open() as table:
            column = text_column.choose(table.columns, str(self.path))
            checked = [name for name in text_column.checked_columns(table.columns) if name != column]
            for text, *others in table.rows([column, *checked]):
                if checked:
                    text_column.check_values({name: other.as_py() for name, other in zip(checked, others, strict=True)})
                yield Passage(checked_text(text.as_py(), column))

    def records(self, expected: ExpectedFields) -> Iterator[Record]:
        with self._open() as table:
            fields = list(table.schema)
            for values in table.stored_rows(table.schema.names):
                record = {
                    field.name: _restored(value.as_py(maps_as_pydicts="strict"), field, expected.holding_text)
                    for field, value in zip(fields, values, strict=True)
                }
                yield Record(record, table.location())

    def first_columns(self) -> Record | None:
        with self._open() as table:
            return Record(table.columns, str(self.path))

    def id_rows(self, column: str, masks: Sequence[str]) -> Iterator[Record]:
        with self._open() as table:
            if column not in table.columns:
                raise BadRecord(f"there is no {column!r}, as in the first file; choose files of one kind with a glob")
            names = [column, *(name for name in masks if name in table.columns)]
            for values in table.rows(names):
                yield Record(dict(zip(names, map(_as_array, values), strict=True)), table.location())

    @contextlib.contextmanager
    def _open(self) -> Iterator["_Table"]:
        """Yields the open table. A `BadRecord` in the block gets the file's name and the current row."""
        try:
            with pa.OSFile(str(self.path)) as file:
                table = _Table(file, self.path)
                try:
                    yield table
                except BadRecord as problem:
                    raise problem.at(table.location()) from None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"cannot read {self.path}: {error}; check that it is a whole Parquet or Arrow file"
            ) from None


class _Table:
    """An open file in Parquet's format, or in Arrow's file or stream format."""

    def __init__(self, file: pa.OSFile, path: Path) -> None:
        self._path = path
        self._row_number = 0
        self._parquet = None
        if format_of(path) == ".parquet":
            self._parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            self.schema = self._parquet.schema_arrow
        elif file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            self.schema, self._batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            stream = pa.ipc.open_stream(file)
            self.schema, self._batches = stream.schema, stream
        self.columns: Columns = {field.name: _content_of(field) for field in self.schema}

    def location(self) -> str:
        return f"{self._path}, row {self._row_number}" if self._row_number else str(self._path)

    def rows(self, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Yields the Arrow scalars of those columns for each row. A value of the JSON type is decoded to its text."""
        for values in self.stored_rows(names):
            yield tuple(
                _json_as_text(value, name) if _is_json(value.type) else value
                for name, value in zip(names, values, strict=True)
            )

    def stored_rows(self, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Yields the Arrow scalars of those columns for each row, as they are stored."""
        for name in names:
            if self.schema.names.count(name) > 1:
                raise BadRecord(f"several columns are called {name!r}; rename all but one")
        batches = self._parquet.iter_batches(batch_size=256, columns=names) if self._parquet else self._batches
        for batch in batches:
            for values in zip(*map(batch.column, names), strict=True):
                self._row_number += 1
                yield values


def _as_array(value: pa.Scalar) -> np.ndarray | None:
    items = getattr(value, "values", None)
    return None if items is None else items.to_numpy(zero_copy_only=False)


def _is_json(data_type: pa.DataType) -> bool:
    """Whether it is Arrow's JSON type, which `datasets` picks by itself for a field of mixed types."""
    return getattr(data_type, "extension_name", None) == "arrow.json"


def _parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{name!r} has the JSON type, but is not valid JSON ({error}); repair the record") from None


def _json_as_text(value: pa.Scalar, name: str) -> pa.Scalar:
    """Returns the text in a value of the JSON type. `datasets` stores a text such as "5" without its quotes."""
    stored = value.as_py()
    if stored is None:
        return value
    decoded = _parse_json(stored, name)
    if isinstance(decoded, list | dict):
        raise BadRecord(f"{name!r} holds a list or an object, not text; give each record its text as one string")
    return pa.scalar(checked_text(decoded, name) if isinstance(decoded, str) else stored)


def _restored(value: Any, field: pa.Field, text_fields: Collection[str]) -> Any:
    """Undoes what Arrow did to a value: decodes JSON, and drops the nulls that give all objects the same keys."""
    if value is None:
        return None
    data_type = field.type
    if _is_json(data_type):
        decoded = _parse_json(value, field.name)
        # `datasets` stores a text that is valid JSON, such as the answer 1.50, without quotes.
        is_text = field_name(field.name) in text_fields and not isinstance(decoded, str | None)
        return value if is_text and not is_structured(decoded) else decoded
    if pa.types.is_struct(data_type):
        present = (inner for inner in data_type if value[inner.name] is not None)
        return {inner.name: _restored(value[inner.name], inner, text_fields) for inner in present}
    if pa.types.is_map(data_type):
        item_field = data_type.item_field
        return {key: _restored(item, item_field.with_name(str(key)), text_fields) for key, item in value.items()}
    if hasattr(data_type, "value_field") and (data_type.value_type.num_fields or _is_json(data_type.value_type)):
        item_field = data_type.value_field.with_name(field.name)
        return [_restored(item, item_field, text_fields) for item in value]
    return value


def _content_of(field: pa.Field) -> Literal["text", "ids", "other"]:
    data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    is_list_of_integers = hasattr(data_type, "value_field") and pa.types.is_integer(data_type.value_type)
    if is_among(field.name, ID_NAMES) or is_list_of_integers:
        return "ids"
    # The type's name also covers nested types. Bytes may be packed ids or undecoded text, so they are a candidate too.
    type_name = str(data_type)
    if "binary" in type_name and "string" not in type_name:
        return "ids"
    return "text" if "string" in type_name or _is_json(data_type) else "other"
