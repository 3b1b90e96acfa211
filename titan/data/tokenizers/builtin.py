"""Trains the builtin tokenizer: a SentencePiece model of the builtin text, which needs no network."""

import io
import logging
import string
from pathlib import Path
from typing import Any

from titan.data.records.builtin import builtin_documents
from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.spec.errors import ConfigError
from titan.spec.files import write_atomically

log = logging.getLogger(__name__)

MIN_VOCAB_SIZE = 128
MAX_VOCAB_SIZE = 8192
# Below this, 256 byte pieces would leave no room for merges.
MIN_VOCAB_SIZE_WITH_BYTES = 512


def builtin_tokenizer_file(model_vocab_size: int) -> Path:
    """Returns a model with as many pieces as the vocabulary holds, up to MAX_VOCAB_SIZE. It is trained on first use."""
    import sentencepiece

    if model_vocab_size < MIN_VOCAB_SIZE:
        raise ConfigError(
            f"the builtin tokenizer needs a vocabulary of at least {MIN_VOCAB_SIZE}, not {model_vocab_size}; "
            'raise model.vocab_size, or use training.dataset="synthetic"'
        )
    size = min(model_vocab_size, MAX_VOCAB_SIZE)
    options: dict[str, Any] = {
        "model_type": "bpe",
        "vocab_size": size,
        "byte_fallback": size >= MIN_VOCAB_SIZE_WITH_BYTES,
        "character_coverage": 1.0,
        "normalization_rule_name": "identity",
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "num_threads": 1,
    }
    sample = _training_sample()

    def train(folder: Path) -> None:
        log.info("Training the builtin tokenizer (%d pieces)", size)
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample), model_writer=model, minloglevel=2, **options
        )
        write_atomically(folder / "tokenizer.model", model.getvalue())

    key = fingerprint_of(sentencepiece.__version__, options, sample)
    return build_once(cache_folder() / "tokenizers" / key, train) / "tokenizer.model"


def _training_sample() -> list[str]:
    """Returns a quarter of the builtin text. It is ASCII, so that the alphabet fits the smallest vocabulary."""
    text = "".join(builtin_documents("train")).encode("ascii", "ignore").decode()
    alphabet = string.ascii_letters + string.digits + string.punctuation
    return [alphabet, *(text[start : start + 1000] for start in range(0, len(text), 4000))]
