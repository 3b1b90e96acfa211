"""Loads a tokenizer from a file, a folder or the hub, and recognizes its format by its content."""

import re
from contextlib import suppress
from pathlib import Path

from titan.data.tokenizers.builtin import MAX_VOCAB_SIZE, builtin_tokenizer_file
from titan.data.tokenizers.files import find_tokenizer_file, is_stored
from titan.data.tokenizers.settings import merged_settings, read_markers
from titan.data.tokenizers.tokenizer import (
    JsonTokenizer,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
    parse_tokenizer_json,
)
from titan.spec.errors import InputError
from titan.spec.files import read_text


def load_tokenizer(source: str | Path, model_vocab_size: int = MAX_VOCAB_SIZE) -> Tokenizer:
    """Loads "builtin", a file, a folder or a hub name. Only the builtin tokenizer adapts to `model_vocab_size`."""
    name = str(source)
    if source == "builtin":
        return SentencePieceTokenizer(builtin_tokenizer_file(model_vocab_size), name)
    path = find_tokenizer_file(name)
    try:
        # A copy that titan stored has its settings applied already.
        if is_stored(path.parent) or not merged_settings(path.parent):
            tokenizer = _load_file_alone(path, name)
        else:
            tokenizer = _load_with_settings(path, name)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the settings beside {path} describe no tokenizer ({type(error).__name__}: {error}); download them again"
        ) from None
    tokenizer.path = path
    return tokenizer


def load_without_settings(named: Tokenizer, fingerprint: str) -> Tokenizer | None:
    """Returns the file of `named` loaded without its settings, if only that has the stored `fingerprint`.

    This recognizes tokens and checkpoints that were made before the settings were added to the folder, or were read.
    """
    if named.path is None or named.fingerprint == fingerprint:
        return None
    with suppress(InputError):  # Without its settings, the file may lack an EOS.
        file_alone = _load_file_alone(named.path, named.name)
        if file_alone.fingerprint == fingerprint:
            return file_alone
    return None


def _load_file_alone(path: Path, name: str) -> Tokenizer:
    if _is_json(path):
        return JsonTokenizer(read_text(path), read_markers(path.parent), path, name)
    return _load_model_file(path, name)


def _load_with_settings(path: Path, name: str) -> Tokenizer:
    is_json = _is_json(path)
    if not is_json and path.name != "tokenizer.model":  # The settings are about another file.
        return _load_model_file(path, name)
    from titan.data.tokenizers import hf_folder  # It imports transformers, which takes seconds.

    if is_json:
        text = read_text(path)
        return hf_folder.load_json_folder(path, text, parse_tokenizer_json(text, path), name)
    model = _load_model_file(path, name)
    if isinstance(model, TiktokenTokenizer):
        return hf_folder.load_tiktoken_folder(path, model, name)
    return hf_folder.load_sentencepiece_folder(path, model, name)


def _is_json(path: Path) -> bool:
    return bool(re.match(rb'\{\s*"', _first_bytes(path))) or path.suffix.lower() == ".json"


def _load_model_file(path: Path, name: str) -> SentencePieceTokenizer | TiktokenTokenizer:
    """Loads a SentencePiece (Llama 2) or tiktoken (Llama 3) file. They have the same name, so the content decides."""
    starts_with_token_and_rank = re.match(rb"[A-Za-z0-9+/]+=*[ \t]+\d+\s", _first_bytes(path))
    return TiktokenTokenizer(path, name) if starts_with_token_and_rank else SentencePieceTokenizer(path, name)


def _first_bytes(path: Path) -> bytes:
    """Returns the start of the file, without white space, byte-order marks and the zero bytes of UTF-16."""
    try:
        with path.open("rb") as file:
            start = file.read(200).translate(None, b"\0\xef\xbb\xbf\xff\xfe").lstrip()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    if not start or start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is empty or only a Git LFS pointer; download the file itself")
    return start
