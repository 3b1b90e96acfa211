"""Resolves the data settings to sources: lists of files, or names on the hub. It reads no data.

Only a URL needs the network. Its files are downloaded into the cache, unless `fetch` is false: then they have the
right names and sizes, but no content.
"""

import glob
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Literal

from titan.data.sources.folders import MAPPED_TABLE, describes_a_folder, files_under, not_a_file
from titan.data.sources.object_listing import ObjectListing
from titan.data.sources.splits import Selection, select_split
from titan.data.sources.splits import Split as Split
from titan.runtime.remote import Url
from titan.spec.check import mixture_entries
from titan.spec.config import BUILTIN_DATASETS, SYNTHETIC_DATASETS, JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.hints import is_typo
from titan.spec.paths import is_url

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
PLAIN_FORMATS = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst")
CSV_FORMATS = (".csv", ".tsv")
TEXT_FORMATS = (*PLAIN_FORMATS, *JSON_FORMATS, *CSV_FORMATS)
TABLE_FORMATS = (".parquet", ".arrow", ".feather")
TOKEN_FORMATS = (".npy", ".bin", ".ds")
COMPRESSIONS = (".gz", ".zst", ".zstd")
MANIFEST = "titan_tokens.json"
KNOWN_DATASETS = {"c4": "allenai/c4:en:train", "c4_validation": "allenai/c4:en:validation"}
FORMATS_HINT = (
    f"titan reads {' '.join(TEXT_FORMATS)} (also as .gz or .zst), {' '.join(TABLE_FORMATS)}, "
    f"and tokens in {' '.join(TOKEN_FORMATS)}"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# These libraries write an `index.json` beside their shards, which titan would mistake for the data.
_FOREIGN_SHARDS = {
    "litdata": re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin"),
    "MosaicML Streaming (MDS)": re.compile(r".*\.mds(\.\w+)?"),
}


@dataclass(frozen=True)
class Source:
    """One entry of the data settings. Its kind "tokens" is pre-tokenized data, and "text" also covers conversations."""

    kind: Literal["builtin", "synthetic", "hub", "prepared", "tokens", "text"]
    name: str
    files: tuple[Path, ...] = ()
    left_out: tuple[Path, ...] = ()  # not data, or not in the folder's own list of files
    unknown: tuple[Path, ...] = ()  # in no known format
    other_splits: tuple[Path, ...] = ()
    unlabelled: tuple[Path, ...] = ()  # named for no split, while the files beside them are
    urls: tuple[Url, ...] = ()  # where `files` come from, if that is an object store

    @property
    def origins(self) -> set[Path | Url]:
        """Its files, under names that are the same however a setting has spelt them."""
        return set(self.urls or (file.resolve() for file in self.files))

    @property
    def is_remote(self) -> bool:
        """Whether it is on the hub, and not a local folder with the layout of a hub data set."""
        return self.kind == "hub" and not Path(re.split("[:@]", self.name)[0]).is_dir()


def configured_sources(config: JobConfig, split: Split, fetch: bool = True) -> list[tuple[Fraction, Source]]:
    """Returns each source of a split, with its weight in the mixture."""
    section = config.training if split == "train" else config.validation
    by_name = config.training.split_by_name
    if split == "train" and config.training.mixture:
        return [(weight, any_source(name, by_name, fetch)) for weight, name in mixture_entries(config)]
    path = section.dataset_path
    return [(Fraction(1), path_source(path, split, by_name, fetch) if path else named_source(section.dataset))]


def origin_of(config: JobConfig, split: Split) -> Split:
    """Returns the split whose settings name the data of `split`. A holdout comes from the training data."""
    return "train" if config.validation.reads_holdout else split


def any_source(name: str, by_name: bool = True, fetch: bool = True) -> Source:
    """Resolves `name` as a data set if it can be the name of one, and otherwise as a path."""
    return named_source(name) if is_dataset_name(name) else path_source(name, "train", by_name, fetch)


def is_dataset_name(name: str) -> bool:
    """Whether `name` is a built-in data set, a known short name such as "c4", or a hub name."""
    return name in (*BUILTIN_DATASETS, *KNOWN_DATASETS) or is_hub_name(re.split("[:@]", name)[0])


def named_source(name: str) -> Source:
    """Resolves the value of `training.dataset` or `validation.dataset`."""
    if name == "builtin":
        return Source("builtin", name)
    if name in SYNTHETIC_DATASETS:
        return Source("synthetic", name)
    full = KNOWN_DATASETS.get(name, name)
    location, *choices = full.split(":")
    repository = location.partition("@")[0]
    if len(choices) > 2 or not (_HUB_NAME.fullmatch(repository) or (repository and Path(repository).is_dir())):
        raise ConfigError(
            f"unknown data set {name!r}; use {', '.join([*sorted(BUILTIN_DATASETS), *KNOWN_DATASETS])} or a hub "
            "name (OWNER/NAME[:SUBSET[:SPLIT]]), and dataset_path for files"
        )
    return Source("hub", full)


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form OWNER/NAME and does not look like a local path.

    It looks like one if OWNER is a folder here or a typo of one, or if NAME has the extension of a data file.
    """
    return (
        _HUB_NAME.fullmatch(name) is not None
        and not Path(name).parent.exists()
        and not name.lower().endswith((*TEXT_FORMATS, *TABLE_FORMATS, *TOKEN_FORMATS, *COMPRESSIONS, ".model"))
        and not _is_mistyped_path(Path(name))
    )


def _is_mistyped_path(path: Path) -> bool:
    """Whether a folder here holds NAME, and OWNER is a likely typo of that folder's name."""
    return any(is_typo(path.parts[0], found.parts[0]) for found in Path().glob(f"*/{path.name}"))


def format_of(path: Path) -> str | None:
    """Returns the file's extension, ignoring that of any compression. None if titan cannot read that format."""
    stem, dot, ending = path.name.lower().rpartition(".")
    if dot + ending in COMPRESSIONS:
        inner = stem[stem.rfind(".") :]
        return inner if inner in TEXT_FORMATS else None
    return dot + ending if dot + ending in TEXT_FORMATS + TABLE_FORMATS + TOKEN_FORMATS else None


def indexes_of(path: Path) -> list[Path]:
    """Returns the paths where Megatron, OLMo or datatrove would keep the index of this token file."""
    endings = {".bin": [".idx"], ".npy": [".csv.gz"], ".ds": [".ds.index", ".ds.metadata"]}
    return [path.with_name(path.stem + ending) for ending in endings[path.suffix.lower()]]


def path_source(name: str, split: Split = "train", by_name: bool = True, fetch: bool = True) -> Source:
    """Resolves a file, a folder or a glob to its data files, sorted by name.

    With `by_name`, files whose names show that they belong to another split than `split` are left out.
    """
    if is_url(name):
        return _url_source(name, split, by_name, fetch)
    if not (matches := matching_paths(name)):
        raise InputError(f"data path {name} matches no file (from {Path.cwd()}); give a file, a folder or a glob")
    return _source_of(name, matches, split, by_name)


def _url_source(name: str, split: Split, by_name: bool, fetch: bool) -> Source:
    listing = ObjectListing(Url.parse(name))
    if not (matches := matching_paths(listing.pattern)):
        raise InputError(f"data path {name} matches no object; give a file, a folder or a glob")
    try:
        source = _source_of(name, matches, split, by_name)
    except InputError as error:
        raise InputError(listing.with_urls(error.cause), remedy=error.remedy) from None
    source = replace(source, urls=tuple(map(listing.url_of, source.files)))
    if not fetch:
        return source
    indexes = [index for file in source.files for index in indexes_of(file)] if source.kind == "tokens" else []
    return replace(source, files=tuple(listing.fetch(list(source.files), indexes)))


def _source_of(name: str, matches: list[Path], split: Split, by_name: bool) -> Source:
    if len(matches) == 1 and (matches[0] / MANIFEST).is_file():
        return Source("prepared", name, (matches[0],))
    found, left_out = _list_files(matches, split)
    for file in found:
        if file.name == MANIFEST:
            raise InputError(f"{name} holds the prepared folder {file.parent}; name it alone, or in training.mixture")
        if file.name == "index.json":
            _refuse_foreign_shards(file.parent)

    indexes = {index for file, kind in found.items() if kind in TOKEN_FORMATS for index in indexes_of(file)}
    files = [file for file, kind in found.items() if kind and file not in indexes]
    files = [file for file in files if not MAPPED_TABLE.fullmatch(file.name)] or files
    if not files:
        endings = ", ".join(sorted({file.suffix for file in found} - {""})[:10])
        only = f" (only {endings})" if endings else ""
        raise InputError(f"{name} has no data in a known format{only}; {FORMATS_HINT}")
    unknown = [file for file, kind in found.items() if not kind and file not in indexes]
    left_out += sorted(found.keys() - {*files, *indexes, *unknown})
    files, other_splits, unlabelled = select_split(name, files, split) if by_name else Selection(files, [], [])

    n_token_files = sum(found[file] in TOKEN_FORMATS for file in files)
    if 0 < n_token_files < len(files):
        raise InputError(f"{name} holds both text and token files; choose one kind with a glob, or use a mixture")
    if n_token_files:  # Text beside the token files of the splits is their source, so nothing is lost.
        left_out += [file for file in unlabelled if found[file] not in TOKEN_FORMATS]
        unlabelled = [file for file in unlabelled if found[file] in TOKEN_FORMATS]
    skipped = tuple(left_out), tuple(unknown), tuple(other_splits), tuple(unlabelled)
    return Source("tokens" if n_token_files else "text", name, tuple(files), *skipped)


def _list_files(matches: list[Path], split: Split) -> tuple[dict[Path, str | None], list[Path]]:
    """Returns the format of each file in or among the `matches`, and the files that are known not to be data."""
    formats: dict[Path, str | None] = {}
    left_out: list[Path] = []
    folder = None
    for match in matches:
        if folder and match.is_relative_to(folder):  # `**` matches a folder and all that is in it
            continue
        if len(matches) > 1 and describes_a_folder(match):
            continue
        if match.is_file():
            formats[match] = format_of(match)
        elif match.is_dir():
            folder = match
            formats |= {file: format_of(file) for file in files_under(folder, split, left_out)}
        else:
            raise not_a_file(match)
    return formats, left_out


def matching_paths(name: str) -> list[Path]:
    """Returns the paths that `name` stands for: itself, a Megatron prefix, or the matches of a glob."""
    path = Path(ObjectListing(Url.parse(name)).pattern if is_url(name) else name).expanduser()
    if path.exists():
        return [path]
    # Megatron names a data set by the common prefix of its two files.
    if Path(f"{path}.idx").exists() and Path(f"{path}.bin").exists():
        return [Path(f"{path}.bin")]
    return sorted(map(Path, glob.glob(str(path), recursive=True)))


def _refuse_foreign_shards(folder: Path) -> None:
    for library, pattern in _FOREIGN_SHARDS.items():
        if any(pattern.fullmatch(file.name) for file in folder.iterdir()):
            raise InputError(
                f"{folder} holds shards of {library}, which titan does not read; load them with that library, and "
                "save the text as JSON Lines or the ids with numpy.save"
            )
