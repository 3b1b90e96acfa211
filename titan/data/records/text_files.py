"""Opens a text file of any usual encoding and compression, and converts its line ends to LF."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from titan.data.records.columns import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord
from titan.spec.errors import InputError
from titan.spec.files import text_encoding

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def open_text_file(path: Path) -> Iterator[IO[str]]:
    """Yields the open file. An error in reading or decoding it becomes an `InputError` that names the file."""
    try:
        try:
            with _decoded(path) as file:
                yield file
        except UnicodeDecodeError as error:
            place = f"{path}, line {_first_undecodable_line(path, error.encoding)}"
            raise InputError(f"{place}: not {error.encoding.upper()} text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"cannot read {path}: {error}; check that the file is whole and readable") from None


@contextlib.contextmanager
def _decoded(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    with io.BufferedReader(io.FileIO(path)) as raw:
        data: Any = raw
        magic = raw.peek(4)[:4]
        if magic.startswith(b"\x1f\x8b"):
            data = io.BufferedReader(gzip.GzipFile(fileobj=raw))
        elif magic == ZSTD_MAGIC or magic[1:] == b"\x2a\x4d\x18":
            data = zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
        head = data.peek(1024)[:1024]
        if head.startswith(LFS_POINTER):
            raise InputError(f"{path} is only a Git LFS pointer; fetch the file with `git lfs pull`")
        with io.TextIOWrapper(data, text_encoding(path, head), errors) as file:
            yield file


def _first_undecodable_line(path: Path, encoding: str) -> int:
    errors, mark = ("surrogateescape", "[\udc80-\udcff]") if encoding == "utf-8" else ("replace", "\ufffd")
    line = 1
    with _decoded(path, errors) as file:
        while text := file.read(1 << 17):
            if found := re.search(mark, text):
                return line + text.count("\n", 0, found.start())
            line += text.count("\n")
    return line


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yields the lines of the file, and refuses one that is too long before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS + 1:
            raise BadRecord(TOO_LONG).at(f"{path}, line {number}")
        yield line
