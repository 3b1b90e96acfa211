"""Columns of Arrow's JSON type, which `datasets` writes for fields of mixed types."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.reading import read_passages
from titan.spec.errors import InputError


def write_column(path, stored):
    pq.write_table(pa.table({"text": pa.array(stored, pa.json_())}), path)
    return path


def test_text_of_the_json_type_loses_its_quotes_and_escapes(tmp_path):
    path = write_column(tmp_path / "a.parquet", ['"two\\nlines, caf\\u00e9"', "1.50"])
    assert [passage.text for passage in read_passages(path)] == ["two\nlines, café", "1.50"]


def test_an_object_of_the_json_type_is_refused_as_text(tmp_path):
    with pytest.raises(InputError, match="row 2: 'text' holds a list or an object"):
        list(read_passages(write_column(tmp_path / "a.parquet", ['"a"', '{"body": "b"}'])))
