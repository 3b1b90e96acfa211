"""Each file format gives the same documents, and a broken file is reported with its line."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.data.reading import read_passages
from titan.data.records import json_files, plain_text
from titan.data.records.columns import MAX_NESTING, MAX_RECORD_CHARACTERS
from titan.spec.errors import InputError

TEXTS = ["The café opened, at last.", 'He said "no"; she left.', "Two lines\nin one", "日本語 \U0001f999"]
JSONL = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def table(header, rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [passage.text for passage in read_passages(path, **options)]


CSV = table(["id", "text"], enumerate(TEXTS))
CLEAN = {"a.jsonl": JSONL, "a.json": json.dumps([{"text": text} for text in TEXTS], indent=2), "a.csv": CSV}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", [*CLEAN, "a.txt"])
def test_encodings_and_line_ends_do_not_change_the_text(tmp_path, name, saved):
    expected = TEXTS if name in CLEAN else ["\n\n".join(TEXTS)]
    assert read(tmp_path / name.upper(), SAVED[saved](CLEAN.get(name, expected[0] + "\n"))) == expected


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstandard.compress)])
def test_compressed_files_are_read_to_the_end_and_refused_if_cut_short(tmp_path, suffix, compress):
    path, data = tmp_path / f"a.jsonl{suffix}", compress(JSONL.encode())
    assert read(path, data + data) == TEXTS + TEXTS
    with pytest.raises(InputError, match=r"a\.jsonl.*whole"):
        read(path, data + data[:-12])
    with pytest.raises(InputError, match=r"a\.jsonl.*whole"):
        read(path, compress("café\n".encode("cp1252") * 10_000) + data[:-12])


def test_zstd_with_the_longest_window_and_a_skippable_frame_is_read(tmp_path):
    frame = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=20)
    ).compressobj()
    data = bytearray(frame.compress(JSONL.encode() * 500) + frame.flush())
    data[5] = (31 - 10) << 3  # the window that `zstd --long=31` asks for
    assert zstandard.get_frame_parameters(data).window_size == 1 << 31
    assert read(tmp_path / "a.jsonl.zst", b"\x50\x2a\x4d\x18\2\0\0\0ab" + data) == TEXTS * 500


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(["id", "text"], enumerate(TEXTS), delimiter=";")),
        ("a.csv", "sep=;\n" + table(["id", " Text "], enumerate(TEXTS), delimiter=";")),
        ("a.tsv", table(["id", "body"], enumerate(TEXTS), delimiter="\t")),
        ("a.csv", table(["content"], ([text] for text in TEXTS))),
        ("a.csv", table(["content"], ([text] for text in TEXTS), delimiter=";")),
        ("a.csv", table(["", "story", "day"], ([n, text, "2024-01-02"] for n, text in enumerate(TEXTS)))),
        ("a.csv", "My export,\n,\n" + CSV + ",\n"),
        ("a.csv", "id, text\n" + "".join(f"1, {table([text], [])}" for text in TEXTS)),
        ("a.json", JSONL),
        ("a.json", json.dumps(TEXTS)),
        ("a.jsonl", "".join("\ufeff" + json.dumps({"n": 1, "content": text}) + "\n\n" for text in TEXTS)),
    ],
)
def test_other_separators_and_column_names_give_the_same_texts(tmp_path, name, content):
    assert read(tmp_path / name, content) == TEXTS


def test_parquet_and_both_arrow_formats_are_read(tmp_path):
    data = pa.table({"n": range(4), "content": pa.array(TEXTS, pa.large_string())})
    pq.write_table(data, tmp_path / "a.parquet", row_group_size=3)
    for name, writer in (("file.arrow", pa.ipc.new_file), ("stream.arrow", pa.ipc.new_stream)):
        with writer(tmp_path / name, data.schema) as out:
            out.write_table(data, max_chunksize=3)
    assert [read(path) for path in tmp_path.iterdir()] == [TEXTS] * 3


def test_a_null_in_a_table_names_its_row(tmp_path):
    pq.write_table(pa.table({"text": ["a", None]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 2: 'text' is null"):
        read(tmp_path / "a.parquet")


def test_the_column_can_be_chosen(tmp_path):
    assert read(tmp_path / "a.csv", "text,answer\nwhy,because\n", column="answer") == ["because"]
    with pytest.raises(InputError, match=r"no column 'reply'.*'text', 'answer'"):
        read(tmp_path / "a.csv", column="reply")


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["  a\nb\n\n\nc"]), ("paragraph", ["  a\nb", "c"]), ("line", ["  a", "b", "c"])],
)
def test_text_unit_splits_plain_text_into_documents(tmp_path, unit, expected):
    assert read(tmp_path / "a.txt", "\n  a\nb\n\n\nc\n", unit=unit) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: not valid JSON.*repair"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: the record has no 'text'.*text_column"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n', "line 2: 'text' is null"),
        ("a.jsonl", '{"text": "a"}\n7\n', "line 2: the record is neither"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1: the key 'text' comes twice"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
        ("a.jsonl", '{"title": "a", "body": "b"}\n', "line 1: .*'title', 'body'.*text_column"),
        ("a.json", '{"version": "1", "data": [{"text": "a"}]}', "line 1: .*'version', 'data'"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the file ends before its array"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: a comma is missing"),
        ("a.json", '["a"]\n["b"]', "line 2: more follows"),
        ("a.csv", "title,body\nsome,words\n", "line 1: .*'title', 'body'.*text_column"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4: the row has 3 fields.*quotes"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: the quotes do not match"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", "line 3: the header comes again"),
        ("a.csv", "text,text\naa,bb\n", "line 1: several columns"),
        ("a.csv", "This file has no header.\nIt just starts.\n", "line 1: .*add a header"),
        ("a.csv", "My export\nid,body\n1,some words\n", "line 1: .*title"),
        ("a.csv", "My export\n\ncontent\nsome words\n", "line 1: .*title"),
        ("a.txt", "one\ntwo\ncafé\n".encode("cp1252"), "line 3: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.parquet", "text", "whole Parquet"),
    ],
)
def test_a_broken_file_is_named_with_its_line_and_a_remedy(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_nesting_is_read_up_to_the_limit(tmp_path):
    def record(depth):
        return '{"text": "a", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read(tmp_path / "a.jsonl", record(MAX_NESTING)) == ["a"]
    for depth in (MAX_NESTING + 1, 200_000):
        with pytest.raises(InputError, match=f"line 1: .*more than {MAX_NESTING} levels"):
            read(tmp_path / "a.jsonl", record(depth))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '"a"\n{"text": "'), ("a.csv", "text\n")])
def test_a_record_beyond_the_size_limit_is_refused(tmp_path, name, start):
    with pytest.raises(InputError, match="line 2: the record is longer than 16,000,000 characters"):
        read(tmp_path / name, start + "x" * (MAX_RECORD_CHARACTERS + 2))


def test_a_csv_field_of_many_lines_beyond_the_size_limit_is_not_reported_as_bad_quotes(tmp_path):
    with pytest.raises(InputError, match="line 2: the record is longer than"):
        read(tmp_path / "a.csv", 'text\n"' + ("x" * 1_000_000 + "\n") * 17 + '"\n')


@given(st.lists(st.text(), max_size=6), st.booleans(), st.booleans(), st.integers(1, 40))
def test_json_records_do_not_depend_on_the_buffer_size(tmp_path_factory, texts, as_array, escaped, size):
    records = [json.dumps({"n": -1.5e10, "ok": False, "text": text}, ensure_ascii=escaped) for text in texts]
    content = "[" + ",\n".join(records) + "]" if as_array else "\n".join(records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "READ_CHARACTERS", size)
        assert read(tmp_path_factory.getbasetemp() / "any.json", content) == texts


def test_the_line_of_an_error_is_right_far_into_a_file(tmp_path):
    with pytest.raises(InputError, match="line 40001:"):
        read(tmp_path / "a.jsonl", '{"text": "abc"}\n' * 40_000 + "{broken\n")


@given(st.text("ab \n語", min_size=1, max_size=80))
def test_the_parts_of_a_long_text_add_up_to_it(tmp_path_factory, text):
    path, text = tmp_path_factory.getbasetemp() / "any.txt", f"x{text}x"
    path.write_bytes(f"\n\n{text}\n\n".encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "PASSAGE_CHARACTERS", 7)
        passages = list(read_passages(path))
    inner = [False] * (len(passages) - 1)
    assert "".join(passage.text for passage in passages) == text
    assert [passage.starts for passage in passages] == [True, *inner]
    assert [passage.ends for passage in passages] == [*inner, True]
