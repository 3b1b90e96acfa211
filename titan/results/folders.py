"""Finds the files of a results folder that may hold results."""

import os
from collections.abc import Iterator
from pathlib import Path

from titan.results.cluster_records import QUALIFICATION_NAME
from titan.results.manifest import MANIFEST_NAME
from titan.spec.errors import InputError


def result_files(source: Path) -> Iterator[Path]:
    """Yields the JSON files in name order, a folder's own before those below it. Hidden folders are skipped.

    Linked folders come last, and no folder is read twice. A link to a folder above it, such as `..`, is not followed,
    since it would mix in the results of other runs.
    """
    if not source.is_dir():
        yield source
        return
    roots, seen = [source], set[Path]()
    for root in roots:  # grows as links are found
        for name, below, files in os.walk(root, onerror=_refuse):
            folder = Path(name)
            if (real := folder.resolve()) in seen:
                below.clear()
                continue
            seen.add(real)
            # What a run keeps beside its records (traces, checkpoints) can be large and holds no results.
            is_dump_folder = "runs" in below and any((folder / "runs").glob("*/run.json"))
            skipped = {"profile_traces", "checkpoint", "tb"} if is_dump_folder else set()
            if QUALIFICATION_NAME in files:  # it summarizes its launches, so only earlier qualifications are read there
                skipped.add("launches")
                yield from sorted(folder.glob(f"launches/*/{QUALIFICATION_NAME}"))
            below[:] = sorted(one for one in below if not one.startswith(".") and one not in skipped)
            for link in (folder / one for one in below if (folder / one).is_symlink()):
                if not any(inner.is_relative_to(link.resolve()) for inner in (real, source.resolve())):
                    roots.append(link)
            for file in sorted(files, key=lambda one: (one != MANIFEST_NAME, one)):
                if file.endswith(".json") and not file.startswith(".") and not (folder / file).is_fifo():
                    yield folder / file


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}; check its permissions")
