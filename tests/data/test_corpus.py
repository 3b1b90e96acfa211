"""Opening a corpus: the token cache, prepared folders, token files and `titan prepare`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from titan.cli.main import main
from titan.data.encoding import parallel
from titan.data.open_split import open_corpus
from titan.data.precheck import check_inputs
from titan.data.records.builtin import builtin_documents
from titan.data.store import token_cache
from titan.runtime.build_cache import build_once
from titan.spec.errors import InputError, TitanError
from titan.spec.load import load_config

FIXTURE = Path(__file__).parent / "fixtures" / "prepared_v1"


def test_ranks_that_start_together_tokenize_once_and_agree_with_another_machine(tmp_path):
    script = (
        "import logging, sys; logging.basicConfig(level='INFO')\n"
        "from titan.data.open_split import open_corpus; from titan.spec.config import JobConfig\n"
        "print(open_corpus(JobConfig(), 256, 'validation').fingerprint, {'datasets', 'torch'} & set(sys.modules))"
    )
    environment = os.environ | {"TITAN_CACHE": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) for _ in range(3)]
    output = "".join(rank.communicate()[0] for rank in ranks)
    assert output.count(f"{open_corpus(load_config(), 256, 'validation').fingerprint} set()") == 3
    assert output.count("Training the builtin tokenizer") == output.count("Tokenizing builtin") == 1


def test_builtin_validation_is_held_out():
    train, held_out = builtin_documents("train"), builtin_documents("validation")
    assert not set(train) & set(held_out)
    assert 0.01 < sum(map(len, held_out)) / sum(map(len, train)) < 0.2


def test_parallel_tokenizing_keeps_the_order(tmp_path, corpus_of, ids_of, packed, write_jsonl, monkeypatch):
    monkeypatch.setattr(parallel, "BATCH_CHARACTERS", 50)
    texts = [f"document {number}" * (number % 7 + 1) for number in range(300)]
    assert ids_of(corpus_of(write_jsonl(tmp_path / "a.jsonl", texts))) == packed(texts)


def test_the_cache_follows_the_content_not_the_path(tmp_path, corpus_of, ids_of, packed, write_jsonl, monkeypatch):
    first = corpus_of(write_jsonl(tmp_path / "a.jsonl", ["cached"]))
    with monkeypatch.context() as patch:
        patch.setattr(token_cache, "write_prepared", lambda *_, **__: pytest.fail("tokenized again"))
        assert corpus_of(write_jsonl(tmp_path / "b.jsonl", ["cached"])).fingerprint == first.fingerprint
    assert corpus_of(tmp_path / "a.jsonl", tokenizer="builtin").fingerprint != first.fingerprint
    edited = corpus_of(write_jsonl(tmp_path / "a.jsonl", ["edited text"]))
    assert ids_of(edited) == packed(["edited text"])
    assert edited.fingerprint != first.fingerprint


def test_a_folder_is_read_in_order_and_what_is_left_out_is_named(tmp_path, corpus_of, ids_of, packed, caplog):
    (tmp_path / "sub").mkdir()
    files = {
        "sub/test.txt": "three",
        "b.jsonl": '"two"\n""',
        "a.TXT": "one",
        "README.md": "x",
        "c.pdf": "x",
        ".d.txt": "x",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert ids_of(corpus_of(tmp_path)) == packed(["one", "two", "three"])
    for notice in ("README.md, c.pdf", "hold no text: 1"):
        assert notice in caplog.text
    assert ids_of(corpus_of(tmp_path / "**" / "t*.txt")) == packed(["three"])


def test_characters_that_the_tokenizer_lacks_are_reported(tmp_path, corpus_of, write_jsonl, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", ["one 語 and one 本"])
    with pytest.raises(InputError, match=r"20% of the tokens stand for text that tokenizer builtin lacks"):
        corpus_of(path, tokenizer="builtin")
    corpus_of(path, tokenizer="builtin", max_left_out=0.25)
    assert "2 of" in caplog.text and "lacks" in caplog.text


@pytest.mark.parametrize(("name", "content"), [("a.txt", " \n"), ("a.json", "[]"), ("a.csv", "text\n"), ("a.bin", "")])
def test_empty_data_is_an_error(tmp_path, corpus_of, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="not empty"):
        corpus_of(tmp_path / name)


def llmc(ids, magic, version, dtype):
    return np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, dtype).tobytes()


def test_token_files_are_used_as_they_are(tmp_path, corpus_of, ids_of):
    ids = list(range(50_000, 50_100))
    np.save(tmp_path / "flat.npy", np.array(ids, ">i4"))
    np.save(tmp_path / "rows.npy", np.reshape(ids, (10, 10)))
    np.array(ids, "<u2").tofile(tmp_path / "nanogpt.bin")
    (tmp_path / "gpt2.bin").write_bytes(llmc(ids, 20240520, 1, "<u2"))
    (tmp_path / "llama3.bin").write_bytes(llmc(ids, 20240801, 7, "<u4"))
    corpora = [corpus_of(path, tokenizer=None) for path in tmp_path.iterdir()]
    assert [ids_of(corpus) for corpus in corpora] == [ids] * 5
    assert {(corpus.needed_vocab_size, corpus.tokenizer) for corpus in corpora} == {(50_100, None)}
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert ids_of(corpus_of(tmp_path, tokenizer=None)) == ids * 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", np.array([1.0, 2.0]), "float64"),
        ("a.npy", np.array([1, None]), "not a whole .npy"),
        ("a.npy", np.array([1, -100, 2]), "token 1: the id -100 is negative"),
        ("a.npy", np.array([1, 258]), "the id 258, but tokenizer"),
        ("a.npy", b"", "not empty"),
        ("a.npy", b"\x93NUMPY\1", "not a whole .npy"),
        ("a.bin", b"abc", "odd number"),
        ("a.bin", np.arange(99, dtype="<u4").tobytes(), "seems to hold int32 ids"),
        ("a.bin", llmc([1, 2, 3], 20240520, 1, "<u2")[:-2], "llm.c header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_refused(tmp_path, corpus_of, name, content, message):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
    with pytest.raises(InputError, match=message):
        corpus_of(path)


def test_text_is_not_validated_against_ids_of_an_unknown_tokenizer(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    with pytest.raises(InputError, match=r"set model\.tokenizer_path"):
        open_corpus(load_config(None, {"training.dataset_path": str(tmp_path)}), 256, "validation")


def test_a_folder_of_format_version_1_still_opens(corpus_of, ids_of):
    corpus = corpus_of(FIXTURE, tokenizer=None)
    assert ids_of(corpus) == [0, 2, 3, 1, 0, 3, 2, 2, 1]
    assert corpus.tokenizer.encode("two one") == [3, 2]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokens.bin", lambda data: data[:-2], "cut short or changed"),
        ("tokens.bin", lambda data: b"\1" + data[1:], "cut short or changed"),
        ("titan_tokens.json", lambda data: data[:20], "damaged"),
        ("titan_tokens.json", lambda _: b'{"format_version": 3}', "format version 3"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(tmp_path, corpus_of, name, damage, message):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(InputError, match=f"{message}.*prepare the data again"):
        corpus_of(folder, tokenizer=None)


def test_prepared_data_is_refused_with_another_tokenizer(corpus_of):
    with pytest.raises(InputError, match="was prepared with tokenizer"):
        corpus_of(FIXTURE)


def test_a_failed_or_killed_build_leaves_no_entry_that_looks_complete(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(TitanError, match="No space left"):
        build_once(tmp_path / "entry", fail)
    (tmp_path / ".entry.partial").mkdir()
    (tmp_path / ".entry.partial" / "half").touch()
    folder = build_once(tmp_path / "entry", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_a_prepared_folder_gives_the_same_corpus_as_its_text(
    tmp_path, byte_tokenizer, corpus_of, ids_of, packed, capsys
):
    text, out = tmp_path / "a.txt", tmp_path / "out"
    text.write_text("one\ntwo\n")
    command = [
        "prepare",
        "--training.text_unit",
        "line",
        str(text),
        "--tokenizer",
        str(byte_tokenizer),
        "--out",
        str(out),
    ]
    assert main([*command, "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["prepared"]
    assert (result["documents"], result["tokens"], result["path"]) == (2, 10, str(out))
    moved = corpus_of(out.rename(tmp_path / "moved"), tokenizer=None)
    assert ids_of(moved) == packed(["one", "two"])
    assert moved.fingerprint == corpus_of(text, text_unit="line").fingerprint
    assert main([*command[:-1], str(tmp_path / "moved")]) == 2
    assert "holds prepared data already" in capsys.readouterr().err


def test_prepare_fills_the_cache_for_both_splits_of_a_config(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("question,answer\nwhy so,because\n")
    data = f"dataset_path = '{tmp_path / 'a.csv'}'"
    (tmp_path / "job.toml").write_text(
        f"[training]\n{data}\ntext_column = 'question'\n[validation]\nenable = true\n{data}\ntext_column = 'answer'\n"
    )
    assert main(["prepare", "--config", str(tmp_path / "job.toml")]) == 0
    monkeypatch.setattr(token_cache, "write_prepared", lambda *_, **__: pytest.fail("tokenized again"))
    for split, text in (("train", "why so"), ("validation", "because")):
        corpus = open_corpus(load_config(tmp_path / "job.toml"), 2048, split)
        assert corpus.tokenizer.decode(next(corpus.tokens.in_order())) == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training.dataset_path": "no/such/*.txt"}, "matches no file"),
        ({"training.dataset_path": __file__}, "no data in a known format"),
        ({"training.dataset": "bultin"}, "unknown data set 'bultin'"),
        ({"training.mixture": "1:builtin,2:gone.txt"}, "gone.txt matches no file"),
        ({"training.mixture": "0:builtin"}, "WEIGHT:SOURCE"),
        ({"training.mixture": "1:builtin", "training.dataset_path": "a.txt"}, "both set"),
        ({"model.hf_assets_path": "./assets/hf/Llama-3.1-8B"}, "does not exist"),
        ({"model.tokenizer_path": "assets/tokenizer.model"}, "does not exist"),
        ({"validation.enable": True, "validation.dataset_path": "gone"}, "matches no file"),
        ({"validation.enable": True, "validation.dataset": "synthetic"}, "give a count"),
    ],
)
def test_missing_inputs_are_found_before_launch(settings, message):
    with pytest.raises(InputError, match=message):
        check_inputs(load_config(None, settings))


def test_the_precheck_accepts_hub_names_without_importing_a_heavy_library():
    script = (
        "import sys; from titan.data.precheck import check_inputs; from titan.spec.load import load_config\n"
        "check_inputs(load_config('llama_8b_c4'))\n"
        "print({'torch', 'datasets', 'huggingface_hub', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
