"""Tokenizes a long text in overlapping windows, because `tokenizers` needs over 100 bytes of memory per character."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from titan.runtime.progress import note_progress

WINDOW_CHARACTERS = 1 << 17
_OVERLAP = 2048


class TokenSpans(NamedTuple):
    """Token ids, each with the range of characters that it comes from."""

    ids: np.ndarray
    starts: np.ndarray  # in characters
    ends: np.ndarray

    @classmethod
    def of(cls, encoding: Any, offset: int = 0) -> "TokenSpans":
        edges = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding)) + offset
        return cls(np.array(encoding.ids, np.uint32), edges[0::2], edges[1::2])

    def between(self, start: int, end: int) -> "TokenSpans":
        """Returns the tokens that start at or after character `start`, and before `end`."""
        first, stop = np.searchsorted(self.starts, [start, end])
        return TokenSpans(*(values[first:stop] for values in self))


def tokens_of_long_text(tokenizer: Any, text: str) -> TokenSpans:
    """Returns the same tokens as encoding the whole text at once.

    Tokens at the edge of a window may be wrong, so two windows are joined only where they agree.
    """

    def window(start: int, end: int) -> TokenSpans:
        note_progress()
        return TokenSpans.of(tokenizer.encode_batch([text[start:end]], add_special_tokens=False)[0], start)

    parts: list[TokenSpans] = []
    start, taken, end = 0, 0, WINDOW_CHARACTERS
    current = window(start, end)
    while end < len(text):
        overlap = current.between(end - _OVERLAP, end)
        next_start = int(overlap.starts[0]) if len(overlap.ids) else end
        following = window(next_start, next_start + WINDOW_CHARACTERS)
        middle = end - 3 * _OVERLAP // 4, end - _OVERLAP // 4
        ours, theirs = current.between(*middle), following.between(*middle)
        if len(ours.ids) and all(map(np.array_equal, ours, theirs)):
            parts.append(current.between(taken, middle[0]))
            current, start, taken, end = following, next_start, middle[0], next_start + WINDOW_CHARACTERS
        else:
            end += end - start
            current = window(start, end)
    parts.append(current.between(taken, len(text) + 1))
    return TokenSpans(*map(np.concatenate, zip(*parts, strict=True)))
