"""`sweep.json`: what a sweep set out to run, so that it can continue and so that a missing launch shows."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from titan.spec.files import parse_format, read_json_object
from titan.spec.record import new_run_id

MANIFEST_NAME = "sweep.json"
FORMAT_VERSION = 1


class PlannedCase(BaseModel):
    repeats: int
    settings: dict[str, Any]


class SweepManifest(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=new_run_id)
    cases: dict[str, PlannedCase]


def read_manifest(path: Path) -> SweepManifest:
    remedy = "remove it and run the sweep again"
    return parse_format(SweepManifest, FORMAT_VERSION, read_json_object(path, remedy), path, remedy)
