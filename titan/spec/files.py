"""Reads and writes the small files of configs and records: text as people save it, JSON, and atomic writes."""

import io
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from titan.spec.errors import InputError, WriteError

Format = TypeVar("Format", bound=BaseModel)


def text_encoding(path: Path, head: bytes) -> str:
    """Returns the codec for a file that starts with `head`: the one that its byte-order mark names, or else UTF-8."""
    if (marked := json.detect_encoding(head)) in ("utf-16", "utf-32"):
        return marked
    if b"\0" in head:
        raise InputError(f"{path} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """Reads a small text file, without its byte-order mark and with LF line ends."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), text_encoding(path, data)).read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", remedy="check the path and its permissions") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def read_json(path: Path, remedy: str) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or not valid JSON ({error})", remedy=remedy) from None


def read_json_object(path: Path, remedy: str = "download it again") -> dict[str, Any]:
    if not isinstance(value := read_json(path, remedy), dict):
        raise InputError(f"{path} should hold a JSON object; {remedy}")
    return value


def parse_format(kind: type[Format], latest: int, data: dict[str, Any], path: Path, remedy: str) -> Format:
    """Validates one of titan's own files, whose `format_version` may be at most `latest`."""
    if isinstance(version := data.get("format_version"), int) and version > latest:
        raise InputError(
            f"{path} has format version {version}, past this titan's {latest}", remedy=f"upgrade titan, or {remedy}"
        )
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged: {problem['loc'][0]}: {problem['msg']}", remedy=remedy) from None


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turns an `OSError` into a `WriteError` that names `path`. The system names no file when a write fails."""
    try:
        yield
    except (WriteError, BrokenPipeError):
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that a reader sees either the old one or the whole new one, even after a crash."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
