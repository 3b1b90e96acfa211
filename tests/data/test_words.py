"""The word-level tokenizer, compared with splitting and counting words directly."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from titan.cli.main import main
from titan.data.open_split import open_corpus
from titan.data.records import plain_text
from titan.data.tokenizers import words
from titan.spec.errors import InputError
from titan.spec.load import load_config
from titan.spec.model import model_shape

TEXT = "b a <s> b\n\nc  b\ta <unk> naïve,\n"


def read(overrides, split="train"):
    """The corpus, as the words that its ids stand for."""
    config = load_config("word_lstm", {key: str(value) for key, value in overrides.items()})
    corpus = open_corpus(config, model_shape(config.model).vocab_size, split)
    return corpus, corpus.tokenizer.decode(np.concatenate(list(corpus.tokens.in_order()))).split(" ")


def saved(path, text, **options):
    path.write_text(text, **{"encoding": "utf-8"} | options)
    return {"training.dataset_path": path}


def test_ids_follow_frequency_and_every_line_ends_in_eos(tmp_path):
    corpus, found = read(saved(tmp_path / "a.txt", TEXT))
    assert " ".join(found) == "b a <s> b <eos> <eos> c b a <unk> naïve, <eos>"
    assert corpus.tokenizer.decode(range(corpus.needed_vocab_size)) == "<unk> <eos> b a <s> c naïve,"


def test_a_marker_inside_a_word_does_not_split_it(tmp_path):
    assert read(saved(tmp_path / "a.txt", "a<eos>b c<unk>\n"))[1] == ["a<eos>b", "c<unk>", "<eos>"]


def test_rare_and_held_out_words_are_unknown_and_counted(tmp_path, caplog):
    (tmp_path / "b.txt").write_text("a c new b")
    job = saved(tmp_path / "a.txt", TEXT) | {"model.vocab_size": 4, "validation.dataset_path": tmp_path / "b.txt"}
    assert read(job, "validation")[1] == ["a", "<unk>", "<unk>", "b", "<eos>"]
    assert "2 of 5 tokens stand for words outside the vocabulary of 4" in caplog.text


def test_validating_on_the_builtin_text_after_training_on_another_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"validation\.dataset_path.*validation\.holdout"):
        read(saved(tmp_path / "a.txt", TEXT), "validation")


def test_validating_on_the_builtin_text_after_training_on_prepared_text_is_refused(tmp_path):
    text = saved(tmp_path / "a.txt", TEXT)["training.dataset_path"]
    assert main(["prepare", str(text), "--config", "word_lstm", "--out", str(tmp_path / "ready")]) == 0
    with pytest.raises(InputError, match=r"validation\.dataset_path"):
        read({"training.dataset_path": tmp_path / "ready"}, "validation")


@pytest.mark.parametrize("options", [{"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}])
def test_a_files_encoding_does_not_change_the_vocabulary(tmp_path, options):
    clean, other = saved(tmp_path / "a.txt", TEXT), saved(tmp_path / "b.txt", TEXT, **options)
    assert read(other)[0].fingerprint == read(clean)[0].fingerprint


def test_a_mixture_has_the_words_of_all_its_sources(tmp_path):
    saved(tmp_path / "a.txt", "one two")
    saved(tmp_path / "b.jsonl", '{"text": "two three"}')
    corpus, _ = read({"training.mixture": f"1:{tmp_path / 'a.txt'},1:{tmp_path / 'b.jsonl'}"})
    assert corpus.tokenizer.decode(range(corpus.needed_vocab_size)) == "<unk> <eos> two one three"


def test_a_streamed_data_set_has_a_vocabulary_too(tmp_path, monkeypatch, write_jsonl):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    write_jsonl(tmp_path / "train-0.jsonl", ["one two", "two"])
    assert read({"training.dataset": tmp_path})[1] == ["one", "two", "<eos>", "two", "<eos>"]


def test_a_long_list_of_words_loses_none_where_it_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "PASSAGE_CHARACTERS", 64)
    listed = [f"w{n}" for n in range(200)]
    assert read(saved(tmp_path / "a.txt", "\n".join(listed)))[1][::2] == listed


def test_counting_stops_at_its_limit_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(words, "COUNTED_CHARACTERS", 5)
    found = read(saved(tmp_path / "a.txt", "early on\nlate\n") | {"training.text_unit": "line"})[1]
    assert found == ["early", "on", "<eos>", "<unk>", "<eos>"] and "its first 8 characters" in caplog.text


@pytest.mark.parametrize(("text", "size", "said"), [(" \n\n", 10, "holds no text"), ("a", 2, "model.vocab_size=2")])
def test_a_vocabulary_without_a_word_is_refused(tmp_path, text, size, said):
    with pytest.raises(InputError, match=said):
        read(saved(tmp_path / "a.txt", text) | {"model.vocab_size": size})


_numbers = itertools.count()


@settings(max_examples=20)
@given(st.text('ab<>"\\é語 \t\n\x1c\x85\xa0\u200b\u2028\u3000', max_size=40))
def test_the_training_text_has_no_unknown_word(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / f"words-{next(_numbers)}.txt"
    assert "<unk>" not in read(saved(path, f"x{text}x"))[1]
