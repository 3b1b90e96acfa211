"""Chooses the column that holds the text, and checks each text. All file formats share this."""

import functools
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from titan.data.sources.splits import READ_ALL, split_of
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 100
TOO_LONG = f"the record is longer than {MAX_RECORD_CHARACTERS:,} characters; split it, or save it as a .txt file"
COLUMN_SETTING = "training.text_column (--text-column for `titan prepare`)"
FOR_CHAT = 'for conversations, set training.dataset_format="chat"'
# Usual names of columns. "tokens" is not among them, because it may also be a count or a list of words.
ID_NAMES = ("input_ids", "token_ids")
TEXT_NAMES = ("text", "texts", "content", "contents", "raw_content", "body", "article", "story", "sentence", "review")
_CHAT_NAMES = ("messages", "conversations", "prompt", "instruction", "question")
# Columns that are loss masks, each with the value that excludes a token from the loss.
LOSS_MASKS = {"labels": -100, "loss_mask": 0, "completion_mask": 0, "assistant_masks": 0}
PADDING_MASK, SPLIT_COLUMN = "attention_mask", "split"
_ROW_NUMBER = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__")  # as pandas saves its index

# What each column could hold.
Columns = Mapping[str, Literal["text", "ids", "other"]]


class BadRecord(Exception):
    """A fault in one record, with its remedy. The code that knows the file and the line catches it and calls `at`."""

    def at(self, location: str) -> InputError:
        """Returns the error for the user, with the record's location."""
        return InputError(f"{location}: {self}")


class UnconfirmedColumn(InputError):
    """Records that are read only if the user confirms them. Reader version 1 read them without asking."""


class _Unconfirmed(BadRecord):
    """A `BadRecord` that becomes an `UnconfirmedColumn`."""

    def at(self, location: str) -> InputError:
        return UnconfirmedColumn(f"{location}: {self}")


class SplitColumn:
    """Refuses a source whose `split` column has training records and held-out ones."""

    def __init__(self) -> None:
        self._seen: dict[bool, str] = {}

    def check(self, record: Mapping[str, Any]) -> None:
        if isinstance(value := record.get(SPLIT_COLUMN), str) and (split := split_of(value)):
            self._seen.setdefault(split == "train", value)
            if len(self._seen) > 1:
                raise _Unconfirmed(
                    f"the column {SPLIT_COLUMN!r} has both {self._seen[True]!r} and {self._seen[False]!r}, so held-out "
                    f"records would be mixed with training ones; save each split in a file of its own, or {READ_ALL}"
                )


def is_named(name: str, wanted: str | None) -> bool:
    """Whether `name` is the wanted column, or "text" if none is wanted. Case and outer spaces do not matter."""
    return name.strip().casefold() == (wanted or "text").strip().casefold()


def is_among(name: str, names: tuple[str, ...]) -> bool:
    """Whether `name` is one of `names`, ignoring case and outer spaces."""
    return name.strip().casefold() in names


def columns_of(record: Mapping[str, Any]) -> Columns:
    """Returns what each field of a record could hold, judging by its name and its value."""

    def content(name: str, value: Any) -> Literal["text", "ids", "other"]:
        if is_among(name, ID_NAMES) or (isinstance(value, list) and value and type(value[0]) is int):
            return "ids"
        # A list or an object may be where the text really is, with only an id or a version beside it.
        return "text" if isinstance(value, str | list | dict) else "other"

    return {name: content(name, value) for name, value in record.items()}


def choose_column(columns: Columns, wanted: str | None) -> str:
    """Returns the column to read: the wanted one, else "text", else the only likely one. Raises if in doubt."""
    if (wanted or "text") in columns:
        return wanted or "text"
    candidates = [name for name in columns if is_named(name, wanted)]
    if not candidates and not wanted:
        candidates = _likely_columns(columns)
    if len(candidates) == 1:
        return candidates[0]
    names = ", ".join(map(_quoted, list(candidates or columns)[:20])) or "none"
    if candidates:
        message = f"the text could be in any of the columns {names}; choose one with {COLUMN_SETTING}"
        if any(is_among(name, _CHAT_NAMES) for name in columns):
            message += f"; {FOR_CHAT}"
        raise BadRecord(message)
    missing = f"column {wanted!r}" if wanted else "column whose name says that it holds the text"
    kind = _Unconfirmed if not wanted and list(columns.values()).count("text") == 1 else BadRecord
    raise kind(f"there is no {missing} (the columns are {names}); choose one with {COLUMN_SETTING}")


def _quoted(name: str) -> str:
    return f"{name[:40]!r}..." if len(name) > 40 else repr(name)


def _likely_columns(columns: Columns) -> list[str]:
    """Returns the columns that may hold the data, for records that have none called "text"."""
    texts, ids = ([name for name in columns if columns[name] == content] for content in ("text", "ids"))
    if len(texts) == 1 and _names_text(texts[0]):
        return texts
    if named_ids := [name for name in ids if is_among(name, (*ID_NAMES, "tokens"))]:
        return named_ids
    # One string column among others may be a URL or an id, so it is not chosen. Several are listed in the error.
    is_lone = sum(not _ROW_NUMBER.fullmatch(name) for name in columns) <= 1
    return texts + ids if texts and (is_lone or len(texts + ids) > 1) else []


