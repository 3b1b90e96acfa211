"""Validation data never reaches training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.chats import chat_settings, random_conversations, write_records, write_tokenizer
from tests.checkpoint.jobs import one_rank, token_file
from tests.tiny import tiny_config
from titan.data.sampler.overlap import overlap_fraction
from titan.data.sampler.stored import StoredTokens
from titan.data.store.token_formats import open_token_file
from titan.spec.errors import ConfigError
from titan.train.build import build_trainer

TEXTS = [f"story number {number}" for number in range(12)]


@pytest.fixture(scope="module")
def trainer_of(byte_tokenizer):
    base = {"model.tokenizer_path": str(byte_tokenizer), "model.vocab_size": 320, "validation.enable": True}
    with one_rank() as world:

        def build(training, validation, more=None):
            paths = {"training.dataset_path": str(training), "validation.dataset_path": str(validation)}
            return build_trainer(tiny_config(base, paths, more or {}), world)

        yield build


@pytest.mark.usefixtures("local_only")
@pytest.mark.parametrize("way", ["validation on", "validation off", "mixture", "stream"])
def test_shared_documents_are_left_out_of_training(tmp_path, trainer_of, write_jsonl, ids_of, packed, way):
    training, validation = write_jsonl(tmp_path / "all/a.jsonl", TEXTS), write_jsonl(tmp_path / "b.jsonl", TEXTS[9:])
    more = {
        "validation off": {"validation.enable": False},
        "mixture": {"training.dataset_path": "", "training.mixture": [f"1:{training}", "1:synthetic"]},
        "stream": {"training.dataset_path": "", "training.dataset": str(training.parent)},
    }.get(way)
    corpus = trainer_of(training, validation, more).corpus
    assert ids_of(corpus.parts[0] if corpus.parts else corpus) == packed(TEXTS[:9])


def test_shared_conversations_are_left_out_of_training(tmp_path, trainer_of):
    talks, tokenizer = random_conversations(20), write_tokenizer(tmp_path / "tokenizer")
    names = {"all": talks, "rest": talks[:15], "held": talks[15:]}
    files = {name: write_records(tmp_path / f"{name}.jsonl", part) for name, part in names.items()}
    whole, rest = (
        trainer_of(files[name], files["held"], chat_settings(files[name], tokenizer) | {"training.seq_len": 256}).corpus
        for name in ("all", "rest")
    )
    assert whole.n_tokens == rest.n_tokens and "5 that validation has too" in whole.description


def test_data_without_shared_documents_keeps_its_fingerprint(tmp_path, trainer_of, write_jsonl):
    training, validation = write_jsonl(tmp_path / "a.jsonl", TEXTS[:9]), write_jsonl(tmp_path / "b.jsonl", TEXTS[9:])
    alone = trainer_of(training, "", {"validation.enable": False})
    assert trainer_of(training, validation).corpus.fingerprint == alone.corpus.fingerprint


@pytest.mark.parametrize("way", ["same text", "end of a text", "one of the shards", "end of the ids"])
def test_validation_data_that_cannot_be_left_out_is_refused(tmp_path, trainer_of, way):
    if "text" in way:
        text = " ".join(map(str, np.random.default_rng(0).integers(10**6, size=500)))
        (training := tmp_path / "a.txt").write_text(text)
        (validation := tmp_path / "b.txt").write_text(text if way == "same text" else text[-700:])
    else:
        token_file(tmp_path / "shard0.npy", 3000)
        training, validation = tmp_path / "shard*", token_file(tmp_path / "shard1.npy", 3000, seed=1)
        if way == "end of the ids":
            np.save(validation := tmp_path / "b.npy", np.load(tmp_path / "shard1.npy")[-400:].astype(np.int32))
    with pytest.raises(ConfigError, match="so validation would score what is trained"):
        trainer_of(training, validation)


def test_a_preamble_that_all_documents_share_is_no_overlap(tmp_path, trainer_of, write_jsonl):
    preamble = " ".join(map(str, np.random.default_rng(0).integers(10**6, size=100)))
    texts = [f"{preamble} {text}" for text in TEXTS]
    trainer = trainer_of(write_jsonl(tmp_path / "a.jsonl", texts[:9]), write_jsonl(tmp_path / "b.jsonl", texts[9:]))
    assert "9 documents" in trainer.corpus.description


@given(st.integers(0, 3000), st.integers(0, 2000))
def test_the_share_of_copied_tokens_is_found_across_chunks(tmp_path_factory, start, copied):
    folder, ids = tmp_path_factory.mktemp("ids"), np.random.default_rng(0).integers(50_000, size=7000)
    np.save(folder / "a.npy", ids[:5000])
    np.save(folder / "b.npy", np.concatenate([ids[start : start + copied], ids[5000 : 7000 - copied]]))
    training, validation = (StoredTokens(name, [open_token_file(folder / name)]) for name in ("a.npy", "b.npy"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("titan.data.sampler.overlap.CHUNK_TOKENS", 333)
        share = overlap_fraction(training, validation)
    # A passage of 128 tokens can start at 1,871 places, and must lie whole within the copy.
    assert share == pytest.approx(min(max(copied - 128, 0) / 1871, 1), abs=0.01)
