"""Finds out whether a full disk caused an error, and which folder is full."""

import os
import subprocess
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from titan.spec.errors import DISK_FULL_ERRNOS, InputError, TitanError, WriteError
from titan.torch_private import COMPILER_PACKAGES

# The folders that libraries write to without being asked. The compilers' folders default to the first.
_SCRATCH_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SCRATCH_REMEDY = "make room there, or point that variable elsewhere"


def full_disk(error: BaseException | None) -> TitanError | None:
    """Returns the error for the full disk that caused `error`, or None. It also looks at the errors wrapped inside."""
    chain = []
    while error is not None:
        chain.append(error)
        error = error.__cause__ or error.__context__
    for each in chain:
        if isinstance(each, WriteError):
            return each
        if isinstance(each, OSError) and each.errno in DISK_FULL_ERRNOS and each.filename:
            return WriteError(each.errno, each.strerror, each.filename)
        if isinstance(each, FileNotFoundError) and _was_raised_by_tempfile(each):
            remedy = "make room in one of them, or name another in TMPDIR"
            return TitanError(each.strerror, remedy=remedy, kind="write_error")
    unnamed = [each for each in chain if isinstance(each, OSError) and each.errno in DISK_FULL_ERRNOS]
    # A compiler is another process, and its error has no errno. So try whether its folders take a write.
    if (unnamed or any(map(_is_from_a_compiler, chain))) and (problem := _full_scratch_folders()):
        return problem
    if unnamed:
        cause = f"cannot write a library's file, probably in {_name_folders(_scratch_folders())}: {unnamed[0].strerror}"
        return TitanError(cause, remedy=_SCRATCH_REMEDY, kind="write_error")
    return None


def check_writable(folder: Path, key: str = "job.dump_folder") -> None:
    """Refuses a folder that cannot be created or written to. It creates nothing."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{key}: {nearest} is not a folder that you can write to; choose another")


def _was_raised_by_tempfile(error: OSError) -> bool:
    """Whether `tempfile` found no folder that it can write to. Its other errors name a file."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals is vars(tempfile) and error.filename is None


def _is_from_a_compiler(error: BaseException) -> bool:
    return isinstance(error, subprocess.CalledProcessError) or type(error).__module__.startswith(COMPILER_PACKAGES)


def _scratch_folders() -> dict[str, str]:
    """Returns the folders by the environment variable that sets each."""
    folders = {name: os.environ[name] for name in _SCRATCH_VARIABLES if os.environ.get(name)}
    with suppress(OSError):
        folders["TMPDIR"] = tempfile.gettempdir()
    return folders


def _full_scratch_folders() -> TitanError | None:
    full, reason = {}, None
    for name, folder in _scratch_folders().items():
        if refusal := _try_writing(folder):
            full[name], reason = folder, refusal.strerror
    if not full:
        return None
    return TitanError(f"cannot write in {_name_folders(full)}: {reason}", remedy=_SCRATCH_REMEDY, kind="write_error")


def _name_folders(folders: dict[str, str]) -> str:
    return " or ".join(f"{folder} ({name})" for name, folder in folders.items())


def _try_writing(folder: str) -> OSError | None:
    """Returns the error if the folder has no room for 1 MiB. It really writes, as free space does not show a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error if error.errno in DISK_FULL_ERRNOS else None
    return None
