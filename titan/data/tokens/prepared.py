"""A prepared folder: the ids of some text, the tokenizer that gave them, and a manifest."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field
from tqdm import tqdm

from titan.data.cache import content_hash
from titan.data.sources import MANIFEST
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.data.tokens.files import TokenFile
from titan.data.tokens.packing import Passage, pack_in_parallel
from titan.spec.errors import InputError
from titan.spec.files import parse_format, read_json_object, write_atomically

log = logging.getLogger(__name__)

# Raise this when the files change, or when the same text would give other ids.
FORMAT_VERSION = 1
TOKENS_FILE = "tokens.bin"
TOKENIZER_FOLDER = "tokenizer"


class TokenManifest(BaseModel):
    format_version: Annotated[int, Field(ge=1)]
    source: str
    dtype: Literal["<u2", "<u4"]
    tokens: int
    documents: int
    empty_documents: int
    unknown_tokens: int
    sha256: str
    tokenizer_name: str
    tokenizer_fingerprint: str

    def size(self) -> str:
        return f"{self.documents:,} document{'s' * (self.documents != 1)}, {self.tokens:,} tokens"

    def losses(self, tokenizer: Tokenizer) -> list[str]:
        """What did not make it from the text into the ids."""
        found = []
        if self.empty_documents:
            found.append(f"records left out because they hold no text: {self.empty_documents:,}")
        if self.unknown_tokens and tokenizer.of_words:
            found.append(
                f"{self.unknown_tokens:,} of {self.tokens:,} tokens stand for words outside the vocabulary of "
                f"{tokenizer.vocab_size:,}"
            )
        elif self.unknown_tokens:
            found.append(
                f"{self.unknown_tokens:,} of {self.tokens:,} tokens stand for characters that tokenizer "
                f"{self.tokenizer_name} lacks; one with byte fallback would keep them"
            )
        return found


def write_prepared(
    folder: Path, source: str, passages: Iterable[Passage], tokenizer: Tokenizer, size_bytes: int | None = None
) -> None:
    """`size_bytes` is about how much text there is, for the progress bar."""
    dtype: Literal["<u2", "<u4"] = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    digest = hashlib.sha256()
    tokens = documents = empty = unknown = 0

    def with_text() -> Iterable[Passage]:
        nonlocal empty
        for passage in passages:
            if passage.starts and passage.ends and not passage.text.strip():
                empty += 1
            else:
                yield passage

    log.info("Tokenizing %s", source)
    # A log file gets a line now and then, not ten a second.
    pause_s = 0.2 if sys.stderr.isatty() else 30
    bar = tqdm(total=size_bytes, unit="B", unit_scale=True, mininterval=pause_s, maxinterval=pause_s, delay=pause_s)
    with bar, (folder / TOKENS_FILE).open("wb") as file:
        for batch, ids in pack_in_parallel(with_text(), tokenizer):
            data = ids.astype(dtype, copy=False).data
            file.write(data)
            digest.update(data)
            tokens += len(ids)
            documents += sum(passage.starts for passage in batch)
            if tokenizer.unknown_id not in (None, tokenizer.bos_id, tokenizer.eos_id):
                unknown += int(np.count_nonzero(ids == tokenizer.unknown_id))
            bar.update(sum(len(passage.text.encode()) for passage in batch))
        bar.total = bar.n
        file.flush()
        os.fsync(file.fileno())
    if not documents:
        raise InputError(f"{source} holds no text; give data that is not empty")
    tokenizer.save(folder / TOKENIZER_FOLDER)
    manifest = TokenManifest(
        format_version=FORMAT_VERSION,
        source=source,
        dtype=dtype,
        tokens=tokens,
        documents=documents,
        empty_documents=empty,
        unknown_tokens=unknown,
        sha256=digest.hexdigest(),
        tokenizer_name=tokenizer.name,
        tokenizer_fingerprint=tokenizer.fingerprint,
    )
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")


def open_prepared(folder: Path) -> tuple[TokenManifest, TokenFile]:
    remedy = f"delete {folder} and prepare the data again"
    if not (file := folder / MANIFEST).is_file():
        raise InputError(f"{file} is missing; {remedy}")
    manifest = parse_format(TokenManifest, FORMAT_VERSION, read_json_object(file, remedy), file, remedy)
    path = folder / TOKENS_FILE
    if not path.is_file() or content_hash(path) != manifest.sha256:
        raise InputError(f"{path} is missing, cut short or changed; {remedy}")
    return manifest, TokenFile(path, manifest.dtype, 0, path.stat().st_size // np.dtype(manifest.dtype).itemsize)
