"""Previews SFT data for `titan prepare --show`: conversations as the model sees them, with the loss mask marked."""

import itertools
import unicodedata
from typing import Any

import numpy as np

from titan.data.store.prepared import PreparedChat
from titan.data.tokenizers.tokenizer import Tokenizer

# The brackets around text that counts in the loss.
OPEN, CLOSE = "\u27e6", "\u27e7"


def first_conversations(prepared: PreparedChat, tokenizer: Tokenizer, count: int) -> list[dict[str, Any]]:
    """Returns the first `count` conversations as JSON values: the ids, the loss mask, and the text in parts."""
    decoder, _ = tokenizer.as_exported()
    all_ids = prepared.token_file.mapped()
    conversations = []
    for start, end in itertools.pairwise([0, *prepared.documents["end"][:count].tolist()]):
        ids, loss_mask = all_ids[start:end].tolist(), prepared.loss_mask[start:end]
        cuts = [0, *(np.flatnonzero(np.diff(loss_mask)) + 1).tolist(), len(ids)]
        parts = [
            {"text": _decode_part(decoder, ids, part_start, part_end), "trained": bool(loss_mask[part_start])}
            for part_start, part_end in itertools.pairwise(cuts)
        ]
        conversations.append({"ids": ids, "trained": loss_mask.tolist(), "parts": parts})
    return conversations


def _decode_part(decoder: Any, ids: list[int], start: int, end: int) -> str:
    """Decodes `ids[start:end]`. It begins a few tokens earlier, since a part alone could lose its first space."""
    context_start = max(start - 8, 0)
    context = decoder.decode(ids[context_start:start], skip_special_tokens=False)
    with_context = decoder.decode(ids[context_start:end], skip_special_tokens=False)
    return str(with_context[len(context) :])


def as_marked_text(conversation: dict[str, Any]) -> str:
    """Returns the text with its labels in brackets. Control characters are escaped, to protect the terminal."""
    text = "".join(
        f"{OPEN}{part['text']}{CLOSE}" if part["trained"] else part["text"] for part in conversation["parts"]
    )
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
