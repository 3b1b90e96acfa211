"""Lists the data files of a folder. If `datasets` saved the folder, its own list of files is used."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from titan.data.sources.splits import Split, split_of
from titan.spec.errors import InputError
from titan.spec.files import read_json, read_text
from titan.spec.record import RECORD_NAME

# The cache files that `Dataset.map` and `Dataset.filter` leave beside the original table.
MAPPED_TABLE = re.compile(r"cache-[0-9a-f]{16,}(_\d+_of_\d+)?\.arrow")
# Files beside the data in a downloaded or saved data set.
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state|metadata)\.json", re.IGNORECASE)


def files_under(folder: Path, split: Split, left_out: list[Path]) -> Iterator[Path]:
    """Yields the folder's files, recursively, in the order of their names or of the folder's own list.

    It follows links and ignores hidden files. Files that are known not to be data are appended to `left_out`.
    """
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing if entry.name[0] != "." and entry.name != "lost+found"}
        folders = {name for name, entry in entries.items() if entry.is_dir()}
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions and its links") from None
    stated = _listed(folder, "state.json", "_data_files") if "state.json" in entries else None
    splits = _listed(folder, "dataset_dict.json", "splits") if "dataset_dict.json" in entries else None
    if splits:
        stated = [_chosen_split(folder, splits, split)]
    if stated is not None:
        if missing := [name for name in stated if name not in entries]:
            raise InputError(f"{folder} lists {missing[0]} as its data, and it is missing; copy the whole folder")
        left_out += [folder / name for name in sorted(entries.keys() - set(stated)) if not _NOT_DATA.fullmatch(name)]
    for name in sorted(entries) if stated is None else stated:
        if name in folders and _holds_runs(folder / name):
            continue
        if name in folders:
            yield from files_under(folder / name, split, left_out)
        elif not entries[name].is_file():
            raise not_a_file(folder / name)
        elif _NOT_DATA.fullmatch(name):
            left_out.append(folder / name)
        else:
            yield folder / name


def _holds_runs(folder: Path) -> bool:
    """Whether titan wrote runs into the folder, as into `outputs` when the data path is the working folder."""
    return (folder / "runs").is_dir() and any(folder.glob(f"runs/*/{RECORD_NAME}"))


def describes_a_folder(file: Path) -> bool:
    """Whether the file is metadata that `save_to_disk` of `datasets` wrote beside the data."""
    is_state = file.name == "state.json" and file.with_name("dataset_info.json").exists()
    return is_state or file.name in ("dataset_info.json", "dataset_dict.json")


def not_a_file(path: Path) -> InputError:
    """Returns the error for a path that is neither a regular file nor a folder."""
    return InputError(f"{path} is a broken link or not a regular file; restore it or remove it")


def _listed(folder: Path, name: str, key: str) -> list[str] | None:
    """Returns the files or the splits that `save_to_disk` listed under `key`.

    None if another program wrote the file.
    """
    path, remedy = folder / name, "restore it, or name the data files with a glob"
    if f'"{key}"' not in read_text(path):
        return None
    try:
        return [str(item["filename"] if isinstance(item, dict) else item) for item in read_json(path, remedy)[key]]
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged; {remedy}") from None


def _chosen_split(folder: Path, splits: list[str], split: Split) -> str:
    """Returns the name of the subfolder of a saved `DatasetDict` that holds `split`."""
    # `datasets` calls the only split of a held-out file "train" as well.
    fitting = splits if len(splits) == 1 else [name for name in splits if split_of(name) == split]
    if len(fitting) != 1:
        likeliest = ["train", None, "validation", "test"] if split == "train" else ["validation", "test", None, "train"]
        example = min(splits, key=lambda name: likeliest.index(split_of(name)))
        raise InputError(
            f"{folder} holds the splits {', '.join(splits)}, and does not say which is for "
            f"{'training' if split == 'train' else split}; name its folder, such as {folder / example}"
        )
    return fitting[0]
