"""Rows of a Parquet or Arrow file, a batch at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from titan.data.sources import format_of
from titan.data.text.records import ID_NAMES, BadRecord, Columns, is_among
from titan.spec.errors import InputError


class TableFile:
    def __init__(self, file: pa.OSFile, is_parquet: bool) -> None:
        self.row = 0  # The number of the latest row.
        self._parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) if is_parquet else None
        if self._parquet:
            self._schema = self._parquet.schema_arrow
        elif file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            self._schema, self._batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            stream = pa.ipc.open_stream(file)
            self._schema, self._batches = stream.schema, stream
        self.columns: Columns = {field.name: _content(field) for field in self._schema}

    def rows(self, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Arrow's scalars of those columns."""
        for name in names:
            if self._schema.names.count(name) > 1:
                raise BadRecord(f"several columns are called {name!r}; rename all but one")
        for batch in self._parquet.iter_batches(batch_size=256, columns=names) if self._parquet else self._batches:
            for values in zip(*map(batch.column, names), strict=True):
                self.row += 1
                yield values

    def records(self) -> Iterator[dict[str, Any]]:
        names = self._schema.names
        for values in self.rows(names):
            yield {name: value.as_py(maps_as_pydicts="strict") for name, value in zip(names, values, strict=True)}


def _content(field: pa.Field) -> Literal["text", "ids", "other"]:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if is_among(field.name, ID_NAMES) or (hasattr(kind, "value_field") and pa.types.is_integer(kind.value_type)):
        return "ids"
    if "binary" in str(kind) and "string" not in str(kind):  # packed ids or undecoded text: a reason to doubt the rest
        return "ids"
    return "text" if "string" in str(kind) else "other"


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[TableFile]:
    """An error inside gets the file and the row."""
    table = None
    try:
        with pa.OSFile(str(path)) as file:
            yield (table := TableFile(file, format_of(path) == ".parquet"))
    except BadRecord as problem:
        raise problem.at(f"{path}, row {table.row}" if table and table.row else str(path)) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path}: {error}; check that it is a whole Parquet or Arrow file") from None
