"""What the sampler and the trainer both know about labels. It needs no torch, so that `titan prepare` starts fast."""

from typing import NamedTuple

IGNORE_INDEX = -100  # the label of a position that the loss mask leaves out


class TokenCounts(NamedTuple):
    """Counts the tokens of rows that hold padding or a loss mask."""

    document_lengths: list[int]
    loss_tokens: int  # positions that have a label

    @property
    def non_padding_tokens(self) -> int:
        return sum(self.document_lengths)
