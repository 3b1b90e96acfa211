"""Reads a tiktoken file, and supplies what such a file lacks: the split pattern and the special tokens."""

import base64
from collections.abc import Callable
from pathlib import Path

from titan.spec.errors import InputError
from titan.spec.files import read_text

# A tiktoken file holds only ranks. The split pattern and the special tokens are those of Llama 3.1.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
LLAMA3_RANKS = 128_000
_MIN_RANKS_TO_CHECK = 10_000  # Smaller files are toys, whose tokens are often made up by hand.
LLAMA3_SPECIAL_TOKENS = (
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|reserved_special_token_2|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
    *(f"<|reserved_special_token_{n}|>" for n in range(3, 248)),
)


def read_ranks(path: Path) -> dict[bytes, int]:
    """Returns the id (the merge rank) of each token."""
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise InputError(f"{path}, line {number}: not a base64 token and its rank; download it again") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(f"{path} lacks some ranks or some of the 256 bytes; download it again")
    return ranks


def check_split_pattern(path: Path, ranks: dict[bytes, int], encode: Callable[[str], list[int]]) -> None:
    """Refuses a vocabulary that was trained with another split pattern than Llama 3's.

    That shows in its own tokens: Llama 3's pattern would cut many of them in two.
    """
    if len(ranks) == LLAMA3_RANKS or len(ranks) < _MIN_RANKS_TO_CHECK:
        return
    texts = {rank: token.decode(errors="replace") for token, rank in ranks.items()}
    whole = {rank: text for rank, text in texts.items() if text.strip() and "\ufffd" not in text}
    cut = [text for rank, text in whole.items() if encode(text) != [rank]]
    if len(cut) > len(ranks) // 1000:
        raise InputError(
            f"{path} does not say how to split text, and Llama 3's pattern, which titan uses, would never give "
            f"{len(cut):,} of its tokens, such as {cut[0]!r:.40}; give a tokenizer.json from its makers"
        )
