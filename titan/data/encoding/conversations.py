"""Encodes conversations for SFT: renders each with the chat template, then tokenizes it and computes its loss mask."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from titan.data.encoding.encoded import CONVERSATION_ENTRY, EncodedRecords
from titan.data.encoding.parallel import in_parallel
from titan.data.records.columns import BadRecord
from titan.data.records.record_file import Record
from titan.data.sft.loss_mask import ChatEncoder, RenderedSample
from titan.data.sft.templates import Templates
from titan.data.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Stands for a conversation without an answer to train on. It gets no labels, and so is counted as an empty record.
_NO_SAMPLE = RenderedSample("", [], 0)


def encode_conversations(
    conversations: Iterable[Record], source_name: str, tokenizer: Tokenizer, templates: Templates
) -> Iterator[EncodedRecords]:
    """Tokenizes the conversations on all cores, and yields the results in order."""
    encoder = ChatEncoder(tokenizer, templates)
    offset = 0
    for batch, results in in_parallel(_rendered(conversations, source_name, encoder), encoder.encode):
        kept, entries = [], []
        for sample, encoded in zip(batch, results, strict=True):
            labels = int(encoded.loss_mask.sum())
            if labels:
                offset += len(encoded.ids)
                kept.append(encoded)
                entries.append((offset, sample.hash, labels))
        yield EncodedRecords(
            ids=np.concatenate([np.empty(0, np.uint32), *(encoded.ids for encoded in kept)]),
            documents=np.array(entries, CONVERSATION_ENTRY),
            empty_records=len(batch) - len(kept),
            text_size=sum(len(sample.text) for sample in batch),
            loss_mask=np.concatenate([np.empty(0, np.bool_), *(encoded.loss_mask for encoded in kept)]),
            stop_ids=[stop_id for encoded in kept for stop_id in encoded.stop_ids],
            end_marker=encoder.end_marker,
        )


def _rendered(conversations: Iterable[Record], source_name: str, encoder: ChatEncoder) -> Iterator[RenderedSample]:
    split_conversations = 0
    for conversation, location in conversations:
        try:
            samples = encoder.render(conversation)
        except BadRecord as problem:
            raise problem.at(location) from None
        if len(samples) > 1:
            split_conversations += 1
        yield from samples or [_NO_SAMPLE]
    if split_conversations:
        log.info(
            f"{source_name}: the chat template rewrites earlier turns, so {split_conversations:,} conversations are "
            "split into several samples, in which each answer has the same context as at inference"
        )
