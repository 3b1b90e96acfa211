"""Dropout that drops the same values in every parallel layout, and again when activations are recomputed.

No random generator is involved. Each token of a step has a seed, and a hash of that seed, the layer, the projection and
the channel decides about each value.
"""

import zlib
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from titan.batch import Batch

_BITS = 2**32 - 1
_Integers = TypeVar("_Integers", int, Tensor)


def _hash(x: _Integers) -> _Integers:
    """Scrambles 32-bit numbers, one to one. A tensor is int64, so that no product overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _BITS
    return x ^ (x >> 15)


def with_dropout_seeds(batch: Batch, seed: int, step: int, first_row: int) -> Batch:
    """Gives each token its seed. `batch` holds the rows of the step's global batch from `first_row` on."""
    rows, seq_len = batch.tokens.shape
    places = torch.arange(first_row * seq_len, (first_row + rows) * seq_len).view(rows, seq_len)
    return replace(batch, dropout_seeds=_hash(_hash(places & _BITS) ^ zlib.crc32(f"{seed}:{step}".encode())))


def seeds_of_layer(seeds: Tensor, layer: int) -> Tensor:
    """Returns other seeds for each layer. The layers then need no number of their own, and share one compiled graph."""
    return seeds.flatten() ^ _hash(layer + 1)


class SeededDropout(nn.Module):
    def __init__(self, probability: float, name: str) -> None:
        """`name` tells this dropout from the others of its layer."""
        super().__init__()
        self.probability, self.key = probability, zlib.crc32(name.encode())
        # Under tensor parallelism, the input may be this rank's slice of the tokens, or of the channels.
        self.token_slice, self.first_channel = 0, 0

    def forward(self, x: Tensor, seeds: Tensor) -> Tensor:
        """Takes [tokens, channels], and the seeds of the tokens of all tensor-parallel ranks."""
        # When compiled, recomputing the mask is one fused kernel. Saving it would cost each adapter a copy of `x`.
        if torch.compiler.is_compiling():
            return checkpoint(self._drop, x, seeds, use_reentrant=False)
        return self._drop(x, seeds)

    def _drop(self, x: Tensor, seeds: Tensor) -> Tensor:
        if len(seeds) > len(x):
            seeds = seeds.view(-1, len(x))[self.token_slice]
        channels = torch.arange(self.first_channel, self.first_channel + x.shape[1], device=x.device)
        bits = _hash(_hash(seeds ^ self.key)[:, None] ^ _hash(channels))
        return torch.where(bits >= round(self.probability * 2**32), x / (1 - self.probability), 0)
