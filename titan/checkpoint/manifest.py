"""`checkpoint.json`: what a checkpoint holds, and the checksums that show it is complete and undamaged."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import xxhash
from pydantic import Field, TypeAdapter, ValidationError, field_validator

from titan.checkpoint.migration import migrate
from titan.runtime.progress import note_progress
from titan.runtime.remote import Url
from titan.runtime.remote_cache import fetch_folder
from titan.spec.errors import InputError
from titan.spec.files import read_json_object, write_atomically
from titan.spec.history import History
from titan.spec.lora import Lora
from titan.spec.secrets import redact_values
from titan.spec.shapes import CustomShape, DecoderShape, Shape, WordShape

FORMAT_VERSION = 3
MANIFEST_NAME = "checkpoint.json"
TOKENIZER_FOLDER = "tokenizer"

new_digest = xxhash.xxh3_128


class Damaged(Exception):
    """A checkpoint's files are not as they were written. The message names the file."""


class Checksum(NamedTuple):
    size: int
    xxh128: str


class Identity(NamedTuple):
    name: str
    fingerprint: str


@dataclass(frozen=True)
class Base:
    """The frozen model under a checkpoint's LoRA adapters. Its fingerprints identify it, wherever it lies."""

    source: str | None  # where it was last read from; None for random weights
    fingerprints: dict[str, str]  # by the type that the weights were held in; see `fingerprint.py`
    seed: int = 0  # of random weights
    revision: str | None = None  # the commit of a model from the hub

    @property
    def description(self) -> str:
        if self.source is None:
            return f"the random weights of debug.seed={self.seed}"
        return f"{self.source} at revision {self.revision}" if self.revision else self.source


class Manifest(History):
    format_version: int = FORMAT_VERSION
    step: int
    tokens_seen: int
    resumable: bool  # if false, it holds only weights
    series: str  # the id of the run's first launch
    shape: Shape
    context_length: int
    global_batch_size: int
    ranks: int
    data: Identity
    tokenizer: Identity | None
    data_position: dict[str, Any]
    config: dict[str, Any]
    generation: dict[str, dict[str, Any]] = Field(default={})  # of the initial model, kept for an export
    stop_ids: list[int] = Field(default=[])  # the tokens that ended the answers in its SFT data
    model_code: str | None = None  # a hash of the source code of a user's model
    lora: Lora | None = None  # if set, the checkpoint holds only these adapters
    base: Base | None = None
    saved_by: str = ""  # the id of the launch that saved it
    from_earlier_release: bool = Field(default=False, exclude=True)  # set by `migrate`, and never stored
    files: dict[str, Checksum] = Field(default={})

    @field_validator("shape", mode="before")
    @classmethod
    def _of_its_kind(cls, shape: Any) -> Any:
        """Picks the shape's class explicitly. pydantic would take whichever class the fields happen to fit."""
        if not isinstance(shape, dict):
            return shape
        if "name" in shape:
            return TypeAdapter(WordShape).validate_python(shape)
        return TypeAdapter(CustomShape if shape.get("family") == "custom" else DecoderShape).validate_python(shape)

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, Checksum]) -> dict[str, Checksum]:
        if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in files):
            raise ValueError("names a file outside the checkpoint")
        return files

    def write(self, folder: Path) -> None:
        """Writes the oldest format that suffices, so that only a release that would misread it refuses it."""
        version = 2 if self.left_out or "phases" in self.data_position else 1
        if self.lora:
            version = 3
        fields = redact_values(self.model_dump(mode="json")) | {"format_version": version}
        write_atomically(folder / MANIFEST_NAME, json.dumps(fields | {"checksum": _seal(fields)}, indent=1) + "\n")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path | Url
    manifest: Manifest

    @property
    def tokenizer_folder(self) -> Path:
        """The local folder of its tokenizer, which does not exist if it has none."""
        names = [name for name in self.manifest.files if name.startswith(f"{TOKENIZER_FOLDER}/")]
        return self.local_folder([MANIFEST_NAME, *names]) / TOKENIZER_FOLDER

    def local_folder(self, names: Iterable[str]) -> Path:
        """Returns a local folder that holds these files of the checkpoint. From a store, they come into the cache."""
        if isinstance(self.folder, Path):
            return self.folder
        found = {}
        for name in names:
            if (info := (self.folder / name).info()) is None:
                raise InputError(f"{self.folder / name} is missing; restore it from a copy, or use another step")
            found[name] = info
        return fetch_folder(self.folder, found)

    def verify(self, part: slice = slice(None), contents: bool = True) -> None:
        """Checks a slice of the files: their sizes, and with `contents` also their checksums."""
        files = sorted(self.manifest.files.items())[part]
        # One listing gives all sizes, but a rank that checks one file of many asks only for that.
        listed = self.folder.files() if isinstance(self.folder, Url) and len(files) > 2 else None
        for name, expected in files:
            try:
                size = _size_of(self.folder / name) if listed is None or name not in listed else listed[name].size
                if size != expected.size:
                    raise Damaged(f"{name} has {size:,} bytes instead of {expected.size:,}")
                if contents and checksum_of(self.folder / name) != expected:
                    raise Damaged(f"{name} does not match its checksum")
            except OSError as error:
                raise _unreadable(self.folder, name, error) from None


def open_checkpoint(folder: Path | Url) -> Checkpoint:
    try:
        fetched = (folder / MANIFEST_NAME).read_bytes() if isinstance(folder, Url) else b""
    except FileNotFoundError as error:  # Any other error of a store says nothing about the checkpoint.
        raise _unreadable(folder, MANIFEST_NAME, error) from None
    try:
        fields = json.loads(fetched) if isinstance(folder, Url) else read_json_object(folder / MANIFEST_NAME)
        version, seal = int(fields["format_version"]), fields.pop("checksum", None)
    except (InputError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        if isinstance(error.__context__, OSError):
            raise _unreadable(folder, MANIFEST_NAME, error.__context__) from None
        raise Damaged(f"{MANIFEST_NAME} is truncated or garbled") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, and this titan reads up to {FORMAT_VERSION}; upgrade titan")
    if seal != _seal(fields):
        raise Damaged(f"{MANIFEST_NAME} does not match its checksum")
    try:
        return Checkpoint(folder, Manifest.model_validate(migrate(fields)))
    except ValidationError as error:
        problem = error.errors()[0]
        raise Damaged(f"{MANIFEST_NAME}: {problem['loc'][0]}: {problem['msg']}") from None


def checksum_of(path: Path | Url) -> Checksum:
    digest, size = new_digest(), 0
    for block in path.blocks(_size_of(path)) if isinstance(path, Url) else _blocks_of(path):
        digest.update(block)
        size += len(block)
        note_progress()
    return Checksum(size, digest.hexdigest())


def _blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            yield block


def _size_of(path: Path | Url) -> int:
    if isinstance(path, Path):
        return path.stat().st_size
    if (info := path.info()) is None:
        raise FileNotFoundError(str(path))
    return info.size


def _seal(fields: dict[str, Any]) -> str:
    """Returns the checksum of the manifest itself."""
    return new_digest(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _unreadable(folder: Path | Url, name: str, error: OSError) -> Exception:
    if isinstance(error, PermissionError):  # the checkpoint is fine, so the job must not fall back to an older one
        return InputError(f"cannot read {folder / name}: {error.strerror}; check its permissions")
    return Damaged(f"{name} is missing" if isinstance(error, FileNotFoundError) else f"{name}: {error.strerror}")
