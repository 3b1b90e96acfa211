"""What the data settings point to. Nothing here reads data or uses the network."""

import glob
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError

Split = Literal["train", "validation"]

TEXT_FORMATS = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
TABLE_FORMATS = (".parquet", ".arrow", ".feather")
TOKEN_FORMATS = (".npy", ".bin")
COMPRESSIONS = (".gz", ".zst", ".zstd")
MANIFEST = "titan_tokens.json"
KNOWN_DATASETS = {"c4": "allenai/c4:en:train", "c4_validation": "allenai/c4:en:validation"}
FORMATS_HINT = (
    f"titan reads {' '.join(TEXT_FORMATS)} (also as .gz or .zst), {' '.join(TABLE_FORMATS)}, "
    f"and tokens in {' '.join(TOKEN_FORMATS)}"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# What lies beside the data in a downloaded or saved data set.
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    kind: Literal["builtin", "synthetic", "hub", "prepared", "tokens", "text"]
    name: str
    files: tuple[Path, ...] = ()
    left_out: tuple[Path, ...] = ()

    @property
    def is_remote(self) -> bool:
        """On the hub, and no local folder that is laid out like a data set there."""
        return self.kind == "hub" and not Path(re.split("[:@]", self.name)[0]).is_dir()


def configured_sources(config: JobConfig, split: Split) -> list[tuple[Fraction, Source]]:
    """Each source of a split with its weight."""
    section = config.training if split == "train" else config.validation
    if split == "train" and config.training.mixture:
        if section.dataset_path:
            raise ConfigError("training.mixture and training.dataset_path are both set; move the path into the mixture")
        return [_weighted(entry) for entry in config.training.mixture]
    source = path_source(section.dataset_path) if section.dataset_path else named_source(section.dataset)
    return [(Fraction(1), source)]


def _weighted(entry: str) -> tuple[Fraction, Source]:
    parts = re.fullmatch(r"\s*(\d*\.?\d+)\s*:\s*(\S.*?)\s*", entry)
    if not parts or not Fraction(parts[1]):
        raise ConfigError(f'training.mixture entry {entry!r} should be WEIGHT:SOURCE with a weight above 0, as "3:c4"')
    return Fraction(parts[1]), any_source(parts[2])


def any_source(name: str) -> Source:
    """A data set if `name` can be the name of one, else a path."""
    if name in ("builtin", "synthetic", *KNOWN_DATASETS) or is_hub_name(re.split("[:@]", name)[0]):
        return named_source(name)
    return path_source(name)


def named_source(name: str) -> Source:
    if name == "builtin":
        return Source("builtin", name)
    if name == "synthetic":
        return Source("synthetic", name)
    location, *choices = (full := KNOWN_DATASETS.get(name, name)).split(":")
    repository = location.partition("@")[0]
    if len(choices) > 2 or not (_HUB_NAME.fullmatch(repository) or (repository and Path(repository).is_dir())):
        raise ConfigError(
            f"unknown data set {name!r}; use builtin, synthetic, {', '.join(KNOWN_DATASETS)} or a hub name "
            "(OWNER/NAME[:SUBSET[:SPLIT]]), and dataset_path for files"
        )
    return Source("hub", full)


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless it reads as a path: OWNER is a folder here, or NAME ends as a file does."""
    return (
        _HUB_NAME.fullmatch(name) is not None
        and not Path(name).parent.exists()
        and not name.lower().endswith((*TEXT_FORMATS, *TABLE_FORMATS, *TOKEN_FORMATS, *COMPRESSIONS, ".model"))
    )


def format_of(path: Path) -> str | None:
    """The extension under any compression, if it is one that can be read."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        inner = Path(path.stem).suffix.lower()
        return inner if inner in TEXT_FORMATS else None
    return suffix if suffix in TEXT_FORMATS + TABLE_FORMATS + TOKEN_FORMATS else None


def path_source(name: str) -> Source:
    """A file, a folder with everything under it, or a glob. Files come in the order of their names."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise InputError(f"data path {name} matches no file (from {Path.cwd()}); give a file, a folder or a glob")
    if len(matches) == 1 and (matches[0] / MANIFEST).is_file():
        return Source("prepared", name, (matches[0],))
    inside = {file for match in matches if match.is_dir() for file in _files_under(match)}
    found = sorted(inside | {match for match in matches if not match.is_dir()})
    for file in found:
        if file.name == MANIFEST:
            raise InputError(f"{name} holds the prepared folder {file.parent}; name it alone, or in training.mixture")
        if not file.is_file():
            raise InputError(f"{file} is a broken link or not a regular file; restore it or remove it")
    files = [file for file in found if format_of(file) and not (file in inside and _NOT_DATA.fullmatch(file.name))]
    if not files:
        raise InputError(f"{name} has no data in a known format; {FORMATS_HINT}")
    are_tokens = {format_of(file) in TOKEN_FORMATS for file in files}
    if len(are_tokens) > 1:
        raise InputError(f"{name} holds both text and token files; choose one kind with a glob, or use a mixture")
    left_out = sorted(set(found) - set(files))
    return Source("tokens" if True in are_tokens else "text", name, tuple(files), tuple(left_out))


def _files_under(folder: Path) -> list[Path]:
    # Unlike Path.rglob, this follows links to folders and passes over hidden files.
    paths = map(Path, glob.glob(f"{glob.escape(str(folder))}/**", recursive=True))
    return [path for path in paths if not path.is_dir()]
