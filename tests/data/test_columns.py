"""Choosing the column to read: token ids or text, with an error where that is ambiguous."""

import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from titan.cli.main import main
from titan.data.encoding.text import encode_text
from titan.data.file_hashes import content_hash
from titan.data.records.record_file import Passage
from titan.data.store.writer import write_prepared
from titan.data.tokenizers.load import load_tokenizer
from titan.runtime.build_cache import fingerprint_of
from titan.spec.errors import InputError, TitanError

ENDINGS = [".parquet", ".arrow", ".jsonl"]


def write(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)
    else:
        with pa.ipc.new_stream(path, (table := pa.Table.from_pylist(records)).schema) as out:
            out.write_table(table, max_chunksize=2)
    return path


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 200_000), max_size=4), st.integers(0, 2)), max_size=5),
    st.sampled_from(ENDINGS),
)
def test_a_column_of_ids_is_read_without_its_padding(tmp_path_factory, corpus_of, ids_of, rows, ending):
    rows = [([7, 8], 0), *rows]
    records = [
        {
            "source": "web",
            "input_ids": ids + [0] * pad,
            "attention_mask": [1] * len(ids) + [0] * pad,
            "labels": ids + [-100] * pad,
        }
        for ids, pad in rows
    ]
    path = write(tmp_path_factory.mktemp("ids") / f"a{ending}", records)
    assert ids_of(corpus_of(path, tokenizer=None)) == [id for ids, _ in rows for id in ids]


def test_ids_saved_by_datasets_equal_the_same_ids_in_a_token_file(tmp_path, corpus_of, capsys):
    ids = np.arange(60).reshape(6, 10)
    features = datasets.Features(
        input_ids=datasets.List(datasets.Value("int32"), length=10), source=datasets.Value("string")
    )
    datasets.Dataset.from_dict({"input_ids": ids, "source": ["web"] * 6}, features).save_to_disk(
        tmp_path / "saved", num_shards=2
    )
    np.save(tmp_path / "a.npy", ids)
    assert corpus_of(tmp_path / "saved").fingerprint == corpus_of(tmp_path / "a.npy").fingerprint
    assert main(["prepare", str(tmp_path / "saved")]) == 0
    assert "60 tokens, ids up to 59" in capsys.readouterr().out


def test_a_damaged_copy_of_the_ids_is_refused(tmp_path, corpus_of, monkeypatch):
    monkeypatch.setenv("TITAN_CACHE", str(tmp_path / "cache"))
    corpus_of(path := write(tmp_path / "a.jsonl", [{"tokens": [1, 2, 3]}]))
    next(tmp_path.glob("cache/tokens/*/ids.bin")).write_bytes(bytes(8))
    with pytest.raises(InputError, match="cut short or changed; delete"):
        corpus_of(path)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("column", ["text", "content"])
def test_a_text_column_is_preferred_unless_the_ids_column_is_named(tmp_path, corpus_of, ids_of, packed, ending, column):
    path = write(tmp_path / f"a{ending}", [{column: "ab", "input_ids": [1, 2], "labels": [-100, 2]}])
    with pytest.raises(InputError, match=r"'labels' keeps some tokens out of the loss.*text_column"):
        corpus_of(path)
    assert ids_of(corpus_of(path, text_column=column)) == packed(["ab"])
    assert ids_of(corpus_of(path, text_column="input_ids")) == [1, 2]
    padded = {column: "ab", "input_ids": [1, 0], "labels": [1, -100], "attention_mask": [1, 0]}
    assert ids_of(corpus_of(write(tmp_path / f"b{ending}", [padded]))) == packed(["ab"])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"input_ids": [1, 2]}, {"input_ids": [3, -1]}], "(row|line) 2: -1 is not a token id"),
        ([{"input_ids": [1, 2]}, {"input_ids": [3, None]}], "(row|line) 2: 'input_ids' is not a flat list"),
        ([{"input_ids": [1, 2]}, {"input_ids": None}], "(row|line) 2: 'input_ids' is not a flat list"),
        ([{"input_ids": [1.5, 2.0], "source": "web"}], "(row|line) 1: 'input_ids' is not a flat list"),
        ([{"input_ids": "[1, 2]"}], "(row|line) 1: 'input_ids' is not a flat list"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "not one integer for each id"),
        ([{"input_ids": [1, 2], "labels": [-100, 2]}], "'labels' keeps some tokens out of the loss.*text_column"),
        ([{"pieces": [1, 2], "source": "web"}], "any of the columns 'source', 'pieces'.*text_column"),
        ([{"input_ids": [1, 258]}], r"a\.\w+ holds the id 258"),
    ],
)
def test_invalid_or_masked_id_columns_are_refused(tmp_path, corpus_of, ending, records, message):
    with pytest.raises(InputError, match=message):
        corpus_of(write(tmp_path / f"a{ending}", records))


