"""`sweep.json`: what a sweep set out to run, so that it can continue and so that a missing launch shows."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from titan.spec.errors import InputError
from titan.spec.files import read_text
from titan.spec.record import new_run_id

MANIFEST_NAME = "sweep.json"
FORMAT_VERSION = 1


class PlannedCase(BaseModel):
    repeats: int
    settings: dict[str, Any]


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class SweepManifest(_Versioned):
    id: str = Field(default_factory=new_run_id)
    cases: dict[str, PlannedCase]


def read_manifest(path: Path) -> SweepManifest:
    text = read_text(path)
    try:
        if (version := _Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, and this titan reads up to {FORMAT_VERSION}; upgrade titan")
        return SweepManifest.model_validate_json(text)
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({error.errors()[0]['msg']}); remove it and run the sweep again") from None
