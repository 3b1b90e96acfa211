"""Reports the files of a source that are not read, and refuses the source if they are more than a small share."""

import logging
import mimetypes
from collections.abc import Iterable, Sequence
from pathlib import Path

from titan.data.sources.resolve import FORMATS_HINT, Source
from titan.data.sources.splits import READ_ALL
from titan.spec.errors import InputError
from titan.spec.lists import join_limited

log = logging.getLogger(__name__)

# Scripts and logs often lie beside a data set. A few are ignored; many of them may be the data itself.
_COMPANIONS = (".py", ".ipynb", ".sh", ".pkl", ".yaml", ".yml", ".toml", ".log", ".lock", ".md5", ".sha256")
_TOKENIZER_FILES = (".model", ".vocab")
_MEDIA = ("image/", "audio/", "video/", "font/")
_MAX_COMPANION_BYTES = 1 << 16
_MAX_NOTE_BYTES = 1 << 10  # a note or a list of checksums beside a tiny data set


def check_skipped_files(source: Source, max_share: float) -> None:
    """Raises if more than `max_share` of the bytes are in an unknown format, or belong to no split."""
    unknown = [file for file in source.unknown if not _holds_no_text(file)]
    if not (unknown or source.unlabelled):
        return
    read_bytes = _size(source.files)
    companions = [file for file in unknown if file.suffix.lower() in _COMPANIONS]
    if _size(companions) <= min(_MAX_COMPANION_BYTES, read_bytes):
        unknown = sorted(set(unknown) - set(companions))
    for files, cause, remedy in (
        (unknown, "are in no known format", f"convert them ({FORMATS_HINT}), choose the files with a glob"),
        (source.unlabelled, "belong to none of its splits by name", f"name the training files alone, {READ_ALL}"),
    ):
        size = _size(files)
        if size > max(max_share * (size + read_bytes), min(_MAX_NOTE_BYTES, read_bytes / 2)):
            raise InputError(
                f"{source.name}: {size / (size + read_bytes):.0%} of the bytes {cause}, and would be left out: "
                f"{_names(files)}; {remedy}, or to leave those out raise training.max_left_out from {max_share:g}"
            )


def report_skipped_files(source: Source) -> None:
    """Logs a warning that names the files of the source that are not read."""
    if source.other_splits:
        log.warning("%s: left out as other splits: %s", source.name, _names(source.other_splits))
    if unread := sorted({*source.left_out, *source.unknown, *source.unlabelled}):
        reasons = "not data, of another split, or in no known format"
        log.warning("%s: left out as %s: %s", source.name, reasons, _names(unread))


def _holds_no_text(file: Path) -> bool:
    return file.suffix.lower() in _TOKENIZER_FILES or (mimetypes.guess_type(file.name)[0] or "").startswith(_MEDIA)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _names(files: Sequence[Path]) -> str:
    return join_limited([file.name for file in files], 5, ", ")
