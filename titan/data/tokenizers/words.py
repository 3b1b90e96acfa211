"""Builds a word-level tokenizer by counting the words of the training text, and caches it as a `tokenizer.json`."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from titan.data.records.read import ReadOptions, SourceText, open_text
from titan.data.sources.resolve import Source
from titan.data.tokenizers.settings import read_markers
from titan.data.tokenizers.tokenizer import JsonTokenizer, Tokenizer
from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.runtime.progress import note_progress
from titan.spec.errors import ConfigError, InputError
from titan.spec.files import read_text, write_atomically

log = logging.getLogger(__name__)

UNKNOWN, LINE_END = "<unk>", "<eos>"
# Only this much of each source is counted. That bounds the memory of the counts, and the time spent on a stream.
COUNTED_CHARACTERS = 200_000_000
# Python takes four control characters for white space, and `tokenizers` does not.
_WORD = re.compile(r"[\S\x1c-\x1f]+")
# Raise this when the same text would give another vocabulary.
_VERSION = 1


def word_tokenizer(sources: Sequence[Source], options: ReadOptions, max_size: int) -> Tokenizer:
    """Returns a tokenizer of at most `max_size` ids: `<unk>`, `<eos>`, and then the most frequent words."""
    if max_size < 3:
        raise ConfigError(
            f"model.vocab_size={max_size} leaves no room for a word beside {UNKNOWN} and {LINE_END}; raise it"
        )
    texts = [open_text(source, options) for source in sources]

    def write(folder: Path) -> None:
        counts: Counter[str] = Counter()
        for source, text in zip(sources, texts, strict=True):
            _count(source.name, text, counts)
        del counts[UNKNOWN], counts[LINE_END]
        _write_tokenizer(
            folder, [UNKNOWN, LINE_END, *sorted(counts, key=lambda word: (-counts[word], word))][:max_size]
        )

    key = fingerprint_of("words", _VERSION, COUNTED_CHARACTERS, max_size, [text.identity for text in texts])
    path = build_once(cache_folder() / "tokenizers" / key, write) / "tokenizer.json"
    # It runs without its settings applied: as a special token, `<eos>` would split the words that contain it.
    return JsonTokenizer(read_text(path), read_markers(path.parent), path, "words")


def _count(name: str, text: SourceText, counts: Counter[str]) -> None:
    log.info("Counting the words of %s", name)
    characters = words = 0
    for passage in text.passages:
        if characters >= COUNTED_CHARACTERS:
            log.warning("%s: the vocabulary comes from its first %s characters", name, f"{characters:,}")
            break
        found = _WORD.findall(passage.text)
        counts.update(found)
        characters, words = characters + len(passage.text), words + len(found)
        note_progress()
    if not words:
        raise InputError(f"{name} holds no text; give data that is not empty")


def _write_tokenizer(folder: Path, words: list[str]) -> None:
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, UNKNOWN))
    tokenizer.normalizer = tokenizers.normalizers.Replace("\n", f" {LINE_END} ")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    write_atomically(folder / "tokenizer.json", tokenizer.to_str())
    # Without "bos_token": null, a word `<s>` in the text would be taken for BOS.
    write_atomically(folder / "tokenizer_config.json", json.dumps({"bos_token": None, "eos_token": LINE_END}))
