"""Each kind of tokenizer file gives the ids of its own library, also after saving and exporting."""

import base64
import itertools
import json
from collections import Counter

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.data.reading import read_passages
from titan.data.encoding.text import encode_passages
from titan.data.records import plain_text
from titan.data.records.builtin import builtin_documents
from titan.data.records.record_file import Passage
from titan.data.tokenizers.builtin import MAX_VOCAB_SIZE
from titan.data.tokenizers.files import named_tokenizer
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.tokenizer import LLAMA3_PATTERN
from titan.spec.errors import InputError
from titan.spec.load import load_config

TEXT = builtin_documents("validation")[0][:30_000]
SAMPLES = [TEXT[start : start + 300] for start in range(0, 9000, 300)] + [" two  spaces\n\tand 日本語 \U0001f999", ""]
KINDS = ["llama2", "unigram", "tiktoken", "json"]


def train_sentencepiece(folder, **options):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()),
            model_writer=file,
            vocab_size=500,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
            num_threads=1,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode


def train_tiktoken(folder):
    ranks = {bytes([byte]): byte for byte in range(256)}
    for word, _ in Counter(TEXT.encode().split()).most_common(60):
        for end in range(2, len(word) + 2):
            ranks.setdefault((b" " + word)[:end], len(ranks))
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tokenizer.model").write_text("".join(lines))
    return tiktoken.Encoding("tiny", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={}).encode


def train_json(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], vocab_size=400, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save(str(folder / "tokenizer.json"))
    return lambda text: trained.encode(text).ids


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For each kind, a folder and the `encode` of its own library."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    as_llama2 = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    references = {
        "llama2": train_sentencepiece(folders["llama2"], user_defined_symbols=["()"], **as_llama2),
        "unigram": train_sentencepiece(folders["unigram"]),
        "tiktoken": train_tiktoken(folders["tiktoken"]),
        "json": train_json(folders["json"]),
    }
    return {kind: (folders[kind], references[kind]) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_those_of_the_library_also_after_saving(made, kind, tmp_path):
    folder, reference = made[kind]
    tokenizer = load_tokenizer(str(folder), 1000)
    tokenizer.save(tmp_path)
    saved = load_tokenizer(tmp_path)
    assert (saved.fingerprint, saved.bos_id, saved.eos_id) == (
        tokenizer.fingerprint,
        tokenizer.bos_id,
        tokenizer.eos_id,
    )
    expected = [reference(text) for text in SAMPLES]
    assert [tokenizer.encode(text) for text in SAMPLES] == expected
    assert [ids.tolist() for ids in saved.encode_batch(SAMPLES)] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_gives_the_same_ids_from_an_export(made, kind, tmp_path):
    folder, reference = made[kind]
    tokenizer = load_tokenizer(folder)
    tokenizer.export_hf(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = [reference(text) for text in SAMPLES]
    assert theirs(SAMPLES, add_special_tokens=False).input_ids == expected
    assert theirs.batch_decode(expected) == [tokenizer.decode(ids) for ids in expected]
    assert (theirs.bos_token_id, theirs.eos_token_id) == (tokenizer.bos_id, tokenizer.eos_id)
    assert len(theirs) == tokenizer.vocab_size


@pytest.mark.parametrize("kind", ["llama2", "tiktoken", "json"])
def test_a_long_file_read_in_parts_gives_the_ids_of_the_whole(made, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "PASSAGE_CHARACTERS", 1000)
    (tmp_path / "long.txt").write_text(TEXT.strip(), encoding="utf-8")
    folder, reference = made[kind]
    tokenizer, passages = load_tokenizer(folder), list(read_passages(tmp_path / "long.txt"))
    assert len(passages) > 3
    assert encode_passages(passages, tokenizer)[0].tolist() == [
        tokenizer.bos_id,
        *reference(TEXT.strip()),
        tokenizer.eos_id,
    ]


@pytest.mark.parametrize("kind", ["llama2", "tiktoken", "json"])
def test_a_document_that_has_bos_or_eos_gets_no_second_one(made, kind):
    folder, reference = made[kind]
    tokenizer = load_tokenizer(folder)
    spellings = {"llama2": ("<s>", "</s>"), "tiktoken": ("<|begin_of_text|>", "<|end_of_text|>")}
    bos, eos = spellings.get(kind, ["<|endoftext|>"] * 2)
    texts = ["a text", f"{bos}a text", f"a text{eos}", f"{bos}a text{eos}\n"]
    once = [tokenizer.bos_id, *reference("a text"), tokenizer.eos_id]
    ids, lengths = encode_passages(list(map(Passage, texts)), tokenizer)
    assert (ids.tolist(), lengths) == (once * 4, [len(once)] * 4)


def test_a_tiktoken_file_from_another_split_pattern_is_refused(tmp_path):
    def write(tokens):
        pieces = [*(bytes([byte]) for byte in range(256)), *(token.encode() for token in tokens)]
        lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
        (tmp_path / "tokenizer.model").write_text("".join(lines))

    words = list(map("".join, itertools.product("abcdefghij", repeat=4)))
    write(words)
    assert load_tokenizer(tmp_path).encode("abcj") == [256 + words.index("abcj")]
    write([*words, *map(str, range(1900, 2000))])
    with pytest.raises(InputError, match="would never give 100 of its tokens, such as '1900'"):
        load_tokenizer(tmp_path)


def test_tiktoken_takes_a_very_long_run_of_spaces(made):
    tokenizer, text = load_tokenizer(made["tiktoken"][0]), "a" + " " * 1_100_000 + "b"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("kind", ["tiktoken", "json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_saved_on_windows_is_the_same_tokenizer(made, kind, encoding, tmp_path):
    [file] = made[kind][0].iterdir()
    (tmp_path / file.name).write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert load_tokenizer(tmp_path).fingerprint == load_tokenizer(file).fingerprint


def test_truncation_and_padding_in_the_file_do_not_touch_documents(byte_tokenizer, tmp_path):
    limited = tokenizers.Tokenizer.from_file(str(byte_tokenizer))
    limited.enable_truncation(2)
    limited.enable_padding(length=9)
    limited.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("abcd") == list(b"abcd")


@pytest.mark.parametrize(
    ("bos", "ids", "start", "end"), [("<0x00>", [0, 5, 6, 0] * 2, 0, None), (None, [5, 6, 0] * 2, None, 0)]
)
def test_the_settings_decide_which_ids_start_and_end_a_document(
    byte_tokenizer, corpus_of, ids_of, write_jsonl, tmp_path, bos, ids, start, end
):
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer.read_bytes())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos, "eos_token": {"content": "<0x00>"}}))
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", ["\5\6"] * 2), tokenizer=tmp_path)
    assert (ids_of(corpus), corpus.document_start_id, corpus.document_end_id) == (ids, start, end)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", "", "empty"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("tokenizer.model", "some notes", "not a SentencePiece model"),
        ("tokenizer.model", "IQ== 0\nIg==\n", "line 2"),
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "256 bytes"),
        ("tokenizer.json", '{"model": ', "not valid JSON"),
        ("tokenizer.json", '{"hidden_size": 8}', "not a tokenizer.json"),
        ("vocab.txt", "a", "holds no tokenizer.json"),
    ],
)
def test_a_file_that_is_not_a_tokenizer_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(tmp_path)


