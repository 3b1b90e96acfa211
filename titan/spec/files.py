"""Small files in and out: text as people save it, atomic writes, and the cache folder."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from titan.spec.disks import writing
from titan.spec.errors import InputError

Format = TypeVar("Format", bound=BaseModel)

# UTF-32 LE comes first: its mark begins with that of UTF-16 LE.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def marked_encoding(head: bytes) -> str:
    """The codec for a file that starts with `head`: what its byte-order mark says, else UTF-8."""
    return next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")


def read_text(path: Path) -> str:
    """A small text file without its byte-order mark, and with LF line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    try:
        text = data.decode(marked_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, remedy: str) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or not valid JSON ({error}); {remedy}") from None


def read_json_object(path: Path, remedy: str = "download it again") -> dict[str, Any]:
    if not isinstance(value := read_json(path, remedy), dict):
        raise InputError(f"{path} should hold a JSON object; {remedy}")
    return value


def parse_format(kind: type[Format], latest: int, data: dict[str, Any], path: Path, remedy: str) -> Format:
    """One of titan's own files, whose `format_version` goes up to `latest`."""
    if isinstance(version := data.get("format_version"), int) and version > latest:
        raise InputError(f"{path} has format version {version}, past this titan's {latest}; upgrade titan, or {remedy}")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged: {problem['loc'][0]}: {problem['msg']}; {remedy}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader sees the old file or the whole new one, also after a crash."""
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


def cache_folder() -> Path:
    if chosen := os.environ.get("TITAN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "titan"
