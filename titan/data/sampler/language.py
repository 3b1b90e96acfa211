"""`synthetic_language`: endless text in an invented language, which a small model can learn in seconds.

A passage has a topic. Half of its words are common to all topics, and half are the topic's own. Words have Zipf's
frequencies, and each is spelt with 2 to 4 tokens. So a model must attend to the last few tokens to finish a word, and
to the whole passage to know the topic; and it meets ever rarer words, so its loss falls smoothly.

Every choice comes from a hash in integer arithmetic, not from a library's random generator. So the text is the same
with any Python and NumPy. Changing anything here needs a new `VERSION`, and new reference points for `converge_small`.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.rows import Sampler

VERSION = 1
VOCAB_SIZE = 256
PASSAGE_TOKENS = 64
TOPICS = 8
WORDS = 256  # of each topic, and as many common ones
SHORTEST_WORD, LONGEST_WORD = 2, 4

_LEXICON, _TRAINING, _VALIDATION = range(3)  # three separate series of random numbers
_VALIDATION_PASSAGES = 64  # in one piece


def _mix(x: np.ndarray) -> np.ndarray:
    """Applies the output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _random(keys: tuple[int, ...], rows: int, columns: int) -> np.ndarray:
    """Returns a table of random numbers below 2**63, which depend only on `keys` and on their place in the table."""
    gamma, state = np.uint64(0x9E3779B97F4A7C15), np.zeros(1, np.uint64)
    for key in keys:
        state = _mix(state + gamma + np.uint64(key))
    numbers = _mix(state + gamma * np.arange(1, rows * columns + 1, dtype=np.uint64))
    return (numbers >> np.uint64(1)).astype(np.int64).reshape(rows, columns)


class SyntheticLanguage:
    """Training rows depend on the seed. The language and the validation text are the same for every seed."""

    def __init__(self) -> None:
        numbers = _random((_LEXICON,), (1 + TOPICS) * WORDS, 1 + LONGEST_WORD)
        lengths = SHORTEST_WORD + numbers[:, :1] % (LONGEST_WORD - SHORTEST_WORD + 1)
        # One row for each word: the common ones, and then each topic's. -1 pads a short word.
        self.spellings = np.where(np.arange(LONGEST_WORD) < lengths, numbers[:, 1:] % VOCAB_SIZE, -1)
        self._cumulative_weights = np.cumsum(2**32 // np.arange(1, WORDS + 1, dtype=np.int64))

    def passages(self, keys: tuple[int, ...], count: int) -> np.ndarray:
        """Returns the tokens of `count` passages. Each is cut off at PASSAGE_TOKENS, which may be within a word."""
        numbers = _random(keys, count, 1 + PASSAGE_TOKENS // SHORTEST_WORD)
        topic, choices = 1 + numbers[:, :1] % TOPICS, numbers[:, 1:]
        is_of_topic, draw = choices % 2, choices // 2 % self._cumulative_weights[-1]
        words = is_of_topic * topic * WORDS + np.searchsorted(self._cumulative_weights, draw, side="right")
        tokens = self.spellings[words].reshape(count, -1)
        is_token = tokens >= 0
        return tokens[is_token & (is_token.cumsum(1) <= PASSAGE_TOKENS)]

    def sampler(self, seq_len: int, seed: int, peers: Peers = SINGLE_RANK) -> Sampler:
        return _LanguageSampler(self, seq_len, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        return (self.passages((_VALIDATION, piece), _VALIDATION_PASSAGES) for piece in itertools.count())


class _LanguageSampler(Sampler):
    def __init__(self, language: SyntheticLanguage, seq_len: int, seed: int) -> None:
        self._language, self._length, self._seed = language, seq_len + 1, seed

    def row(self, index: int) -> np.ndarray:
        count = -(-self._length // PASSAGE_TOKENS)
        return self._language.passages((_TRAINING, self._seed, index), count)[: self._length]
