"""Joins the rows of a table of token ids into one token file in the cache, so that they can be memory-mapped."""

import contextlib
import logging
from pathlib import Path

from titan.data.file_hashes import content_hashes, require_unchanged
from titan.data.records.columns import log_chosen_column
from titan.data.records.id_rows import id_column, read_id_rows
from titan.data.sources.resolve import Source
from titan.data.store.token_files import TokenFile, scan_token_files
from titan.data.store.writer import HashedFile
from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError
from titan.spec.files import write_atomically

log = logging.getLogger(__name__)

# Raise this when the same rows would give other ids.
_VERSION = 2


def joined_ids(source: Source, wanted: str | None) -> TokenFile:
    """Returns the cached token file of a source of id tables. `wanted` is the column, if the user named one."""
    column = id_column(source.files, wanted)
    assert column is not None
    log_chosen_column("token ids", column)
    hashes = content_hashes(source.files)

    def write(into: Path) -> None:
        log.info("Joining the ids of %s", source.name)
        with HashedFile(into / "ids.bin") as file:
            for path in source.files:
                for ids in read_id_rows(path, column, is_confirmed=bool(wanted)):
                    file.write(ids)
                    note_progress()
        require_unchanged(source.files, hashes)
        write_atomically(into / "sha256", file.sha256)

    folder = build_once(cache_folder() / "tokens" / fingerprint_of("ids", _VERSION, wanted, column, hashes), write)
    with contextlib.suppress(FileNotFoundError):
        joined = TokenFile(folder / "ids.bin", "<u4", 0, (folder / "ids.bin").stat().st_size // 4)
        [(digest, _)] = scan_token_files([joined])
        if digest.encode() == (folder / "sha256").read_bytes():
            return joined
    raise InputError(f"the cache entry of {source.name} is cut short or changed; delete {folder} and run again")
