"""Seeded permutations that need no table, so that any rank can compute any position of an epoch."""

import functools
import hashlib
from typing import TypeVar

import numpy as np

_Index = TypeVar("_Index", int, np.ndarray)


def shuffled_index(index: int, size: int, key: str) -> int:
    """Returns where the permutation of range(size) that `key` selects sends `index`."""
    half = _half_bits(size)
    while (index := _permuted(index, half, key)) >= size:
        pass
    return index


def shuffled_order(size: int, key: str) -> np.ndarray:
    """Returns `shuffled_index` for all of range(size) at once."""
    half = _half_bits(size)
    table = _permuted(np.arange(4**half, dtype=np.uint64), half, key).astype(np.int64)
    order = table[:size].copy()
    while (outside := order >= size).any():
        order[outside] = table[order[outside]]
    return order


def _half_bits(size: int) -> int:
    return max(((size - 1).bit_length() + 1) // 2, 2)


def _permuted(index: _Index, half: int, key: str) -> _Index:
    """Permutes range(4**half) with a Feistel network.

    Callers repeat it until the result is in range (cycle walking).
    """
    mask = (1 << half) - 1
    left, right = index >> half, index & mask
    for round_key in _round_keys(key):
        mixed = ((right + round_key) * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
        mixed = ((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9) >> 32
        left, right = right, left ^ (mixed & mask)
    return (left << half) | right


@functools.lru_cache(maxsize=64)
def _round_keys(key: str) -> tuple[int, ...]:
    digest = hashlib.sha512(key.encode()).digest()
    return tuple(int.from_bytes(digest[start : start + 8]) for start in range(0, 48, 8))
