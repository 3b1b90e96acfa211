"""Refuses to continue a sweep whose finished launches ran other software or read other input files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from titan.bench.provenance import COMMIT, TORCH
from titan.spec.errors import InputError
from titan.spec.record import RunRecord


def first_change(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Describes the first difference between two fingerprints. Returns "" if they agree."""
    for key in {**now, **before}:
        if before.get(key) != now.get(key):
            return f"another {key} ({before.get(key, 'none')} then, {now.get(key, 'none')} now)"
    return ""


def change_in_records(records: Sequence[RunRecord], now: Mapping[str, str]) -> str:
    """Compares `now` with the commit and the torch version in the records, which may have been copied in."""
    for record in records:
        recorded = {COMMIT: record.environment.get("git_commit"), TORCH: record.environment.get("torch")}
        for key, value in recorded.items():
            # torch names its build, as in +cu130, and its package's metadata may not.
            if value and key in now and str(value).partition("+")[0] != now[key].partition("+")[0]:
                return first_change({key: str(value)}, {key: now[key]})
    return ""


def stale_error(out: Path, change: str) -> InputError:
    return InputError(
        f"{out} holds launches with {change}, whose figures would pass for new ones; choose another --out. "
        f"`titan report {out}` shows the old figures"
    )
