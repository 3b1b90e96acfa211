"""Reads CSV and TSV files with a header row, as spreadsheets and scripts save them."""

import csv
import itertools
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Literal

from titan.data.records.columns import (
    COLUMN_SETTING,
    ID_NAMES,
    MAX_RECORD_CHARACTERS,
    TEXT_NAMES,
    TOO_LONG,
    BadRecord,
    Columns,
    TextColumn,
    is_among,
    is_named,
)
from titan.data.records.record_file import ExpectedFields, Passage, Record, RecordFile
from titan.data.records.text_files import open_text_file, read_lines

log = logging.getLogger(__name__)

_Row = tuple[int, list[str]]  # the number of the line where it starts, and its cells

SEPARATORS = ",;\t|"
# With one column there is nothing to separate, so a comma outside quotes belongs to the text.
NO_SEPARATOR = "\udc00"
SAMPLE_ROWS = 100
MAX_TITLE_LINES = 10
_BAD_QUOTES = 'the quotes do not match; put the whole field in double quotes, and write a quote inside it as ""'
_NAME = re.compile(r"\s*[\w.:#()/-]+( [\w#()/-]+){0,2}\s*")
_LETTER = re.compile(r"[^\W\d_]")
_IDS = re.compile(r"\[?\s*\d+[,\s]+\d")


class CsvFile(RecordFile):
    def passages(self, text_column: TextColumn, unit: str) -> Generator[Passage, None, None]:
        with open_text_file(self.path) as file:
            rows, separator = _open_rows(read_lines(file, self.path), str(self.path), [text_column.wanted])
            sample = list(itertools.islice(rows, SAMPLE_ROWS))
            if not sample:
                return
            line, header = sample.pop(0)
            try:
                sample_cells = [cells for _, cells in sample]
                index = _text_column_index(header, sample_cells, text_column, f"{self.path}, line {line}")
                has_checked_columns = bool(text_column.checked_columns(header))
                for line, cells in itertools.chain(sample, rows):  # noqa: B007 (an error names the line)
                    _check_row(cells, header, index + 1, separator)
                    if has_checked_columns:
                        text_column.check_values(dict(zip(header, cells, strict=False)))
                    yield Passage(cells[index])
            except BadRecord as problem:
                raise problem.at(f"{self.path}, line {line}") from None

    def records(self, expected: ExpectedFields) -> Iterator[Record]:
        with open_text_file(self.path) as file:
            rows, separator = _open_rows(read_lines(file, self.path), str(self.path), expected.in_header)
            line, header = next(rows, (0, []))
            indexes = {name: index for index, name in enumerate(header) if name.strip()}
            try:
                if repeated := [name for name in indexes if header.count(name) > 1]:
                    raise BadRecord(f"several columns are called {repeated[0]!r}; rename all but one")
                for line, cells in rows:
                    _check_row(cells, header, max(indexes.values()) + 1, separator)
                    yield Record({name: cells[index] for name, index in indexes.items()}, f"{self.path}, line {line}")
            except BadRecord as problem:
                raise problem.at(f"{self.path}, line {line}") from None


def _check_row(cells: list[str], header: list[str], min_cells: int, separator: str) -> None:
    """Refuses a row with too few or too many cells, and a repeated header."""
    width = next(index for index in range(len(header), 0, -1) if header[index - 1].strip())
    if len(cells) < min_cells or any(map(str.strip, cells[width:])):
        raise BadRecord(
            f"the row has {len(cells)} fields and the header {width}; put text that holds {separator!r} or a "
            "line break in double quotes"
        )
    if cells == header and width > 1:
        raise BadRecord("the header comes again, as in files that were joined; remove it")


