"""A fingerprint of a model's weights that does not depend on their files, their sharding or the device.

It is a weighted sum of the values' bits, modulo 2**64. So each rank sums its own pieces, where they lie. It tells two
models apart, but is no defence against a forged one.
"""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from titan.checkpoint.tensors import Piece
from titan.runtime.agreement import SINGLE_RANK, Ranks
from titan.runtime.progress import note_progress

_BITS = {"bfloat16": torch.int16, "float32": torch.int32}
_VALUES_AT_ONCE = 2**22


class Fingerprint:
    """Weights that are held in bfloat16 have only that type's fingerprint, and those in float32 have both."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._kinds = ["bfloat16"] if dtype == torch.bfloat16 else list(_BITS)
        self._sums: set[tuple[str, str, tuple[int, ...], int]] = set()

    def add(self, pieces: Mapping[str, Piece]) -> None:
        for name, piece in pieces.items():
            if piece.values.numel():
                self._sums |= {(kind, name, piece.corner, _sum_of(name, piece, kind)) for kind in self._kinds}
                note_progress()

    def result(self, ranks: Ranks = SINGLE_RANK) -> dict[str, str]:
        """Returns the fingerprint for each type. A piece that several ranks hold counts once, if their copies agree."""
        sums = set().union(*ranks.gather(self._sums))
        return {kind: f"{sum(one[-1] for one in sums if one[0] == kind) % 2**64:016x}" for kind in self._kinds}


def _sum_of(name: str, piece: Piece, kind: str) -> int:
    values = piece.values.detach().reshape(len(piece.values), -1)
    first_row, first_column = (*piece.corner, 0)[:2]
    row_weights = _weights(f"rows of {name}", first_row, len(values)).to(values.device)
    column_weights = _weights(f"columns of {name}", first_column, values.shape[1]).to(values.device)
    row_sums = [
        rows.to(getattr(torch, kind)).view(_BITS[kind]).long().mul_(column_weights).sum(1)
        for rows in values.split(max(_VALUES_AT_ONCE // values.shape[1], 1))
    ]
    return int((torch.cat(row_sums) * row_weights).sum())


def _weights(key: str, first: int, count: int) -> Tensor:
    """Returns an odd, random-looking number for each index. Changing them changes every stored fingerprint."""
    x = torch.arange(first, first + count) + xxhash.xxh3_64_intdigest(key.encode()) // 4
    for _ in range(3):
        x = (x ^ (x >> 31)) * 0x2545F4914F6CDD1D
    return x | 1
