"""Token files as other trainers write them. The writers here follow those projects' descriptions of their formats."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from titan.cli.main import main
from titan.data.open_split import open_corpus
from titan.spec.errors import InputError
from titan.spec.load import load_config

SMALL, LARGE = (np.random.default_rng(0).integers(3, top, 200).tolist() for top in (32_000, 128_000))
CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2", 9: "<u4", 10: "<u8"}


def raw(ids, dtype):
    return np.array(ids, dtype).tobytes()


def indexed(documents, code, fairseq=False):
    sizes = [len(document) for document in documents]
    starts = np.cumsum([0, *sizes])[:-1] * np.dtype(CODES[code]).itemsize
    counts, bounds = ([len(sizes)], []) if fairseq else ([len(sizes), len(sizes) + 1], range(len(sizes) + 1))
    index = b"MMIDIDX\0\0" + struct.pack("<QB", 1, code) + raw(counts, "<u8")
    index += raw(sizes, "<i4") + raw(starts, "<i8") + raw(bounds, "<i8")
    return {"a.bin": b"".join(raw(document, CODES[code]) for document in documents), "a.idx": index}


def headed(*words):
    return raw(words, "<i4").ljust(1024, b"\0")


def chunk(samples):
    ends = np.cumsum([4 * (len(samples) + 2), *map(len, samples)])
    return raw([len(samples), *ends], "<u4") + b"".join(samples)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data/0", raw(SMALL, "<i8"))


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@given(
    st.lists(st.lists(st.integers(0, 127), max_size=5), max_size=4),
    st.sampled_from([1, 2, 3, 4, 5, 8, 9, 10]),
    st.booleans(),
)
def test_the_dtype_comes_from_the_index_file(tmp_path_factory, corpus_of, ids_of, documents, code, fairseq):
    documents = [[5, 6], *documents]
    folder = write(tmp_path_factory.mktemp("indexed"), indexed(documents, code, fairseq))
    assert ids_of(corpus_of(folder / "a.bin", tokenizer=None)) == [id for document in documents for id in document]


READ = {
    "Megatron": (indexed([LARGE[:70], LARGE[70:]], 4), LARGE),
    "litgpt": ({"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 200) + raw(SMALL, "<u2")}, SMALL),
    "litgpt int32": ({"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 4, 200) + raw(LARGE, "<i4")}, LARGE),
    "NeMo": ({"a.bin": headed(278895051, 1, 200, 4) + raw(LARGE, "<u4")}, LARGE),
    "numpy.save to a .bin": ({"a.bin": saved(lambda file: np.save(file, np.array(SMALL, "<u2")))}, SMALL),
    "datatrove index": ({"a.ds": raw(LARGE, "<u4"), "a.ds.index": raw([70, 200], "<u8")}, LARGE),
    "datatrove metadata": ({"a.ds": raw(SMALL, "<u2"), "a.ds.metadata": b"gpt2|2\n200\n200 T"}, SMALL),
    "OLMo": ({"a.npy": raw(LARGE, "<u4"), "a.csv.gz": gzip.compress(b"0,70,x,s,1\r\n70,200,y,s,2\r\n")}, LARGE),
}  # fmt: skip


@pytest.mark.parametrize("writer", READ)
def test_the_dtype_and_offset_come_from_the_files_header(tmp_path, corpus_of, ids_of, caplog, writer):
    files, ids = READ[writer]
    assert ids_of(corpus_of(write(tmp_path, files), tokenizer=None)) == ids
    assert "left out" not in caplog.text
    assert ids_of(corpus_of(tmp_path, tokenizer=None, token_dtype="uint8")) == ids
    assert "token_dtype=uint8 does not apply" in caplog.text


def test_a_megatron_prefix_finds_its_pair_of_files(tmp_path, corpus_of, ids_of):
    assert ids_of(corpus_of(write(tmp_path, indexed([LARGE], 4)) / "a", tokenizer=None)) == LARGE


@pytest.mark.parametrize(
    ("name", "ids", "dtype"), [("a.npy", SMALL, "uint16"), ("a.ds", SMALL, "uint16"), ("a.bin", LARGE, "int32")]
)
def test_token_dtype_applies_to_a_file_without_a_header(tmp_path, corpus_of, ids_of, capsys, name, ids, dtype):
    path = write(tmp_path, {name: raw(ids, dtype)}) / name
    with pytest.raises(InputError, match=r"training\.token_dtype"):
        corpus_of(path, tokenizer=None)
    assert ids_of(corpus_of(path, tokenizer=None, token_dtype=dtype)) == ids
    assert main(["prepare", str(path), "--token-dtype", dtype, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["prepared"][0]["tokens"] == 200
    for section in ("training", "validation"):
        paths = {"training.dataset_path": str(path), "validation.dataset_path": str(path)}
        assert ids_of(open_corpus(load_config(None, paths | {f"{section}.token_dtype": dtype}), 9, "validation")) == ids


def test_a_cached_scan_is_not_reused_for_another_dtype(tmp_path, corpus_of, caplog):
    path = write(tmp_path, {"a.bin": raw(LARGE, "<u4")}) / "a.bin"
    assert corpus_of(path, tokenizer=None, token_dtype="uint16").needed_vocab_size <= 1 << 16
    assert "seems to hold int32 ids" in caplog.text
    assert corpus_of(path, tokenizer=None, token_dtype="uint32").needed_vocab_size == max(LARGE) + 1


@pytest.mark.parametrize("stored", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("asked", ["uint16", "uint32", "int64"])
def test_a_dtype_that_is_too_narrow_gives_a_warning_and_one_too_wide_an_error(
    tmp_path, byte_tokenizer, caplog, capsys, stored, asked
):
    path = write(tmp_path, {"a.bin": raw(range(1, 201), stored)}) / "a.bin"
    code = main(["prepare", str(path), "--token-dtype", asked, "--tokenizer", str(byte_tokenizer)])
    excess = np.dtype(asked).itemsize - np.dtype(stored).itemsize
    assert (code, "has only 258" in capsys.readouterr().err) == ((2, True) if excess > 0 else (0, False))
    assert (f"seems to hold {stored.lstrip('u')} ids" in caplog.text) == (excess < 0)


def test_token_dtype_without_token_files_gives_a_warning(corpus_of, caplog):
    corpus_of(dataset="synthetic", token_dtype="uint32")
    assert "training.token_dtype does not apply" in caplog.text


SEPARATED = [*LARGE[:40], -1, *LARGE[41:]]
LITDATA = chunk([raw(SMALL[:70], "<u2"), raw(SMALL[70:], "<u2")])
REFUSED = {
    "token 40: the id -1": indexed([SEPARATED], 4),
    "seems to hold int32": {"a.bin": raw(SEPARATED, "<i4")},
    "seems to hold int64": {"a.bin": raw(SEPARATED, "<i8")},
    r"floating-point numbers \(code 6": indexed([SMALL], 6),
    r"floating-point numbers \(code 7": indexed([SMALL], 7),
    r"a\.idx\) that does not fit its 398 bytes": indexed([SMALL], 8) | {"a.bin": raw(SMALL[:-1], "<u2")},
    r"a\.idx is cut short": indexed([SMALL], 8) | {"a.idx": indexed([SMALL], 8)["a.idx"][:40]},
    "lazy, cached or Huffman": {"a.bin": raw(SMALL, "<u2"), "a.idx": b"TNTIDX\0\0" + bytes(40)},
    "litgpt header": {"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 201) + raw(SMALL, "<u2")},
    "llm.c header of another kind": {"a.bin": headed(20240522, 1, 4, 100) + raw(SMALL, "<u2")},
    r"a\.ds\.index, 201 tokens": {"a.ds": raw(SMALL, "<u2"), "a.ds.index": raw([201], "<u8")},
    "does not state a count": {"a.ds": raw(SMALL, "<u2"), "a.ds.metadata": b"gpt2"},
    "shards of litdata": {"chunk-0-0.bin": LITDATA, "index.json": b'{"chunks": [], "config": {}}'},
    "chunk of litdata": {"chunk-0-0.bin": LITDATA},
    "shards of MosaicML": {"shard.00000.mds.zstd": b"", "index.json": b'{"shards": [], "version": 2}'},
    "torch.save or numpy.savez": {"a.bin": saved(zipped)},
    "a pickle": {"a.bin": pickle.dumps(SMALL, protocol=4)},
    "safetensors": {"a.bin": safetensors.numpy.save({"ids": np.array(SMALL)})},
    "compressed": {"a.bin": zstandard.compress(raw(SMALL, "<u2"))},
    "Git LFS": {"a.bin": b"version https://git-lfs.github.com/spec/v1\nsize 400\n"},
    r"only \.npz, \.pt": {"a.pt": saved(zipped), "a.npz": saved(zipped)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_other_binary_formats_are_recognized_and_refused(tmp_path, corpus_of, message):
    with pytest.raises(InputError, match=message):
        corpus_of(write(tmp_path, REFUSED[message]), tokenizer=None)