def _open_rows(lines: Iterator[str], name: str, wanted: Sequence[str | None]) -> tuple[Iterator[_Row], str]:
    """Returns the rows, starting with the header, and the separator. The header may have a `wanted` name."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    first_lines = list(itertools.islice(lines, SAMPLE_ROWS))
    if not any(line.strip() for line in first_lines):
        first_lines += itertools.islice(filter(str.strip, lines), SAMPLE_ROWS)
    skipped, separator = _find_header(first_lines, wanted)
    titles = [
        line.strip() for line in first_lines[:skipped] if line.strip(SEPARATORS + " \n") and not line.startswith("sep=")
    ]
    if titles:
        log.warning("%s: the header is line %d; left out what is above it (%r)", name, skipped + 1, titles[0][:60])
    is_spaced = any(f"{separator} " in line for line in first_lines[skipped : skipped + 1])
    return _rows(itertools.chain(first_lines[skipped:], lines), separator, is_spaced, skipped, name), separator


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.partition("\n")[0]], delimiter=separator), [])


def _separator_of(line: str) -> str:
    """Returns the separator that gives the most cells. `csv.Sniffer` would mistake punctuation in the rows for it."""
    return max(NO_SEPARATOR + SEPARATORS, key=lambda separator: len(_split(line, separator)))


def _find_header(first_lines: list[str], wanted: Sequence[str | None]) -> tuple[int, str]:
    """Returns the number of lines above the header, and the separator."""
    if first_lines and (stated := re.fullmatch(r"sep=(.)\n", first_lines[0])):
        return 1, stated[1]
    filled = [(index, line[:10_000]) for index, line in enumerate(first_lines) if line.strip(SEPARATORS + " \n")]
    for index, line in filled[:MAX_TITLE_LINES]:
        cells = _split(line, _separator_of(line))
        if any(is_named(cell, one) for cell in cells for one in wanted):
            return index, _separator_of(line)
        # Only a title may stand above the header, and a title fills one cell.
        if sum(bool(cell.strip()) for cell in cells) > 1 and not line.startswith("#"):
            break
    return (filled[0][0], _separator_of(filled[0][1])) if filled else (0, ",")


def _rows(lines: Iterator[str], separator: str, is_spaced: bool, lines_before: int, name: str) -> Iterator[_Row]:
    """Yields the rows that are not blank. `is_spaced` says that a space follows each separator."""
    row_size = 0

    def measured_lines() -> Iterator[str]:
        nonlocal row_size
        for text in lines:
            row_size += len(text)
            yield text

    reader = csv.reader(measured_lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = lines_before + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line, row_size = lines_before + reader.line_num + 1, 0
    except csv.Error:  # The module raises the same error for a field past its size limit and for bad quotes.
        problem = TOO_LONG if row_size > MAX_RECORD_CHARACTERS else _BAD_QUOTES
        raise BadRecord(problem).at(f"{name}, line {line}") from None


def _text_column_index(header: list[str], sample: list[list[str]], text_column: TextColumn, location: str) -> int:
    """Chooses the text column from the header and a sample of the rows."""
    if not sample and not any(is_named(cell, text_column.wanted) for cell in header):
        raise BadRecord("there are no rows below the header; give data that is not empty")
    columns = csv_columns(header, sample)
    try:
        column = text_column.choose(columns, location)
    except BadRecord as problem:
        if any(not _NAME.fullmatch(name) or name.strip().isdigit() for name in header if name.strip()):
            raise BadRecord(f'{problem}; or if this row is data, add a header row that calls a column "text"') from None
        raise
    if text_column.wanted and columns[column] == "other" and "text" in columns.values():
        log.warning("%s: the column called %r has no words in its first rows, unlike others", location, column)
    if header.count(column) > 1:
        raise BadRecord(f"several columns are called {column!r}; rename all but one")
    if text_column.is_inferred:
        check_header(header, column, sample)
    return header.index(column)


def csv_columns(header: list[str], sample: list[list[str]]) -> Columns:
    """Returns what each column could hold, judging by a sample of the rows."""

    def content(name: str, cells: list[str]) -> Literal["text", "ids", "other"]:
        if is_among(name, ID_NAMES) or (is_among(name, ("tokens",)) and any(map(_IDS.match, cells))):
            return "ids"
        # Numbers and dates have no letters, or one, as in 1e5.
        return "text" if any(len(_LETTER.findall(cell[:200])) > 1 for cell in cells) else "other"

    return {name: content(name, _cells(sample, index)) for index, name in enumerate(header)}


def _cells(sample: list[list[str]], index: int) -> list[str]:
    return [cell.strip() for row in sample for cell in row[index : index + 1]]


def check_header(header: list[str], column: str, sample: list[list[str]]) -> None:
    """Refuses a first row that could be data or a title. It is for a `column` that the user did not name."""
    cells = _cells(sample, header.index(column))
    reads_as_name = _NAME.fullmatch(column) and not column.strip().endswith(".")
    if reads_as_name and len(header) == 1 and _may_be_a_title(column, cells):
        raise BadRecord(
            f"{column!r} may be a title above a table; remove it, or name the text column with {COLUMN_SETTING}"
        )
    others = [(name.strip(), index) for index, name in enumerate(header) if name.strip() and name != column]
    # Above numbers, a name shows that the row is a header. A lone column has only its own first cell to show it.
    if others:
        is_header = not any(_is_a_value(name, _cells(sample, index)) for name, index in others)
    else:
        is_header = _stands_out(column.strip(), cells)
    if not (reads_as_name and is_header):
        raise BadRecord(
            f"{column[:60]!r} reads as data, not as a column's name; add a header row that calls the column "
            f'"text", or confirm the name with {COLUMN_SETTING}'
        )


def _is_a_value(name: str, below: list[str]) -> bool:
    """Whether a header cell looks like data: a number, a date, or a code such as A1 above A2."""
    shapes = [re.sub(r"\d+", "0", cell) for cell in (name, *below)]
    return shapes[0] in shapes[1:] or ("0" in shapes[0] and not _LETTER.search(name))


def _stands_out(name: str, below: list[str]) -> bool:
    """Whether `name` looks like a header: a usual name for text, or one word above longer or differently
    cased cells.
    """
    if is_among(re.split(r"[\W_]", name)[-1], TEXT_NAMES if " " not in name else ("text",)) and name.count(" ") < 2:
        return True
    alike = [cell for cell in below if cell[:1].islower() == name[:1].islower()]
    all_short = bool(below) and len(alike) == len(below) and all(cell.count(" ") < 3 for cell in below)
    return " " not in name and not all_short and not any(cell.isidentifier() for cell in alike)


def _may_be_a_title(first: str, lines: list[str]) -> bool:
    """Whether the lines below `first` start with a header of their own."""
    if " " in first.strip() and any(line.strip().isidentifier() for line in lines[:3]):
        return True
    separator = _separator_of(lines[0])
    names = _split(lines[0], separator)
    return (
        min(len(lines), len(names)) > 1
        and all(map(_NAME.fullmatch, names))
        and all(len(_split(line, separator)) == len(names) for line in lines)
    )
