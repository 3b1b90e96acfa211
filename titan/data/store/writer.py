"""Writes a prepared folder, of text or of conversations: the ids, an index, the tokenizer and a manifest."""

import hashlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np
from tqdm import tqdm

from titan.data.encoding.encoded import EncodedRecords
from titan.data.sft.templates import Templates
from titan.data.store.manifest import (
    CHAT_FORMAT_VERSION,
    DOCUMENTS_FILE,
    FORMAT_VERSION,
    LOSS_MASK_FILE,
    READER_VERSION,
    TOKENIZER_FOLDER,
    TOKENS_FILE,
    ChatFacts,
    TokenManifest,
)
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.errors import InputError

log = logging.getLogger(__name__)


def write_prepared(
    folder: Path,
    source_name: str,
    encoded: Iterable[EncodedRecords],
    tokenizer: Tokenizer,
    templates: Templates | None = None,
    size_bytes: int | None = None,
) -> None:
    """Fills the empty `folder`. Only conversations have `templates`. `size_bytes` is for the progress bar."""
    dtype: Literal["<u2", "<u4"] = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    totals = _Totals()
    token_file = HashedFile(folder / TOKENS_FILE)
    index_file = HashedFile(folder / DOCUMENTS_FILE)
    mask_file = HashedFile(folder / LOSS_MASK_FILE)
    log.info("Tokenizing %s", source_name)
    with _progress_bar(size_bytes) as bar, token_file, index_file, mask_file if templates else nullcontext():
        for records in encoded:
            token_file.write(records.ids.astype(dtype, copy=False))
            index_file.write(records.documents)
            if records.loss_mask is not None:
                mask_file.write(records.loss_mask)
            totals.add(records, tokenizer)
            bar.update(records.text_size)
        bar.total = bar.n
    if not totals.documents:
        raise _empty_source_error(source_name, is_chat=templates is not None)

    tokenizer.save(folder / TOKENIZER_FOLDER)
    chat = None
    if templates:
        templates.save(folder / TOKENIZER_FOLDER)
        chat = ChatFacts(
            trained_tokens=totals.labels,
            trained_sha256=mask_file.sha256,
            end_marker=totals.end_marker,
            stop_ids=[stop_id for stop_id, _ in totals.stop_ids.most_common()],
        )
    TokenManifest(
        format_version=CHAT_FORMAT_VERSION if chat else FORMAT_VERSION,
        source=source_name,
        dtype=dtype,
        tokens=totals.tokens,
        documents=totals.documents,
        empty_documents=totals.empty_records,
        unknown_tokens=totals.unknown_tokens,
        sha256=token_file.sha256,
        tokenizer_name=tokenizer.name,
        tokenizer_fingerprint=tokenizer.fingerprint,
        documents_sha256=index_file.sha256,
        adds_bos=tokenizer.adds_bos,
        adds_eos=tokenizer.adds_eos,
        reader_version=READER_VERSION,
        doubled_markers=0,
        chat=chat,
    ).write(folder)


@dataclass
class _Totals:
    """What the manifest says about all records together."""

    tokens: int = 0
    documents: int = 0
    empty_records: int = 0
    unknown_tokens: int = 0
    labels: int = 0
    stop_ids: Counter[int] = field(default_factory=Counter)
    end_marker: str = ""

    def add(self, records: EncodedRecords, tokenizer: Tokenizer) -> None:
        self.tokens += len(records.ids)
        self.documents += len(records.documents)
        self.empty_records += records.empty_records
        # Some tokenizers, such as GPT-2's, use one id for BOS, EOS and the unknown token.
        if tokenizer.unknown_id not in (None, *tokenizer.markers):
            self.unknown_tokens += int(np.count_nonzero(records.ids == tokenizer.unknown_id))
        if records.loss_mask is not None:
            self.labels += int(records.loss_mask.sum())
            self.stop_ids.update(records.stop_ids)
            self.end_marker = records.end_marker


def _empty_source_error(source_name: str, is_chat: bool) -> InputError:
    if is_chat:
        return InputError(
            f"{source_name} holds no conversation with an answer to train; give records that have an assistant turn, "
            "and do not mark all of those as untrained"
        )
    return InputError(f"{source_name} holds no text; give data that is not empty")


def _progress_bar(size_bytes: int | None) -> tqdm:
    # A log file gets a line now and then, not ten a second.
    pause_s = 0.2 if sys.stderr.isatty() else 30
    return tqdm(total=size_bytes, unit="B", unit_scale=True, mininterval=pause_s, maxinterval=pause_s, delay=pause_s)


class HashedFile:
    """Writes arrays to a file and hashes them on the way. The end of its `with` block syncs the file to disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._digest = path, hashlib.sha256()

    def __enter__(self) -> Self:
        self._file = self._path.open("wb")
        return self

    def write(self, values: np.ndarray) -> None:
        data = values.tobytes()
        self._file.write(data)
        self._digest.update(data)

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()
