"""The output of the encoding stage. It has the same form for text and for conversations, so one writer stores both."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

# The index entry of a document: the offset after its last token, and the hash of its text.
DOCUMENT_ENTRY = np.dtype([("end", "<u8"), ("hash", "<u8")])
# The entry of a conversation also counts the tokens whose loss mask is true.
CONVERSATION_ENTRY = np.dtype([*DOCUMENT_ENTRY.descr, ("trained", "<u4")])
new_text_hash = xxhash.xxh3_64


class EncodedRecords(NamedTuple):
    """Some consecutive records as token ids. A very long document may go on in the next `EncodedRecords`."""

    ids: np.ndarray
    documents: np.ndarray  # an index entry for each record that ends here; offsets count from the source's start
    empty_records: int  # skipped, because they have no text or no answer to train on
    text_size: int  # for the progress bar
    # Only for SFT:
    loss_mask: np.ndarray | None = None  # for each id, whether it is a label
    stop_ids: Sequence[int] = ()  # the special token that ends each answer
    end_marker: str = ""  # what the chat template writes after an answer