def _names_text(name: str) -> bool:
    """Whether the name says that the column holds text, such as `content`, `clean_text` or `Review text`."""
    return is_among(name, (*TEXT_NAMES, "document")) or re.split(r"[\W_]", name.strip())[-1].casefold() == "text"


class TextColumn:
    """Finds the text column in each file of a source.

    If the user did not name it, it is inferred from one record, and all later records must agree with that choice.
    """

    def __init__(self, wanted: str | None, checks_splits: bool = False) -> None:
        self.wanted = wanted
        self._splits = SplitColumn() if checks_splits else None
        self.is_inferred = False  # whether the latest choice was a guess
        self._inferred_at: dict[str, str] = {}
        self._rivals: dict[str, tuple[str, str]] = {}  # for each column, another candidate beside it, and where
        self._seen: set[tuple[tuple[str, str], ...]] = set()

    def choose(self, columns: Columns, location: str) -> str:
        """Returns the text column of the file whose first record has these `columns`."""
        column = choose_column(columns, self.wanted)
        if columns[column] == "ids":
            raise BadRecord(
                f"{column!r} holds token ids, which are read only from local Parquet, Arrow or JSON files that all "
                f"hold ids; give such files as dataset_path, or choose a column of text with {COLUMN_SETTING}"
            )
        self.is_inferred = not is_named(column, self.wanted)
        if self.is_inferred:
            self._inferred_at.setdefault(column, location)
        self.check_columns(columns, location)
        if self.is_inferred:
            log_chosen_column("text", column)
        return column

    def checked_columns(self, names: Collection[str]) -> list[str]:
        """Returns those of `names` that `check_values` looks at."""
        checked = []
        if not self.wanted and any(name in names for name in LOSS_MASKS):
            checked += [*LOSS_MASKS, PADDING_MASK]
        if self._splits:
            checked.append(SPLIT_COLUMN)
        return [name for name in checked if name in names]

    def check_values(self, record: Mapping[str, Any]) -> None:
        """Refuses mixed splits, and a loss mask unless the user named the column: titan trains on the whole text."""
        if self._splits:
            self._splits.check(record)
        if self.wanted:
            return
        for name in LOSS_MASKS.keys() & record.keys():
            mask, padding = _as_numbers(record[name]), _as_numbers(record.get(PADDING_MASK))
            if len(padding) != len(mask):
                padding = [1] * len(mask)
            if any(value == LOSS_MASKS[name] and is_token for value, is_token in zip(mask, padding, strict=True)):
                raise _Unconfirmed(
                    f"{name!r} keeps some tokens out of the loss, and titan trains on all of a text; to do so, name "
                    f"the column with {COLUMN_SETTING}; {FOR_CHAT}"
                )

    def check_columns(self, columns: Columns, location: str) -> None:
        """Refuses an inferred column if any record shows that it was chosen only because a better one was missing."""
        if self.wanted:
            return
        layout = tuple(columns.items())
        if layout not in self._seen:
            self._seen.add(layout)
            named = [name for name in columns if is_named(name, None)]
            possible = named + [name for name in columns if columns[name] != "other"][:2]
            for column in columns.keys() - self._rivals.keys():
                # Only a column called "text" can compete with one that has a usual name for text.
                candidates = named if is_among(column, TEXT_NAMES) else possible
                if rivals := [name for name in candidates if name != column]:
                    self._rivals[column] = rivals[0], location
        for column in self._inferred_at.keys() & self._rivals.keys():
            rival, other_location = self._rivals[column]
            raise BadRecord(
                f"{column!r} would be read as the text, since {rival!r} is missing here, but {other_location} has "
                f"both; repair or remove the record, or choose the column with {COLUMN_SETTING}"
            ).at(self._inferred_at[column])


def _as_numbers(value: Any) -> list[Any]:
    """Returns a mask as a list. A CSV file stores it as text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        return [int(number) for number in re.findall(r"-?\d{1,9}", value)]
    return value if isinstance(value, list) else []


@functools.cache
def log_chosen_column(content: str, column: str) -> None:
    """Logs an inferred column, once in a process."""
    log.info("Reading the %s from column %r", content, column)


def pandas_hint(value: Any) -> str:
    """Returns advice if the value is a whole column, as `DataFrame.to_json` writes it by default. Otherwise ""."""
    is_column = isinstance(value, dict) and "0" in value
    return '. If pandas wrote the file, save it with to_json(orient="records")' if is_column else ""


def checked_text(value: Any, column: str) -> str:
    """Returns `value` if it is a string that a tokenizer can take, and raises `BadRecord` otherwise."""
    if not isinstance(value, str):
        if is_among(column, ("messages", "conversations", "conversation")):
            raise BadRecord(f"{column!r} is not text; {FOR_CHAT}")
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise BadRecord(
            f"{column!r} is {found}, not text; give each record its text as one string, or choose another "
            f"column with {COLUMN_SETTING}{pandas_hint(value)}"
        )
    if len(value) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise BadRecord(f"the text holds {half}, half of a surrogate pair; remove or complete it") from None
    return value
