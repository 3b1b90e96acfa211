"""Reads plain text files. A document is the whole file, a paragraph or a line."""

import re
from collections.abc import Generator, Iterator
from typing import IO

from titan.data.records.columns import MAX_RECORD_CHARACTERS, TextColumn
from titan.data.records.record_file import ExpectedFields, Passage, Record, RecordFile
from titan.data.records.text_files import open_text_file, read_lines
from titan.spec.errors import InputError

PASSAGE_CHARACTERS = 1 << 17
# Where to cut a long document, best first. No usual tokenizer joins the end of a word to the space after it.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL), re.compile(r".*\S", re.DOTALL))
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class PlainTextFile(RecordFile):
    def passages(self, text_column: TextColumn, unit: str) -> Generator[Passage, None, None]:
        with open_text_file(self.path) as file:
            if unit == "file":
                yield from _whole_file(file)
            elif unit == "line":
                yield from (Passage(line.rstrip()) for line in read_lines(file, self.path) if line.strip())
            else:
                yield from self._paragraphs(read_lines(file, self.path))

    def records(self, expected: ExpectedFields) -> Iterator[Record]:
        """Raises at once, before any file of the source is read."""
        raise InputError(
            f"{self.path} is plain text, which has no turns; give conversations as JSON Lines, JSON, CSV, Parquet or "
            'Arrow, choose those with a glob, or set training.dataset_format="text"'
        )

    def _paragraphs(self, lines: Iterator[str]) -> Iterator[Passage]:
        paragraph: list[str] = []
        size = 0
        for number, line in enumerate(lines, 1):
            if line.strip():
                paragraph.append(line)
                size += len(line)
                if size > MAX_RECORD_CHARACTERS:
                    raise InputError(
                        f"{self.path}, line {number}: the paragraph is longer than {MAX_RECORD_CHARACTERS:,} "
                        'characters; set training.text_unit to "line" or "file"'
                    )
            elif paragraph:
                yield Passage("".join(paragraph).rstrip())
                paragraph, size = [], 0
        if paragraph:
            yield Passage("".join(paragraph).rstrip())


def _whole_file(file: IO[str]) -> Iterator[Passage]:
    """Yields one document of any length in parts, without the blank lines at its start and its end."""
    buffer, is_first = "", True
    while more := file.read(PASSAGE_CHARACTERS):
        if len(buffer) >= PASSAGE_CHARACTERS and not more.isspace():
            cut = _best_cut(buffer)
            yield Passage(buffer[:cut], is_first, ends=False)
            buffer, is_first = buffer[cut:], False
        buffer += more
        if is_first:
            buffer = _LEADING_BLANK_LINES.sub("", buffer)
    yield Passage(buffer.rstrip(), is_first)


def _best_cut(text: str) -> int:
    for pattern in _CUTS:
        if match := pattern.match(text):
            return match.end()
    return len(text)
