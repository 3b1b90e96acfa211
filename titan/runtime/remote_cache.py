"""Keeps copies of objects in titan's cache, for code that needs local files. Each is downloaded once for a cache."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.runtime.progress import note_progress
from titan.runtime.remote import ObjectInfo, Url
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 4
_ANNOUNCED_BYTES = 10**8


def fetch_file(url: Url, info: ObjectInfo) -> Path:
    """Returns the local copy of the version of an object that `info` describes."""
    folder = cache_folder() / "objects" / fingerprint_of(str(url), info)

    def download(into: Path) -> None:
        if info.size >= _ANNOUNCED_BYTES:
            log.info(f"Downloading {url} ({info.size / 1e9:.1f} GB), once")
        try:
            with (into / url.name).open("wb") as file:
                for block in url.blocks(info.size):
                    file.write(block)
                    note_progress()
        except FileNotFoundError:
            raise _changed(url) from None
        if url.info() != info:
            raise _changed(url)

    path = build_once(folder, download) / url.name
    if not path.is_file() or path.stat().st_size != info.size:
        raise InputError(f"the cached copy of {url} is damaged; delete {folder} and run again")
    return path


def fetch_folder(root: Url, files: Mapping[str, ObjectInfo]) -> Path:
    """Returns a local folder that holds exactly these `files` of `root`, as links to their copies."""
    for name in files:
        require_local_name(root, name)
    with ThreadPoolExecutor(_FILES_AT_ONCE, "fetch") as threads:
        copies = list(threads.map(lambda name: fetch_file(root / name, files[name]).absolute(), files))

    def link(into: Path) -> None:
        for name, copy in zip(files, copies, strict=True):
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            (into / name).symlink_to(copy)

    return build_once(
        cache_folder() / "folders" / fingerprint_of(sorted(zip(files, map(str, copies), strict=True))), link
    )


def require_local_name(root: Url, name: str) -> None:
    """Refuses a key that would lead out of a local folder, or be taken for another."""
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise InputError(f"{root / name} has a name that no local file can have; rename it")


def _changed(url: Url) -> InputError:
    return InputError(f"{url} was changed while it was downloaded; wait until nothing writes to it, and run again")
