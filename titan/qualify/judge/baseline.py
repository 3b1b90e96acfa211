"""Loads --baseline: the qualification of a healthy cluster, which another cluster must match."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from titan.results.cluster_records import QUALIFICATION_NAME, Samples
from titan.results.verdict import FAIL, PASS
from titan.spec.errors import InputError
from titan.spec.lists import join_limited
from titan.spec.load import DEFAULTS
from titan.spec.record import RunRecord, read_record


def load_baseline(
    source: Path, device_name: str, threads: int | None, work: Mapping[str, Any] | None
) -> tuple[RunRecord, list[Samples]]:
    """Returns the baseline's record and samples. `threads` is set for CPU ranks, and `work` if training will run."""
    path = source / QUALIFICATION_NAME if source.is_dir() else source
    if not path.is_file() or (record := read_record(path)).kind != "qualification":
        raise InputError(
            f"--baseline {source} holds no qualification; give the --out folder of an earlier `titan qualify`"
        )
    if record.stand_in:
        raise InputError(
            f"--baseline {source} ran on the stand-in GPU, so it cannot be a baseline; give one of real GPUs"
        )
    try:
        series = [Samples.model_validate(one) for one in record.summary["series"]]
        verdict, theirs = record.summary["verdict"], dict(record.applied["work"] or {})
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}); qualify that cluster again") from None
    if state := _why_unusable(verdict, record.status, series):
        raise InputError(f"--baseline {source} {state}, so it cannot be a baseline; give a qualification that passed")
    if (name := record.environment.get("device_name")) != device_name:
        raise InputError(f"--baseline {source} is of {name}, and this node has {device_name}; use --marks instead")
    if threads is not None and (had := record.environment.get("threads")) != threads:
        raise InputError(
            f"--baseline {source} had {had} thread(s) per rank, and this has {threads}; give its --nproc, or set "
            f"OMP_NUM_THREADS={had}"
        )
    changed = _differences(theirs, work) if work and theirs else []
    if changed:
        raise InputError(
            f"--baseline {source} trained another job: {join_limited(changed, 4, '; ')}. Give its --config and "
            "overrides, or leave training out with --only"
        )
    return record, series


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    found = []
    for key in sorted({*theirs, *ours}):
        there, here = (side.get(key, DEFAULTS.get(key)) for side in (theirs, ours))
        if there != here:
            found.append(
                f"{key} is {'unset' if there is None else there} there and {'unset' if here is None else here} here"
            )
    return found


def _why_unusable(verdict: str, status: str, series: list[Samples]) -> str:
    if verdict == FAIL:
        return "failed"
    if status != "ok":
        return "did not finish"
    if verdict != PASS:
        return "is undecided"
    return "" if series else "measured no rate"
