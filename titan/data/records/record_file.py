"""The interface that the reader of each file format implements, and the values that it yields."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from titan.data.records.columns import TextColumn
from titan.spec.errors import InputError


class Passage(NamedTuple):
    """The text of one document, or of one part of a document that is too long to hold in memory at once."""

    text: str
    starts: bool = True  # whether the document starts with this passage
    ends: bool = True  # whether the document ends with it


class Record(NamedTuple):
    """A value from a data set, with its location, so that a later stage can name it in an error."""

    value: Any
    location: str  # such as "data.jsonl, line 3"


class ExpectedFields(NamedTuple):
    """What a reader must know about the fields of a record, where the file format itself does not say it."""

    in_header: Sequence[str]  # The header row of a CSV file has at least one of these.
    holding_text: Collection[str]  # These stay text in a JSON-typed column, even if the text is valid JSON.


class RecordFile(ABC):
    """Reads one local file. A method opens the file when its first item is needed, and holds little of it in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def passages(self, text_column: TextColumn, unit: str) -> Generator[Passage, None, None]:
        """Yields the text of each document. `unit` is `training.text_unit`, which applies to plain text only."""

    @abstractmethod
    def records(self, expected: ExpectedFields) -> Iterator[Record]:
        """Yields each record whole, as Python objects."""

    def first_columns(self) -> Record | None:
        """Returns the `Columns` of the first record, which show whether the file holds token ids.

        The result is None if the file has no record. Its value is None if the file cannot hold ids.
        """
        return Record(None, str(self.path))

    def id_rows(self, column: str, masks: Sequence[str]) -> Iterator[Record]:
        """Yields a dict of arrays for each record: the ids in `column`, and those of the `masks` that it has.

        An array is None where the value is not a list.
        """
        raise InputError(f"{self.path} is text among tables of ids; choose one kind with a glob, or use a mixture")
