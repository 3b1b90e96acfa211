"""Counts the bytes of text behind a batch's labels.

Bits per byte make the losses of different tokenizers comparable.
"""

import numpy as np

from titan.data.tokenizers.tokenizer import Tokenizer


class ByteCounter:
    """Counts the UTF-8 bytes of labels. Special tokens count as zero bytes."""

    def __init__(self, tokenizer: Tokenizer, start_id: int | None) -> None:
        """`start_id` is the id that comes before the text of each document, if there is one."""
        self._sizes, self._start_id = np.array(tokenizer.token_bytes()), start_id
        # Some tokenizers put a space before a text, which must not be counted.
        self._prefix = max(int(self._sizes[tokenizer.encode("a")].sum()) - 1, 0)

    def count(self, tokens: np.ndarray, labels: np.ndarray) -> int:
        """Returns the bytes of all labels that are not ignored. `tokens` are the inputs that predict them."""
        is_label = labels >= 0
        sizes = self._sizes[labels[is_label]]
        return int(sizes.sum() - self._prefix * np.count_nonzero(sizes[tokens[is_label] == self._start_id]))
