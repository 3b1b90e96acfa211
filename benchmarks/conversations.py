"""Generates seeded conversations of mixed length from the builtin text, for the SFT benchmarks."""

import json
import math
import os
import random
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from titan.data.records.builtin import builtin_documents
from titan.data.tokenizers.load import load_tokenizer

TEMPLATE = Path(os.path.relpath(Path(__file__).parent / "configs/chatml.jinja"))
MEDIAN_TOKENS, LOG_DEVIATION = 250, 0.8
SHORTEST = 32
MAX_EXCHANGES = 4
MARKER_TOKENS = 11  # the tokens that ChatML adds to a question and its answer


def conversations(tokenizer_path: str, longest: int, seed: int = 0) -> Iterator[list[dict[str, str]]]:
    """Yields conversations without end. Lengths are log-normal and below `longest`, so that no trainer drops one."""
    tokenizer, draw = load_tokenizer(tokenizer_path), random.Random(seed)
    # ASCII can be cut between any two tokens.
    ids = [token_id for text in builtin_documents("train") for token_id in tokenizer.encode(_ascii(text))]
    while True:
        length = round(draw.lognormvariate(math.log(MEDIAN_TOKENS), LOG_DEVIATION))
        if not SHORTEST <= length <= longest - SHORTEST:  # a piece can take a few more tokens than it did in its text
            continue
        exchanges = draw.randint(1, min(MAX_EXCHANGES, length // SHORTEST))
        length -= MARKER_TOKENS * exchanges
        start = draw.randrange(len(ids) - length)
        cuts = [start, *sorted(draw.sample(range(start + 1, start + length), 2 * exchanges - 1)), start + length]
        yield [
            {"role": "assistant" if turn % 2 else "user", "content": tokenizer.decode(ids[begin:end]).strip() or "."}
            for turn, (begin, end) in enumerate(pairwise(cuts))
        ]


def write_conversations(path: Path, count: int, tokenizer_path: str, longest: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for messages in islice(conversations(tokenizer_path, longest), count):
            print(json.dumps({"messages": messages}), file=file)


def _ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()
