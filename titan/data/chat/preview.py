"""The first conversations of a prepared folder as the model gets them, with what is trained marked."""

import itertools
import unicodedata
from typing import Any

import numpy as np

from titan.data.chat.prepared import PreparedChat
from titan.data.tokenizers.tokenizer import Tokenizer

OPEN, CLOSE = "\u27e6", "\u27e7"


def first_conversations(prepared: PreparedChat, tokenizer: Tokenizer, count: int) -> list[dict[str, Any]]:
    decoder, _ = tokenizer.as_exported()
    shown = []
    for start, end in itertools.pairwise([0, *prepared.index["end"][:count].tolist()]):
        ids, trained = prepared.ids[start:end].tolist(), prepared.trained[start:end]
        cuts = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
        # By itself, a part could lose its first space.
        texts = [decoder.decode(ids[:cut], skip_special_tokens=False) for cut in cuts]
        parts = [
            {"text": after[len(before) :], "trained": bool(trained[cut])}
            for cut, (before, after) in zip(cuts, itertools.pairwise(texts), strict=False)
        ]
        shown.append({"ids": ids, "trained": trained.tolist(), "parts": parts})
    return shown


def as_marked_text(conversation: dict[str, Any]) -> str:
    """Control characters are spelt out, so that a record cannot steer the terminal."""
    text = "".join(
        f"{OPEN}{part['text']}{CLOSE}" if part["trained"] else part["text"] for part in conversation["parts"]
    )
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
