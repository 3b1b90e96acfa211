"""How many bytes of text the labels of a batch stand for, which makes losses of different tokenizers comparable."""

import numpy as np

from titan.data.tokenizers.tokenizer import Tokenizer


class ByteCounter:
    """Special tokens stand for none."""

    def __init__(self, tokenizer: Tokenizer, start_id: int | None) -> None:
        """`start_id` comes before each document's text."""
        self._sizes, self._start_id = np.array(tokenizer.token_bytes()), start_id
        # Some tokenizers put a space before a text, which is no part of it.
        self._prefix = max(int(self._sizes[tokenizer.encode("a")].sum()) - 1, 0)

    def count(self, tokens: np.ndarray, labels: np.ndarray) -> int:
        sizes = self._sizes[labels[real := labels >= 0]]
        return int(sizes.sum() - self._prefix * np.count_nonzero(sizes[tokens[real] == self._start_id]))
