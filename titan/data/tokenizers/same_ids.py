"""Compares two tokenizers, which may have different file formats."""

from titan.data.tokenizers.tokenizer import Tokenizer

_SAMPLE = "So, in 1969 the crew's lander didn't stop: it flew 384,400 km.\nThe END came at a café."


def gives_same_ids(trained_with: Tokenizer, other: Tokenizer) -> bool:
    """Whether `other` gives ordinary text the same ids as `trained_with`.

    It may have other special tokens and more tokens, as an instruct model has compared with its base model.
    """
    if trained_with.fingerprint == other.fingerprint:
        return True
    for token_id, size in enumerate(trained_with.token_bytes()):
        if size and (
            token_id >= other.vocab_size or _decoded_token(trained_with, token_id) != _decoded_token(other, token_id)
        ):
            return False
    first, second = trained_with.encode(_SAMPLE), other.encode(_SAMPLE)
    shared = len(first) - 2  # formats differ on a space before the first word
    return first[-shared:] == second[-shared:]


def _decoded_token(tokenizer: Tokenizer, token_id: int) -> str:
    """Decodes one token, ignoring a leading space and partial characters, which each library decodes differently."""
    return tokenizer.decode([token_id]).replace("\ufffd", "").strip()
