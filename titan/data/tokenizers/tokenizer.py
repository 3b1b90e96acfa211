"""One interface for SentencePiece, tiktoken and `tokenizer.json` tokenizers. Each runs in its own library."""

import hashlib
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from titan.data.tokenizers.files import is_stored
from titan.data.tokenizers.settings import (
    GENERIC_CLASS,
    SPLITS_SPECIAL_TOKENS,
    Settings,
    added_tokens_by_id,
    token_text,
)
from titan.data.tokenizers.tiktoken_file import LLAMA3_PATTERN, LLAMA3_SPECIAL_TOKENS, check_split_pattern, read_ranks
from titan.runtime.build_cache import fingerprint_of
from titan.spec.errors import InputError
from titan.spec.files import read_json_object, read_text, write_atomically

if TYPE_CHECKING:
    import tokenizers

# On a million blanks in a row, tiktoken's pattern matcher runs out of stack.
LONGEST_BLANK_RUN = 500_000
USUAL_MARKERS = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "<|endoftext|>"),
    "eos_token": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>"),
}


class Tokenizer(ABC):
    """Encodes and decodes text, and saves itself. In this package, "markers" are the BOS and EOS tokens."""

    name: str
    vocab_size: int
    fingerprint: str  # identifies it in token caches and checkpoints
    path: Path | None = None
    bos_id: int | None
    eos_id: int
    unknown_id: int | None = None
    is_word_level = False  # whether each word between white space is one id
    adds_bos = adds_eos = True  # whether each pre-training document gets them
    plain_text_markers: tuple[str, str] = ("", "")  # the text of BOS and EOS, if `encode` does not recognize it

    @property
    def markers(self) -> tuple[int | None, int]:
        """The ids of BOS and EOS."""
        return self.bos_id, self.eos_id

    @property
    def markers_off(self) -> list[str]:
        """The `training` keys, of `add_bos` and `add_eos`, that are false for this tokenizer."""
        return [key for key, adds in (("add_bos", self.adds_bos), ("add_eos", self.adds_eos)) if not adds]

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, without BOS or EOS."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_bytes(self) -> list[int]:
        """Returns, for each id, the number of UTF-8 bytes that it adds to a text. A special token adds none."""

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the same ids as `encode` for each text. Several threads may call this at once."""
        return [np.array(self.encode(text), np.uint32) for text in texts]

    def save(self, folder: str | Path) -> None:
        """Writes the files from which `load_tokenizer(folder)` reads the same tokenizer."""
        for name, content in self._own_files().items():
            write_atomically(Path(folder) / name, content)

    def export_hf(self, folder: str | Path) -> None:
        """Writes the files that the AutoTokenizer of transformers loads."""
        for name, content in self._hf_files().items():
            write_atomically(Path(folder) / name, content)

    def as_exported(self) -> tuple[Any, Settings]:
        """Returns a new `tokenizers.Tokenizer` and its settings.

        Chat templates need that, because the other libraries do not recognize special tokens inside a text.
        """
        import tokenizers

        files = self._hf_files()
        tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        settings = json.loads(files["tokenizer_config.json"])
        _configure_for_documents(tokenizer, settings)
        return tokenizer, settings

    @abstractmethod
    def _own_files(self) -> dict[str, bytes]: ...

    def _hf_files(self) -> dict[str, bytes]:
        return self._own_files()


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, name: str) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = path.read_bytes()
        try:
            self._processor = SentencePieceProcessor(model_proto=self._model)
        except (RuntimeError, ValueError):
            raise InputError(
                f"{path} is not a SentencePiece model, a tiktoken file or a tokenizer.json; download it again, "
                "or correct model.tokenizer_path"
            ) from None
        if self._processor.eos_id() < 0:
            raise InputError(f"{path} has no end-of-text piece to put between documents; train it with an eos_id")
        self.name = name
        self.vocab_size = self._processor.vocab_size()
        self.fingerprint = fingerprint_of(hashlib.sha256(self._model).hexdigest())
        self.bos_id = self._processor.bos_id() if self._processor.bos_id() >= 0 else None
        self.eos_id = self._processor.eos_id()
        self.unknown_id = self._processor.unk_id()
        bos = "" if self.bos_id is None else self._processor.id_to_piece(self.bos_id)
        self.plain_text_markers = bos, self._processor.id_to_piece(self.eos_id)

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(token) for token in ids])

    def token_bytes(self) -> list[int]:
        pieces = self._processor
        return [
            0 if pieces.is_control(n) or pieces.is_unknown(n) else _piece_bytes(pieces.id_to_piece(n))
            for n in range(self.vocab_size)
        ]

    def _own_files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self._model}

    def _hf_files(self) -> dict[str, bytes]:
        from titan.data.tokenizers.export import from_sentencepiece, hf_files

        return hf_files(from_sentencepiece(self._model, {}), self.bos_id, self.eos_id, self.encode)

    def named_markers(self) -> Settings:
        """Returns BOS, EOS and the unknown token as settings."""
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "unk_token": self.unknown_id}
        return {role: self._processor.id_to_piece(token_id) for role, token_id in ids.items() if token_id is not None}

    def converted(self, settings: Settings, as_llama: bool) -> "tokenizers.Tokenizer":
        """Converts the model for a folder that has `settings`. `as_llama` says that Llama's class applies to it."""
        from titan.data.tokenizers.export import from_sentencepiece

        return from_sentencepiece(self._model, settings, as_llama)


