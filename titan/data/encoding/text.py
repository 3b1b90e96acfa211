"""Encodes documents for pre-training: each becomes BOS, its token ids, and EOS."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from titan.data.encoding.encoded import DOCUMENT_ENTRY, EncodedRecords, new_text_hash
from titan.data.encoding.parallel import in_parallel
from titan.data.records.record_file import Passage
from titan.data.tokenizers.tokenizer import Tokenizer


def encode_text(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[EncodedRecords]:
    """Tokenizes the passages on all cores, and yields the results in order. Blank documents are skipped and counted."""
    offset, text_hash = 0, new_text_hash()
    for batch, (kept, ids, lengths) in in_parallel(passages, partial(_encode_batch, tokenizer=tokenizer)):
        entries, text_size = [], 0
        for passage, length in zip(kept, lengths, strict=True):
            text_bytes = passage.text.encode()
            text_hash.update(text_bytes)
            text_size += len(text_bytes)
            offset += length
            if passage.ends:
                entries.append((offset, text_hash.intdigest()))
                text_hash.reset()
        yield EncodedRecords(ids, np.array(entries, DOCUMENT_ENTRY), len(batch) - len(kept), text_size)


def _encode_batch(batch: list[Passage], tokenizer: Tokenizer) -> tuple[list[Passage], np.ndarray, list[int]]:
    kept = [passage for passage in batch if not _is_blank_document(passage)]
    return kept, *encode_passages(kept, tokenizer)


def _is_blank_document(passage: Passage) -> bool:
    return passage.starts and passage.ends and not passage.text.strip()


def encode_passages(passages: Sequence[Passage], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
    """Returns the ids of all passages, joined, and the number of ids of each.

    A document that already starts with BOS or ends with EOS does not get a second one.
    """
    bos = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], np.uint32)
    eos = np.array([tokenizer.eos_id], np.uint32)
    eos_text = tokenizer.plain_text_markers[1] or tokenizer.decode([tokenizer.eos_id])
    pairs = [(passage, _without_markers(passage, tokenizer, eos_text)) for passage in passages]
    first_passage_ids = iter(tokenizer.encode_batch([body.text for passage, body in pairs if passage.starts]))
    parts, lengths = [np.empty(0, np.uint32)], []
    for passage, body in pairs:
        ids = next(first_passage_ids) if passage.starts else _encode_continuation(body.text, tokenizer)
        has_bos = len(ids) and ids[0] == tokenizer.bos_id
        # A word vocabulary encodes a line break as EOS. That does not replace the EOS at the end of the document.
        has_eos = len(ids) and ids[-1] == tokenizer.eos_id and body.text.endswith(eos_text)
        with_markers = [ids]
        if passage.starts and (tokenizer.adds_bos or body.had_bos) and not has_bos:
            with_markers.insert(0, bos)
        if passage.ends and (tokenizer.adds_eos or body.had_eos) and not has_eos:
            with_markers.append(eos)
        parts += with_markers
        lengths.append(sum(map(len, with_markers)))
    return np.concatenate(parts), lengths


class _Body(NamedTuple):
    text: str
    had_bos: bool
    had_eos: bool


def _without_markers(passage: Passage, tokenizer: Tokenizer, eos_text: str) -> _Body:
    """Removes white space after a final EOS, and any BOS or EOS that the tokenizer would encode as plain text."""
    text = passage.text
    plain_bos, plain_eos = tokenizer.plain_text_markers
    if passage.ends and text.rstrip().endswith(eos_text):
        text = text.rstrip()
    had_bos = bool(passage.starts and plain_bos and text.startswith(plain_bos))
    if had_bos:
        text = text.removeprefix(plain_bos)
    had_eos = bool(passage.ends and plain_eos and text.endswith(plain_eos))
    if had_eos:
        text = text.removesuffix(plain_eos)
    return _Body(text, had_bos, had_eos)


def _encode_continuation(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """Encodes text from the middle of a document.

    Some tokenizers put a space before the first word of a text. Encoding it after an "a" avoids that.
    """
    if not tokenizer.is_word_level:  # There, "a" joined to the first word could be the same unknown id as "a" alone.
        prefix, with_prefix = tokenizer.encode_batch(["a", "a" + text])
        if np.array_equal(with_prefix[: len(prefix)], prefix):
            return with_prefix[len(prefix) :]
    return tokenizer.encode_batch([text])[0]
