"""Finds the split of each file from its name, as in `train.jsonl`, `wiki.valid.txt` or `test/0.bin`."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from titan.spec.errors import InputError
from titan.spec.lists import join_limited

Split = Literal["train", "validation"]

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "validate", "valid", "val", "dev", "eval", "evaluation", "holdout", "heldout"),
    "test": ("test", "tests", "testing"),
}
READ_ALL = "set training.split_by_name=false to read everything"
_SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}
# In a file name, these words are a topic as often as a split.
_TOPIC_WORDS = ("training", "validate", "dev", "evaluation", "tests", "testing")
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF)})(?:data)?(?:set)?(?![a-z])")
_FILLER = re.compile(r"(?<![a-z])(of|part|shard|data|set|dataset|split)(?![a-z])|[\W\d_]+")
_FEW_FILES = 4  # With more text files than this, their names are titles and not splits.


class Selection(NamedTuple):
    """The files of a source, divided by whether they belong to the wanted split."""

    chosen: list[Path]
    other_splits: list[Path]
    unlabelled: list[Path]  # named for no split; not read, because the other files form a full set of splits


class _Label(NamedTuple):
    """A split word, such as "valid", in the name of a file or of a folder above it."""

    word: str
    parent: tuple[str, ...]
    rest: str  # the name without that word and without numbers
    kind: Literal["folder", "document", "text", "records"]
    is_first_word: bool

    @property
    def split(self) -> str:
        return _SPLIT_OF[self.word]


def split_of(name: str) -> str | None:
    """Returns "train", "validation" or "test" if `name` is a usual word for that split."""
    return _SPLIT_OF.get(name.strip().lower())


def select_split(name: str, files: Sequence[Path], split: Split) -> Selection:
    """Selects the files for `split`. Raises if their names leave that in doubt; errors call the source `name`."""
    splits, doubtful = _splits_of(files)
    found = {splits.get(file) for file in files}
    if split == "train" and doubtful:
        raise InputError(
            f"{name} holds {join_limited([file.name for file in doubtful], 5, ', ')}, which may be held-out data; "
            f"choose the training files with a glob, or {READ_ALL}"
        )
    if len(found) == 1:  # the user has pointed at one split, or there are none
        return Selection(list(files), [], [])
    has_both_sides = "train" in found and not found.isdisjoint(("validation", "test"))
    if split == "train":
        default = None if has_both_sides else "train"
        chosen = [file for file in files if splits.get(file, default) == "train"]
    elif "validation" in found or "train" in found:
        chosen = [file for file in files if splits.get(file) == "validation"]
    else:
        chosen = list(files)
    if not chosen:
        example = next((file for file in files if splits.get(file) != "train"), files[0])
        raise InputError(
            f"{name} holds the splits {', '.join(sorted(filter(None, found)))}, and does not say which is for "
            f"{'training' if split == 'train' else split}; name its files or folder, such as {example}"
        )
    unread = set(files) - set(chosen)
    # Where no file is called train, those without a label are the training split.
    unlabelled = [file for file in files if file in unread and file not in splits and "train" in found]
    return Selection(chosen, sorted(unread - set(unlabelled)), unlabelled)


def _splits_of(files: Sequence[Path]) -> tuple[dict[Path, str], list[Path]]:
    """Returns the split of each file that has one, and the doubtful files.

    A file is doubtful if its name suggests held-out data, but no other name confirms that the source has splits.
    """
    root = os.path.commonpath([os.path.dirname(min(files)), os.path.dirname(max(files))])
    parts = {file: tuple(str(file).removeprefix(root).strip(os.sep).lower().split(os.sep)) for file in files}
    labels = {file: _labels_of(parts[file]) for file in files}
    labels = {file: found for file, found in labels.items() if found}
    are_all_labelled = len(labels) == len(files)
    if not labels or (are_all_labelled and _are_one_split(labels)):
        return {}, []
    # Groups the names that differ only in their split word, and collects those words. None means no such word.
    siblings: dict[tuple[tuple[str, ...], str], set[str | None]] = defaultdict(set)
    for file in files:
        for label in labels.get(file, ()):
            siblings[label.parent, label.rest].add(label.word)
        if file not in labels:
            siblings[parts[file][:-1], _FILLER.sub("", _stem(parts[file][-1]))].add(None)

    splits = {}
    for file, found in labels.items():
        certain = [
            label.split for label in found if _is_certain(label, siblings[label.parent, label.rest], are_all_labelled)
        ]
        if certain:
            splits[file] = next((split for split in certain if split != "train"), "train")
    has_train = "train" in splits.values() or any(
        found[-1].split == "train" and (are_all_labelled or found[-1].kind == "records") for found in labels.values()
    )
    doubtful = []
    for file in [file for file in labels if file not in splits]:
        label = labels[file][-1]
        if has_train and (are_all_labelled or label.kind in ("text", "records")):
            splits[file] = label.split
        elif _is_doubtful(label, len(files)):
            doubtful.append(file)
    return splits, doubtful


def _are_one_split(labels: dict[Path, list[_Label]]) -> bool:
    return len({label.split for found in labels.values() for label in found}) == 1


def _is_certain(label: _Label, siblings: set[str | None], are_all_labelled: bool) -> bool:
    """Whether the label names a split and not a topic, judging by the `siblings` that differ only in that word."""
    others = {word for word in siblings if word is None or _SPLIT_OF[word] != label.split}
    if label.kind == "document":
        return False
    if label.rest:  # `a_train` beside `a_test`, or `a` beside `a_test`
        return bool(others)
    if words := others - {None}:
        return are_all_labelled or label.kind == "records" or not {label.word, *words}.issubset(_TOPIC_WORDS)
    if label.kind == "records":
        return True
    return not label.parent and (label.word not in _TOPIC_WORDS or (label.word, label.kind) == ("dev", "text"))


def _is_doubtful(label: _Label, files: int) -> bool:
    """Whether an unconfirmed label may mean held-out data, as in `maths_test.jsonl` but not `dev_blog.jsonl`."""
    if label.split == "train" or (label.is_first_word and label.word in _TOPIC_WORDS):
        return False
    return label.kind == "records" or (label.kind == "text" and files <= _FEW_FILES and not label.parent)


def _labels_of(parts: tuple[str, ...]) -> list[_Label]:
    """Returns a label for each part of a path whose name has the word of exactly one split."""
    labels = []
    for depth, part in enumerate(parts):
        is_folder = depth < len(parts) - 1
        name = re.sub(r"(held|hold)[\W_]out", r"\1out", part if is_folder else _stem(part))
        words = _WORD.findall(name)
        if len({_SPLIT_OF[word] for word in words}) == 1:
            rest, is_first = _FILLER.sub("", _WORD.sub("", name)), name.startswith(words[0])
            labels.append(_Label(words[0], parts[:depth], rest, "folder" if is_folder else _kind_of(part), is_first))
    return labels


def _kind_of(name: str) -> Literal["document", "text", "records"]:
    """Classifies a file. Markdown is one document with a title; plain text may be that, or a whole split."""
    ending = name.removeprefix(_stem(name))
    if ending.startswith((".md", ".markdown", ".rst")):
        return "document"
    return "text" if ending.startswith((".txt", ".text")) else "records"


def _stem(name: str) -> str:
    return re.sub(r"\.\w+$", "", re.sub(r"\.(gz|zstd?)$", "", name))
