"""Reads pre-tokenized data: token ids in a column of Parquet, Arrow or JSON files. Padding is removed."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from titan.data.records.columns import COLUMN_SETTING, LOSS_MASKS, PADDING_MASK, BadRecord, choose_column
from titan.data.records.read import reader_for
from titan.spec.errors import InputError

# Without a padding mask, a file counts as padded if, in its first SAMPLE_ROWS rows, runs of one id at the ends of the
# rows (each at least PADDING_RUN long) make up more than PADDING_SHARE of the tokens.
SAMPLE_ROWS, PADDING_RUN, PADDING_SHARE = 200, 8, 0.05


def id_column(files: Sequence[Path], wanted: str | None) -> str | None:
    """Returns the column to read if it holds token ids, and None if it holds text. The first record decides."""
    for path in files:
        first = reader_for(path).first_columns()
        if first is None:
            continue
        if first.value is None:
            return None
        try:
            column = choose_column(first.value, wanted)
        except BadRecord as problem:
            raise problem.at(first.location) from None
        return column if first.value[column] == "ids" else None
    return None


def read_id_rows(path: Path, column: str, is_confirmed: bool) -> Iterator[np.ndarray]:
    """Yields the ids of each record. Unless the user named the column, loss masks and unmarked padding are refused."""
    rows = _unpadded_rows(path, column, is_confirmed)
    sample = list(itertools.islice(rows, 0 if is_confirmed else SAMPLE_ROWS))
    _check_for_padding(path, column, sample)
    yield from itertools.chain(sample, rows)


def _unpadded_rows(path: Path, column: str, is_confirmed: bool) -> Iterator[np.ndarray]:
    masks = [PADDING_MASK] if is_confirmed else [PADDING_MASK, *LOSS_MASKS]
    for row, location in reader_for(path).id_rows(column, [name for name in masks if name != column]):
        try:
            yield _unpadded(row, column)
        except BadRecord as problem:
            raise problem.at(location) from None


def _check_for_padding(path: Path, column: str, rows: list[np.ndarray]) -> None:
    runs: Counter[int] = Counter()
    for ids in rows:
        if (changes := np.flatnonzero(ids[1:] != ids[:-1])).size:
            for token, length in ((ids[0], changes[0] + 1), (ids[-1], len(ids) - 1 - changes[-1])):
                runs[int(token)] += int(length) if length >= PADDING_RUN else 0
    for token, count in runs.most_common(1):
        if (share := count / sum(map(len, rows))) > PADDING_SHARE:
            raise InputError(
                f"{path}: {share:.0%} of the first rows seems to be padding with the id {token}; remove it or mark it "
                f"with {PADDING_MASK!r}, or to train on it, confirm {column!r} with {COLUMN_SETTING}"
            )


def _unpadded(row: Mapping[str, np.ndarray | None], column: str) -> np.ndarray:
    ids = row[column]
    if ids is None or (ids.size and ids.dtype.kind not in "iu"):
        raise BadRecord(f"{column!r} is not a flat list of integers; give each record its ids as one")
    is_token = np.ones(ids.shape, bool)
    if PADDING_MASK in row:
        mask = row[PADDING_MASK]
        if mask is None or mask.shape != ids.shape or (mask.size and mask.dtype.kind not in "iub"):
            raise BadRecord(f"{PADDING_MASK!r} is not one integer for each id; repair it or remove the column")
        is_token = mask != 0
    for name, value in LOSS_MASKS.items():
        mask = row.get(name)
        if name != column and mask is not None and mask.shape == ids.shape and (mask[is_token] == value).any():
            raise BadRecord(
                f"{name!r} keeps some tokens out of the loss, and titan trains on all of them; to do so, confirm "
                f"{column!r} with {COLUMN_SETTING}"
            )
    ids = ids[is_token]
    if (unusable := ids[(ids < 0) | (ids >= 1 << 32)]).size:
        raise BadRecord(f"{unusable[0]} is not a token id; remove it, or mark padding with {PADDING_MASK!r}")
    return ids.astype("<u4")
