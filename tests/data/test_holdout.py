"""The validation holdout of text, the BOS and EOS settings, and the byte counts of labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.chat.chats import write_tokenizer
from tests.checkpoint.jobs import train
from titan.cli.main import main
from titan.data.open_split import open_corpus
from titan.data.precheck import check_inputs
from titan.data.records import plain_text
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.token_bytes import ByteCounter
from titan.spec.errors import InputError
from titan.spec.load import load_config

TEXTS = [f"text {number} " + "é" * (number % 7) + "." for number in range(200)]


@pytest.fixture
def sides(byte_tokenizer):
    def open_them(settings, share=0.1):
        config = load_config(
            None, {"model.tokenizer_path": str(byte_tokenizer), "validation.holdout": share} | settings
        )
        return [open_corpus(config, 258, split) for split in ("train", "validation")]

    return open_them


def texts_of(ids):
    return bytes(token for token in ids if token < 256).decode().replace(".", ".\0").split("\0")[:-1]


@pytest.mark.parametrize("markers", [True, False])
def test_each_document_is_whole_on_one_side(tmp_path, sides, write_jsonl, ids_of, packed, markers):
    settings = {"training.dataset_path": str(write_jsonl(tmp_path / "a.jsonl", TEXTS))}
    corpora = sides(settings | {"training.add_bos": markers, "training.add_eos": markers})
    training, held = (texts_of(ids_of(corpus)) for corpus in corpora)
    assert len(held) == 20 and training == [text for text in TEXTS if text not in held]
    assert ids_of(corpora[1]) == (packed(held) if markers else list("".join(held).encode()))
    rows = corpora[0].tokens.sampler(1, 0)
    assert sorted(int(rows.row(n)[0]) for n in range(corpora[0].n_tokens)) == sorted(ids_of(corpora[0]))


def test_the_same_documents_are_held_out_in_any_kind_of_source(
    tmp_path, sides, write_jsonl, ids_of, local_only, monkeypatch
):
    path = write_jsonl(tmp_path / "hub/train.jsonl", TEXTS)
    held = set(texts_of(ids_of(sides({"training.dataset_path": str(path)})[1])))
    (tmp_path / "files").mkdir()
    for number, text in enumerate(TEXTS):
        (tmp_path / f"files/{number}.txt").write_text(text)
    monkeypatch.setattr(plain_text, "PASSAGE_CHARACTERS", 4)
    assert set(texts_of(ids_of(sides({"training.dataset_path": str(tmp_path / "files")})[1]))) == held
    training, streamed = (texts_of(ids_of(corpus)) for corpus in sides({"training.dataset": str(path.parent)}))
    assert sorted(training + streamed) == sorted(TEXTS) and 10 < len(streamed) < 35
    assert held <= set(streamed) or set(streamed) <= held  # a stream takes a chance, not a count


def test_a_stream_with_a_holdout_resumes_where_it_was(tmp_path, sides, write_jsonl, local_only):
    stream = sides({"training.dataset": str(write_jsonl(tmp_path / "hub/train.jsonl", TEXTS).parent)}, 0.3)[0].tokens
    stream.block_tokens = 64
    rows, resumed = stream.sampler(16, 0), stream.sampler(16, 0)
    resumed.load_state(rows.state_after(50))
    assert [resumed.row(n).tolist() for n in range(50, 60)] == [rows.row(n).tolist() for n in range(50, 60)]


def test_a_folder_without_a_list_of_documents_is_refused(tmp_path, sides):
    old = shutil.copytree(Path(__file__).parent / "fixtures/prepared_v1", tmp_path / "old")
    with pytest.raises(InputError, match="needs a list of the documents"):
        sides({"training.dataset_path": str(old), "model.tokenizer_path": ""})


def test_what_cannot_be_split_or_counted_is_refused(tmp_path, sides):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    with pytest.raises(InputError, match=r"leaves nothing to train on of the 1 document .*text_unit"):
        sides({"training.dataset_path": str(tmp_path / "a.txt")})
    np.save(tmp_path / "a.npy", np.arange(9))
    for settings, message in (
        ({"training.dataset_path": str(tmp_path / "a.npy"), "validation.holdout": 0.1}, "without a list of documents"),
        ({"training.dataset": "synthetic", "training.epochs": 1}, "known length"),
        ({"training.mixture": "1:builtin,2:builtin", "training.epochs": 1}, "epochs of its own"),
        ({"training.dataset": "c4", "training.epochs": 1}, "titan prepare --out"),
    ):
        with pytest.raises(InputError, match=message):
            check_inputs(load_config(None, settings))


def test_an_empty_holdout_is_an_error_and_not_a_loss_of_zero(tmp_path, write_jsonl, byte_tokenizer, local_only):
    stream = {"training.dataset": str(write_jsonl(tmp_path / "hub/train.jsonl", TEXTS[:9]).parent)}
    validating = {"validation.enable": True, "validation.at_start": True, "validation.holdout": 1e-6}
    tokenizer = {"model.tokenizer_path": str(byte_tokenizer), "model.vocab_size": 258}
    assert "nothing to validate on" in train(tmp_path, stream, validating, tokenizer, code=2)["error"]


def test_epochs_of_text_round_up_to_a_step(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(200, dtype=np.uint8))
    record = train(tmp_path, {"training.dataset_path": str(tmp_path / "a.npy"), "training.epochs": 1.5})
    assert record["summary"]["steps"] == 5  # 300 tokens, at 64 a step


@pytest.mark.parametrize(("bos", "eos"), [(False, True), (True, False), (False, False)])
def test_bos_and_eos_can_each_be_turned_off(
    tmp_path, corpus_of, ids_of, write_jsonl, local_only, byte_tokenizer, bos, eos
):
    path, keys = write_jsonl(tmp_path / "hub/train.jsonl", ["a", "b"]), {"add_bos": bos, "add_eos": eos}
    expected = [token for byte in b"ab" for token in (*[256] * bos, byte, *[257] * eos)]
    assert ids_of(corpus_of(path)) != ids_of(corpus := corpus_of(path, **keys)) == expected
    assert (corpus.document_start_id, corpus.document_end_id) == (256 if bos else None, 257 if eos else None)
    assert ids_of(corpus_of(dataset=str(path.parent), **keys)) == expected
    words = [f"--training.{key}={value}" for key, value in keys.items()]
    assert main(["prepare", path, "--tokenizer", byte_tokenizer, "--out", tmp_path / "off", *words]) == 0
    assert ids_of(corpus_of(tmp_path / "off")) == expected
    assert main(["prepare", path, "--tokenizer", byte_tokenizer, "--out", tmp_path / "on"]) == 0
    with pytest.raises(InputError, match=r"was prepared with training\.add_bos=True"):
        corpus_of(tmp_path / "on", **keys)


def test_bos_and_eos_in_the_text_are_kept_when_adding_them_is_off(tmp_path, corpus_of, ids_of, write_jsonl):
    path = write_jsonl(tmp_path / "a.jsonl", ["<s>a</s>", "b</s>", "c"])
    assert ids_of(corpus_of(path, add_bos=False, add_eos=False)) == [256, 97, 257, 98, 257, 99]


@pytest.mark.parametrize("kind", ["bytes", "byte-level", "sentencepiece", "converted"])
def test_the_byte_count_of_labels_is_that_of_their_text(kind, tmp_path, byte_tokenizer):
    if kind == "converted":
        load_tokenizer("builtin", 2048).export_hf(tmp_path)
    source = {
        "bytes": byte_tokenizer,
        "byte-level": write_tokenizer(tmp_path / "bpe", merges=True),
        "converted": tmp_path,
    }
    tokenizer, texts = load_tokenizer(source.get(kind, "builtin"), 2048), ["the naïve  日本\n\tof", " a space first"]
    ids = np.array([token for text in texts for token in (tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id)])
    assert ByteCounter(tokenizer, tokenizer.bos_id).count(ids[:-1], ids[1:]) == len("".join(texts).encode())
