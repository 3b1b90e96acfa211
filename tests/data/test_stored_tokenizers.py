"""Token caches and checkpoints know a tokenizer by its fingerprint, so that of a Hugging Face folder must not change.

`stored.json` has what commit e868ab0 gave for each folder: the fingerprint, the name of the token cache entry of
`TEXT`, and a hash of all files in that entry. A change in titan or in transformers that alters one of them would make
users' stored data unusable.
"""

import hashlib
import json
from pathlib import Path

import pytest

from tests.data.test_tokenizer_folders import CHAT, FOLDERS, LLAMA, write_folder
from titan.data.tokenizers.export import from_sentencepiece

FIXTURES = Path(__file__).parent / "fixtures/stored_tokenizers"
TEXT = "<|start|>def f():\n    return  1984 + 日本語<|end|> the end"
MORE_FOLDERS = {
    "Llama's class over a tokenizer.json": ("pieces as json", LLAMA | CHAT | {"legacy": False}, {}),
    "Llama's class in a Mistral": ("pieces as json", LLAMA | CHAT, {"config.json": {"model_type": "mistral"}}),
    "Llama's class in a Phi-3": ("pieces as json", LLAMA | CHAT, {"config.json": {"model_type": "phi3"}}),
    "Llama's class over byte-level BPE": ("json", LLAMA | {"eos_token": "<|endoftext|>"}, {}),
    "GPT-2's class in a Llama": ("json", {"tokenizer_class": "GPT2Tokenizer"} | CHAT, {"config.json": {"model_type": "llama"}}),
    "Qwen's class in a Llama": ("json", {"tokenizer_class": "Qwen2Tokenizer"} | CHAT, {"config.json": {"model_type": "llama"}}),
    "a class that would add a padding token": ("json", {"tokenizer_class": "GPTNeoXTokenizer"}, {}),
}  # fmt: skip


def stored_form(name, corpus_of):
    """Tokenizes `TEXT` with the named folder, in the working folder, and describes the cache entry."""
    kind, config, files = (FOLDERS | MORE_FOLDERS)[name]
    vocabulary = FIXTURES / kind
    if kind == "pieces as json":
        (vocabulary := Path("converted")).mkdir()
        from_sentencepiece((FIXTURES / "pieces/tokenizer.model").read_bytes(), {}).save("converted/tokenizer.json")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    corpus = corpus_of("text.txt", tokenizer=write_folder(vocabulary, Path("folder"), config, files))
    entry = corpus.watched[0].path.parent
    content = b"".join(file.read_bytes() for file in sorted(entry.rglob("*")) if file.is_file())
    return [corpus.tokenizer.fingerprint, entry.name, hashlib.sha256(content).hexdigest()[:16]]


@pytest.mark.parametrize("name", FOLDERS | MORE_FOLDERS)
def test_a_folder_keeps_its_fingerprint_and_its_cache_entry(name, corpus_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TITAN_CACHE", str(tmp_path / "cache"))
    assert stored_form(name, corpus_of) == json.loads((FIXTURES / "stored.json").read_text())[name]
