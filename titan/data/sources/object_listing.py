"""Lays out the data in an object store as local files, so that it is chosen and read by the rules for a disk.

Files are chosen by name and size, in an outline of the listing whose files are holes. Only the chosen ones are fetched.
"""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.runtime.remote import ObjectInfo, Url
from titan.runtime.remote_cache import fetch_file, fetch_folder, require_local_name

# These say which files of a folder are its data, so the outline has their content.
_LISTS_OF_FILES = ("state.json", "dataset_dict.json")


class ObjectListing:
    """The objects that the URL of a file, a folder, a glob or a Megatron prefix may stand for."""

    def __init__(self, url: Url) -> None:
        self._url, self._bucket = url, Url(url.bucket, "")
        self._files = _without_folder_marks(self._candidates())
        key = fingerprint_of(url.bucket, self._files)
        self._root = build_once(cache_folder().absolute() / "listings" / key, self._outline)

    @property
    def pattern(self) -> str:
        """The URL as a local path or glob, within the outline."""
        path = self._root / self._url.key
        return str(path if path.exists() else Path(glob.escape(str(self._root))) / self._url.key)

    def url_of(self, path: Path) -> Url:
        return self._bucket / path.relative_to(self._root).as_posix()

    def with_urls(self, message: str) -> str:
        return message.replace(str(self._root), str(self._bucket))

    def fetch(self, paths: list[Path], beside: Iterable[Path] = ()) -> list[Path]:
        """Returns real copies of the outline's files or folders `paths`. Those of `beside` that exist come along."""
        files = [file for path in (*paths, *beside) for file in (path.rglob("*") if path.is_dir() else [path])]
        keys = [self.url_of(file).key for file in files if file.is_file()]
        root = fetch_folder(self._bucket, {key: self._files[key] for key in keys})
        return [root / path.relative_to(self._root) for path in paths]

    def _candidates(self) -> dict[str, ObjectInfo]:
        key = self._url.key
        if not key or glob.has_magic(key):
            start = re.split(r"[*?\[]", key)[0]
            # A token file's index has the same name up to the extension.
            return self._bucket.files(os.path.splitext(start)[0])
        return self._bucket.files(f"{key}/") or self._bucket.files(os.path.splitext(key)[0] + ".")

    def _outline(self, into: Path) -> None:
        for key, info in self._files.items():
            require_local_name(self._bucket, key)
            (path := into / key).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                if path.name in _LISTS_OF_FILES:
                    file.write(fetch_file(self._bucket / key, info).read_bytes())
                file.truncate(info.size)


def _without_folder_marks(files: dict[str, ObjectInfo]) -> dict[str, ObjectInfo]:
    """Leaves out the empty objects that some tools write under a folder's own name."""
    folders = {str(folder) for name in {os.path.dirname(key) for key in files} for folder in Path(name, "_").parents}
    return {key: info for key, info in files.items() if info.size or key not in folders}
