"""Measures how much validation text is in the training tokens, where no index of documents can show it."""

from collections import Counter, defaultdict

import numpy as np

from titan.data.sampler.stored import StoredTokens
from titan.data.store.token_files import CHUNK_TOKENS
from titan.runtime.progress import note_progress

SAMPLES, SAMPLE_TOKENS, LEAST_SAMPLE_TOKENS = 256, 128, 16
SEARCHED_TOKENS = 1 << 31  # Only this much of the training data is searched.
_KEY_BITS = 24


def overlap_fraction(training: StoredTokens, validation: StoredTokens) -> float:
    """Returns the share of evenly spaced passages of `validation` that occur in `training`, token for token.

    A passage that occurs twice in `validation` itself is probably a preamble or a licence, and is ignored.
    """
    samples = _samples(validation)
    repeats = _count(samples, validation, 2)
    samples = [sample for sample in samples if repeats[sample.tobytes()] < 2]
    found = _count(samples, training, 1)
    return sum(found[sample.tobytes()] for sample in samples) / max(len(samples), 1)


def _count(samples: list[np.ndarray], tokens: StoredTokens, limit: int) -> Counter[bytes]:
    """Counts how often each sample occurs in `tokens`, up to `limit` times."""
    counts = Counter[bytes]()
    if not samples:
        return counts
    length = len(samples[0])
    wanted: dict[int, set[bytes]] = defaultdict(set)
    for sample in samples:
        wanted[int(_keys(sample)[0])].add(sample.tobytes())
    is_wanted = np.zeros(1 << _KEY_BITS, np.bool_)
    is_wanted[list(wanted)] = True
    for start in range(0, min(tokens.count - length + 1, SEARCHED_TOKENS), CHUNK_TOKENS):
        chunk = tokens.read(start, min(CHUNK_TOKENS + length - 1, tokens.count - start)).astype(np.uint32)
        keys = _keys(chunk)[: len(chunk) - length + 1]
        for offset in np.flatnonzero(is_wanted[keys]).tolist():
            passage, key = chunk[offset : offset + length].tobytes(), int(keys[offset])
            if passage in wanted[key]:
                counts[passage] += 1
                if counts[passage] == limit:
                    wanted[key].remove(passage)
                    is_wanted[key] = bool(wanted[key])
        note_progress()
    return counts


def _samples(validation: StoredTokens) -> list[np.ndarray]:
    """Returns evenly spaced passages. It skips the first BOS, the last EOS, and repetitive passages such as padding."""
    length = min(SAMPLE_TOKENS, (validation.count - 2) // 2)
    if length < LEAST_SAMPLE_TOKENS:
        return []
    starts = np.unique(np.linspace(1, validation.count - 1 - length, SAMPLES).astype(np.int64))
    samples = [validation.read(start, length).astype(np.uint32) for start in starts.tolist()]
    return [sample for sample in samples if 2 * len(np.unique(_keys(sample))) > length]


def _keys(ids: np.ndarray) -> np.ndarray:
    """Returns a hash of the 8 tokens from each offset on. Each round doubles the number of tokens that it covers."""
    for width, factor in ((1, 0x9E3779B1), (2, 0x85EBCA6B), (4, 0xC2B2AE35)):
        ids = ids[:-width] * np.uint32(factor) + ids[width:]
    return (ids * np.uint32(0x27D4EB2F)) >> np.uint32(32 - _KEY_BITS)
