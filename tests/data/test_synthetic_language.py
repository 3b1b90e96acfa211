"""`synthetic_language` is the same text everywhere, and its validation text is not trained on."""

import bisect
import hashlib
from itertools import accumulate, islice

import numpy as np
import pytest

from titan.data.sampler.language import SyntheticLanguage

MASK, GAMMA = 2**64 - 1, 0x9E3779B97F4A7C15


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def numbers(keys, count):
    state = 0
    for key in keys:
        state = mix(state + GAMMA + key & MASK)
    return [mix(state + GAMMA * place & MASK) >> 1 for place in range(1, count + 1)]


def plain_passage(keys):
    """Writes one passage with Python's own integers."""
    lexicon, limits = numbers([0], 9 * 256 * 5), list(accumulate(2**32 // rank for rank in range(1, 257)))
    topic, *choices = numbers(keys, 33)
    tokens = []
    for choice in choices:
        word = bisect.bisect_right(limits, choice // 2 % limits[-1]) + (256 * (1 + topic % 8) if choice % 2 else 0)
        length, *letters = lexicon[5 * word : 5 * word + 5]
        tokens += [letter % 256 for letter in letters[: 2 + length % 3]]
    return tokens[:64]


def test_the_hash_is_splitmix64():
    assert [mix(GAMMA * place & MASK) for place in (1, 2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize(("seed", "row"), [(0, 0), (7, 9599), (2**63 - 1, 2**40)])
def test_a_row_is_what_plain_integers_give(seed, row):
    tokens = SyntheticLanguage().sampler(100, seed).row(row)
    assert len(tokens) == 101 and tokens[:64].tolist() == plain_passage([1, seed, row])


def test_the_text_has_not_changed():
    """If it must change, raise `VERSION` and run scripts/converge_reference.py."""
    language = SyntheticLanguage()
    tokens = np.concatenate([language.sampler(64, 0).row(0), *islice(language.in_order(), 2)])
    assert hashlib.sha256(bytes(tokens.tolist())).hexdigest()[:16] == "bdeca3884e745296"


def test_no_passage_is_in_both_splits_or_in_two_seeds():
    language = SyntheticLanguage()
    rows = [language.sampler(63, seed).row(index) for seed in (0, 1, 2) for index in range(200)]
    rows += [row for piece in islice(language.in_order(), 3) for row in piece.reshape(-1, 64)]
    assert len({row.tobytes() for row in rows}) == len(rows) == 792
