"""Opens a text file: decompressed and decoded, with LF line ends."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from titan.spec.errors import InputError
from titan.spec.files import marked_encoding

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def open_text_file(path: Path) -> Iterator[IO[str]]:
    """An error in reading it gets the file's name."""
    try:
        with _decoded(path) as file:
            yield file
    except UnicodeDecodeError as error:
        place = f"{path}, line {_first_undecodable_line(path, error.encoding)}"
        raise InputError(f"{place}: not {error.encoding.upper()} text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"cannot read {path}: {error}; check that the file is whole and readable") from None


@contextlib.contextmanager
def _decoded(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    with io.BufferedReader(io.FileIO(path)) as raw:
        data: Any = raw
        magic = raw.peek(4)[:4]
        if magic.startswith(b"\x1f\x8b"):
            data = io.BufferedReader(gzip.GzipFile(fileobj=raw))
        elif magic == ZSTD_MAGIC or magic[1:] == b"\x2a\x4d\x18":
            data = io.BufferedReader(_Zstd(raw))
        head = data.peek(1024)[:1024]
        encoding = marked_encoding(head)
        if encoding == "utf-8-sig" and b"\0" in head:
            raise InputError(f"{path} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
        if head.startswith(LFS_POINTER):
            raise InputError(f"{path} is only a Git LFS pointer; fetch the file with `git lfs pull`")
        with io.TextIOWrapper(data, encoding, errors) as file:
            yield file


class _Zstd(io.RawIOBase):
    """The package's own reader takes a file that was cut short for a whole one, and pyarrow's refuses long windows."""

    def __init__(self, file: IO[bytes]) -> None:
        self._parts = self._decompressed(file)
        self._held = memoryview(b"")

    @staticmethod
    def _decompressed(file: IO[bytes]) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
        frame, unused = decompressor.decompressobj(), b""
        # Small reads, since a few bytes can stand for 128 KiB.
        while data := unused or file.read(4096):
            frame = decompressor.decompressobj() if frame.eof else frame
            if part := frame.decompress(data):
                yield part
            unused = frame.unused_data
        if not frame.eof:
            raise EOFError("the compressed data ends early")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._parts, b""))
        size = min(len(buffer), len(held))
        buffer[:size], self._held = held[:size], held[size:]
        return size


def _first_undecodable_line(path: Path, encoding: str) -> int:
    errors, mark = ("surrogateescape", "[\udc80-\udcff]") if encoding == "utf-8" else ("replace", "\ufffd")
    line = 1
    with _decoded(path, errors) as file:
        while text := file.read(1 << 17):
            if found := re.search(mark, text):
                return line + text.count("\n", 0, found.start())
            line += text.count("\n")
    return line
