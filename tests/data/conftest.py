import json

import numpy as np
import pytest
import tokenizers

from titan.data.open_split import open_corpus
from titan.spec.load import load_config


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """A tokenizer.json whose ids are the bytes of the text, so that tests can state them. BOS is 256, EOS 257."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    path = tmp_path_factory.mktemp("bytes") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="session")
def corpus_of(byte_tokenizer):
    """Opens a path with the byte tokenizer. Keywords are keys of the training section."""

    def open_it(path=None, tokenizer=byte_tokenizer, **training):
        settings = {f"training.{key}": value for key, value in training.items()}
        settings |= {"training.dataset_path": str(path or ""), "model.tokenizer_path": str(tokenizer or "")}
        return open_corpus(load_config(None, settings), 258, "train")

    return open_it


@pytest.fixture(scope="session")
def ids_of():
    return lambda corpus: np.concatenate(list(corpus.tokens.in_order())).tolist()


@pytest.fixture(scope="session")
def packed():
    """What the byte tokenizer should make of some documents."""
    return lambda texts: [token for text in texts for token in (256, *text.encode(), 257)]


@pytest.fixture(scope="session")
def write_jsonl():
    def write(path, texts):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path

    return write