def test_the_config_names_the_tokenizer_in_order_of_precedence(tmp_path):
    settings = {"checkpoint.initial_load_path": str(tmp_path)}
    assert named_tokenizer(load_config(None, settings)) is None
    (tmp_path / "config.json").write_text("{}")
    assert named_tokenizer(load_config(None, settings)) == str(tmp_path)
    for key in ("model.hf_assets_path", "model.tokenizer_path"):
        settings[key] = key
        assert named_tokenizer(load_config(None, settings)) == key


@pytest.mark.parametrize(("model", "pieces"), [(128, 128), (251, 251), (2048, 2048), (128256, MAX_VOCAB_SIZE)])
def test_the_builtin_tokenizer_fits_the_model(model, pieces):
    tokenizer, text = load_tokenizer("builtin", model), "def f(x):\n    return {x: '~'}\n"
    assert tokenizer.vocab_size == pieces
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.fixture(scope="module")
def builtin():
    return load_tokenizer("builtin", 2048)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_the_builtin_tokenizer_of_the_debug_model_loses_nothing(builtin, text):
    assert builtin.decode(builtin.encode(text)) == text


def test_token_files_need_no_tokenizer_in_the_pretrained_models_folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    np.save(tmp_path / "ids.npy", np.arange(100, dtype=np.uint16))
    settings = {"checkpoint.initial_load_path": str(tmp_path), "training.dataset_path": str(tmp_path / "ids.npy")}
    assert named_tokenizer(load_config(None, settings)) is None
    (tmp_path / "tokenizer.json").write_text("{}")
    assert named_tokenizer(load_config(None, settings)) == str(tmp_path)