class TiktokenTokenizer(Tokenizer):
    def __init__(self, path: Path, name: str) -> None:
        import tiktoken

        self._text = "".join(f"{line.strip()}\n" for line in read_text(path).split("\n") if line.strip())
        self._ranks = read_ranks(path)
        count = len(self._ranks)
        special = {token: count + offset for offset, token in enumerate(LLAMA3_SPECIAL_TOKENS)}
        self._encoding = tiktoken.Encoding(
            name, pat_str=LLAMA3_PATTERN, mergeable_ranks=self._ranks, special_tokens=special
        )
        self.name = name
        self.vocab_size = count + len(special)
        self.fingerprint = fingerprint_of(self._text)
        self.bos_id, self.eos_id = count, count + 1
        self.plain_text_markers = LLAMA3_SPECIAL_TOKENS[0], LLAMA3_SPECIAL_TOKENS[1]
        if not is_stored(path.parent):
            check_split_pattern(path, self._ranks, self.encode)

    def encode(self, text: str) -> list[int]:
        return self._ids(text).tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._ids(text) for text in texts]

    def _ids(self, text: str) -> np.ndarray:
        if len(text) <= LONGEST_BLANK_RUN:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        runs = (run.span() for run in re.finditer(r"\s{100,}", text))
        cuts = [cut for start, end in runs for cut in range(start + LONGEST_BLANK_RUN, end, LONGEST_BLANK_RUN)]
        parts = (text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
        return np.concatenate([self._encoding.encode_to_numpy(part, disallowed_special=()) for part in parts])

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([int(token) for token in ids])

    def token_bytes(self) -> list[int]:
        return [*map(len, sorted(self._ranks, key=self._ranks.__getitem__)), *[0] * len(LLAMA3_SPECIAL_TOKENS)]

    def _own_files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self._text.encode()}

    def _hf_files(self) -> dict[str, bytes]:
        from titan.data.tokenizers.export import from_ranks, hf_files

        converted = from_ranks(self._ranks, LLAMA3_PATTERN, LLAMA3_SPECIAL_TOKENS)
        return hf_files(converted, self.bos_id, self.eos_id, self.encode)

    def converted(self, settings: Settings) -> "tokenizers.Tokenizer":
        """Converts the ranks for a folder that has `settings`. Its added tokens replace Llama 3's special tokens."""
        from titan.data.tokenizers.export import from_ranks

        added = added_tokens_by_id(settings)
        added_ids = range(len(self._ranks), max(added, default=-1) + 1)
        special = [added.get(token_id, f"<|reserved_token_{token_id}|>") for token_id in added_ids]
        return from_ranks(self._ranks, LLAMA3_PATTERN, special or LLAMA3_SPECIAL_TOKENS)


