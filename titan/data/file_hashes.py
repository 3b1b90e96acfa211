"""Hashes data files, and caches such results until the size or the modification time of a file changes."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError
from titan.spec.files import read_json, write_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")

_RESULTS_VERSION = 1  # Raise this when the result of any `compute` changes.
LARGE_FILE_BYTES = 1 << 24


def cached_for_files(paths: Sequence[Path], topic: object, compute: Callable[[], Any]) -> Any:
    """Returns the JSON value that `compute` derives from the files. It runs again only after one of them changes."""
    statuses = [path.stat() for path in paths]
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    if len(paths) == 1:
        key = fingerprint_of(_RESULTS_VERSION, topic, str(paths[0].resolve()), stamps[0])
    else:  # Resolving each link would take longer than reading a small file.
        key = fingerprint_of(_RESULTS_VERSION, topic, list(map(os.path.abspath, paths)), stamps)
    folder = cache_folder() / "files" / key

    def write(into: Path) -> None:
        if len(paths) == 1 and statuses[0].st_size > 10**9:
            log.info("Checking %s (%.1f GB), once", paths[0], statuses[0].st_size / 1e9)
        write_atomically(into / "found.json", json.dumps(compute()))

    result_file, remedy = build_once(folder, write) / "found.json", f"delete {folder} and run again"
    try:
        return read_json(result_file, remedy)
    except InputError:  # The file is damaged, or a cleaner of old files has removed it.
        write(folder)
        return read_json(result_file, remedy)


def cached_for_each_file(paths: Sequence[Path], topics: Sequence[str], compute: Callable[[int], Any]) -> list[Any]:
    """Returns `compute(index)` for each of the files, from the cache where possible.

    A cache entry costs a lock and a sync to disk, so all files share one. A large file also has an entry of its own,
    which stays valid when the other files change.
    """

    def with_own_entry(index: int) -> Any:
        return cached_for_files([paths[index]], topics[index], lambda: compute(index))

    def compute_all() -> list[Any]:
        return [
            with_own_entry(index) if path.stat().st_size >= LARGE_FILE_BYTES else compute(index)
            for index, path in enumerate(paths)
        ]

    return [with_own_entry(0)] if len(paths) == 1 else cached_for_files(paths, topics, compute_all)


def content_hash(path: Path) -> str:
    """Returns the SHA-256 of a file."""
    return content_hashes([path])[0]


def content_hashes(paths: Sequence[Path]) -> list[str]:
    """Returns the SHA-256 of each file."""
    return cached_for_each_file(paths, ["sha256"] * len(paths), lambda index: _sha256(paths[index]))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        # `hashlib.file_digest` would clear a buffer of 256 KiB for each file, which is slow for many small ones.
        with open(path, "rb", buffering=0) as file:
            while data := file.read(1 << 16):
                digest.update(data)
                note_progress()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    return digest.hexdigest()


def require_unchanged(paths: Sequence[Path], hashes: Sequence[str]) -> None:
    """Raises if a file has lost its hash. Called after reading, it keeps wrong content out of a cache entry."""
    try:
        changed = [path for path, old, new in zip(paths, hashes, content_hashes(paths), strict=True) if old != new]
    except FileNotFoundError as error:
        changed = [error.filename]
    if changed:
        raise InputError(f"{changed[0]} was changed while it was read; wait until nothing writes to it, and run again")


def read_unchanged(items: Iterable[T], paths: Sequence[Path], hashes: Sequence[str]) -> Iterator[T]:
    """Yields `items`, which are read from `paths`, and then checks that those files have not changed."""
    yield from items
    require_unchanged(paths, hashes)
