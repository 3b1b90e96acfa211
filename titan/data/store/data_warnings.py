"""Data warnings: reports the empty records and unknown tokens of a prepared folder, and refuses too many of them."""

import logging

from titan.data.store.manifest import TokenManifest
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

# This share of text records may always be empty. Data with a record a line has many blank ones: a third of WikiText.
_MAX_EMPTY_SHARE = 0.75


def check_lost_data(manifest: TokenManifest, name: str, tokenizer: Tokenizer, max_left_out: float) -> None:
    """Raises if too many records were empty, or if too much of the text became the unknown token."""
    records = manifest.empty_documents + manifest.documents
    if not manifest.chat and manifest.empty_documents > max(max_left_out, _MAX_EMPTY_SHARE) * records:
        raise InputError(
            f"{name}: {manifest.empty_documents:,} of {records:,} records hold no text; if it is in another column, "
            f"name that in training.text_column, or else raise training.max_left_out from {max_left_out:g}"
        )
    # A word vocabulary leaves out rare words on purpose.
    if not tokenizer.is_word_level and manifest.unknown_tokens > max_left_out * manifest.tokens:
        raise InputError(
            f"{name}: {manifest.unknown_tokens / manifest.tokens:.0%} of the tokens stand for text that tokenizer "
            f"{manifest.tokenizer_name} lacks; use one with byte fallback, as the builtin one has from "
            f"model.vocab_size=512 on, or raise training.max_left_out from {max_left_out:g}"
        )


def log_data_warnings(manifest: TokenManifest, name: str, tokenizer: Tokenizer) -> None:
    """Logs a warning for each way in which the stored ids lack a part of the source."""
    if manifest.empty_documents:
        missing = "answer" if manifest.chat else "text"
        log.warning(f"{name}: records left out because they hold no {missing}: {manifest.empty_documents:,}")
    if not manifest.unknown_tokens:
        return
    if tokenizer.is_word_level:
        unknown = f"words outside the vocabulary of {tokenizer.vocab_size:,}"
    else:
        unknown = f"characters that tokenizer {manifest.tokenizer_name} lacks; one with byte fallback would keep them"
    log.warning(f"{name}: {manifest.unknown_tokens:,} of {manifest.tokens:,} tokens stand for {unknown}")