class JsonTokenizer(Tokenizer):
    """Runs a tokenizer.json as it is. `settings` name its BOS and EOS, and are saved with it."""

    def __init__(self, text: str, settings: Settings, path: Path, name: str) -> None:
        """`text` is the tokenizer.json. `path` is the file that it was read or converted from, for errors."""
        self._tokenizer, self._settings = parse_tokenizer_json(text, path), settings
        bos_id, eos_id = self._marker("bos_token", path), self._marker("eos_token", path)
        if eos_id is None:
            raise InputError(
                f"{path} has no known end-of-text token to put between documents; name one in a "
                'tokenizer_config.json beside it, as {"eos_token": "..."}'
            )
        _configure_for_documents(self._tokenizer, settings)
        self._text, self.name, self.bos_id, self.eos_id = text, name, bos_id, eos_id
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        description = json.loads(text)
        if self._tokenizer.encode_special_tokens:
            self.fingerprint = fingerprint_of(description, bos_id, eos_id, "split")
        else:
            self.fingerprint = fingerprint_of(description, bos_id, eos_id)
        kinds = [(description.get(part) or {}).get("type") for part in ("model", "pre_tokenizer")]
        self.is_word_level = kinds == ["WordLevel", "WhitespaceSplit"]
        unknown = description["model"].get("unk_token")
        self.unknown_id = self._tokenizer.token_to_id(unknown) if unknown else description["model"].get("unk_id")

    def _marker(self, role: str, path: Path) -> int | None:
        """Returns the id of BOS or EOS: the token that the settings name, or else one with a usual name."""
        if role not in self._settings:
            ids = map(self._tokenizer.token_to_id, USUAL_MARKERS[role])
            return next((found for found in ids if found is not None), None)
        if not (token := self._settings[role]):
            return None
        if (found := self._tokenizer.token_to_id(token_text(token))) is None:
            raise InputError(f"{role} {token!r} is not in {path}; correct the tokenizer_config.json beside it")
        return int(found)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=False)

    def token_bytes(self) -> list[int]:
        tokenizer, sizes = self._tokenizer, [0] * self.vocab_size
        separator_bytes = 1 if self.is_word_level else 0  # the space after a word
        by_bytes = "ByteLevel" in repr(
            (tokenizer.pre_tokenizer, tokenizer.decoder)
        )  # Each character of a token is one byte.
        for token, token_id in tokenizer.get_vocab(with_added_tokens=False).items():
            sizes[token_id] = len(token) if by_bytes else _piece_bytes(token) + separator_bytes
        for token_id, added in tokenizer.get_added_tokens_decoder().items():
            sizes[token_id] = 0 if added.special else len(added.content.encode())
        return [0 if token_id in (*self.markers, self.unknown_id) else size for token_id, size in enumerate(sizes)]

    def _own_files(self) -> dict[str, bytes]:
        settings = self._settings | {
            # A model's own tokenizer class may rebuild the pipeline; the generic one runs the file as it is.
            "tokenizer_class": GENERIC_CLASS,
            "bos_token": None if self.bos_id is None else self._tokenizer.id_to_token(self.bos_id),
            "eos_token": self._tokenizer.id_to_token(self.eos_id),
        }
        settings.pop("auto_map", None)  # it names code that does not travel with these files
        return {"tokenizer.json": self._text.encode(), "tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def parse_tokenizer_json(text: str, path: Path) -> "tokenizers.Tokenizer":
    """Parses the text of a tokenizer.json. Errors name `path`."""
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises a bare Exception.
        read_json_object(path)  # For invalid JSON, this raises a more precise error.
        raise InputError(f"{path} is not a tokenizer.json: {error}; correct model.tokenizer_path") from None


def _piece_bytes(piece: str) -> int:
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("\u2581", " ").encode())


def _configure_for_documents(tokenizer: Any, settings: Settings) -> None:
    # The file may turn these on, but documents must be neither truncated nor padded.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(settings.get(SPLITS_SPECIAL_TOKENS))