URL, BOTH = {"url": "site/0"}, {"url": "site/1", "text": "a story"}
IDS = {"input_ids": [1, 2], "source": "web"}
DOUBTS = {
    "first record without text": ({"a.jsonl": [URL, BOTH]}, r"(line|record) 1: .*'text'"),
    "first text is null": ({"a.jsonl": [URL | {"body": None}, URL | {"body": "b"}]}, r"'body'.*text_column"),
    "first file without text": ({"a.jsonl": [URL], "b.jsonl": [BOTH]}, r"a\.jsonl, line 1: .*'text'|failed in shard 2"),
    "last file without text": ({"a.jsonl": [BOTH], "b.jsonl": [URL]}, r"(b\.jsonl, line|shard 2, record) 1: .*'text'"),
    "ids after text": ({"a.jsonl": [BOTH], "b.jsonl": [IDS]}, r"b\.jsonl, line 1: 'input_ids' holds token ids|shard 2"),
    "phrases": ({"a.csv": "Hello world\nGood morning\nSee you soon\n"}, "'Hello world' reads as data"),
    "a word above phrases": ({"a.csv": "Hello\nGood morning\nSee you soon\n"}, "'Hello' reads as data"),
    "a phrase with a name in it": ({"a.csv": "a short story\nGood morning\n"}, "'a short story' reads as data"),
    "words": ({"a.csv": "apple\npear\nplum\n"}, "'apple' reads as data"),
    "scores": ({"a.csv": "0.5,Hello world\n0.75,Good morning\n"}, "no column whose name says"),
    "a URL beside numbers": ({"a.csv": "id,url,score\n1,site/a,0.5\n2,site/b,0.7\n"}, "no column whose name says"),
    "a name beside a number": ({"a.jsonl": [{"author": "Ann", "year": 1999}]}, "no column whose name says"),
    "a mask in a later record": ({"a.jsonl": [{"text": "a", "loss_mask": [n]} for n in (1, 0)]}, "'loss_mask' keeps"),
    "masked labels as CSV": ({"a.csv": 'text,labels\nab,"[-100, 2]"\n'}, "'labels' keeps some tokens"),
    "ids as CSV": ({"a.csv": 'tokens,source\n"[1, 2]",web\n'}, "'tokens' holds token ids"),
}


def write_all(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content) if isinstance(content, str) else write(folder / name, content)
    return folder


@pytest.mark.usefixtures("local_only")
@pytest.mark.parametrize("key", ["dataset_path", "dataset"])
@pytest.mark.parametrize("doubt", DOUBTS)
def test_an_ambiguous_text_column_is_refused_in_files_and_in_a_stream(tmp_path, corpus_of, ids_of, key, doubt):
    files, message = DOUBTS[doubt]
    folder = write_all(tmp_path / "data", files)
    with pytest.raises(TitanError, match=message):
        ids_of(corpus_of(folder) if key == "dataset_path" else corpus_of(dataset=str(folder)))


@pytest.mark.usefixtures("local_only")
def test_a_stream_of_ids_is_not_read_as_its_other_column(tmp_path, corpus_of):
    with pytest.raises(InputError, match=r"'input_ids' holds token ids.*dataset_path"):
        corpus_of(dataset=str(write_all(tmp_path / "data", {"a.parquet": [IDS]})))


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "content\nYes\nno\n"},
        {"a.csv": "Review_Text\nYes\nno\n"},
        {"a.csv": "utterance\nYes\n", "b.csv": ",V2\n1,no\n"},
        {"a.jsonl": [{"content": "Yes"}, {"content": "no", "source": "web"}]},
        {"a.jsonl": [{"text": "Yes", "url": "u"}], "b.jsonl": [{"clean_text": "no", "n": 1}]},
        {"a.jsonl": [{"text": "Yes", "labels": [0, 3]}, {"text": "no", "labels": 1}]},
    ],
)
def test_an_unambiguous_text_column_is_inferred(tmp_path, corpus_of, ids_of, packed, files):
    assert ids_of(corpus_of(write_all(tmp_path / "data", files))) == packed(["Yes", "no"])


def test_a_cache_entry_of_an_earlier_reader_is_not_used(tmp_path, byte_tokenizer, corpus_of, monkeypatch):
    monkeypatch.setenv("TITAN_CACHE", str(tmp_path / "cache"))
    tokenizer, path = load_tokenizer(byte_tokenizer), write(tmp_path / "a.jsonl", [URL | {"score": 1}] * 2)
    name = fingerprint_of(1, tokenizer.fingerprint, [None, "file", [(".jsonl", content_hash(path))]])
    (entry := tmp_path / "cache/tokens" / name).mkdir(parents=True)
    write_prepared(entry, path.name, encode_text([Passage("site/0")] * 2, tokenizer), tokenizer)
    with pytest.raises(InputError, match=r"a\.jsonl, line 1"):
        corpus_of(path)


@pytest.mark.parametrize("name", ["tokens", "content"])
def test_a_label_is_not_taken_for_the_text_beside_a_binary_column(tmp_path, corpus_of, name):
    pq.write_table(pa.table({name: [b"\5\0\6\0"] * 3, "source": ["web"] * 3}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"'{name}'"):
        corpus_of(tmp_path / "a.parquet")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("side", [1, -1])
def test_padding_without_a_mask_needs_a_confirmation(tmp_path, corpus_of, ids_of, ending, side):
    rows = [([*range(1, length)] + [0] * (33 - length))[::side] for length in range(9, 26)]
    path = write(tmp_path / f"a{ending}", [{"input_ids": row} for row in rows])
    with pytest.raises(InputError, match=r"50% of the first rows seems to be padding with the id 0.*text_column"):
        corpus_of(path)
    assert ids_of(corpus_of(path, text_column="input_ids")) == [token for row in rows for token in row]


def test_one_row_that_ends_in_repeated_ids_is_not_taken_for_padding(tmp_path, corpus_of):
    rows = [[*range(250)], [*range(200), *[7] * 10]]
    assert corpus_of(write(tmp_path / "a.jsonl", [{"input_ids": row} for row in rows])).n_tokens == 460


def test_a_csv_file_without_a_header_is_refused_with_the_advice_to_add_one(tmp_path, corpus_of, caplog):
    path = tmp_path / "news.csv"
    path.write_text("".join(f"{n % 2},Title {n},a sentence that is longer than forty characters\n" for n in range(5)))
    with pytest.raises(InputError, match=r"longer than forty cha'\.\.\.; .* add a header row"):
        corpus_of(path)
    corpus_of(path, text_column="0")
    assert "the column called '0' has no words" in caplog.text
