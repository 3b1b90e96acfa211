"""Reads `sweep.json`, which lists what a sweep planned to run. It lets a sweep resume, and reveals missing launches."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from titan.spec.files import parse_format, read_json_object
from titan.spec.record import new_run_id

MANIFEST_NAME = "sweep.json"
FORMAT_VERSION = 1
_OPTIONAL = ("inputs", "software", "seeds", "rank_by")


class _Part(BaseModel):
    @model_serializer(mode="wrap")
    def _without_empty_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the optional fields, so that a file without them is written as it was read."""
        return {key: value for key, value in serialize(self).items() if value or key not in _OPTIONAL}


class PlannedCase(_Part):
    repeats: int
    settings: dict[str, Any]
    inputs: dict[str, str] = {}  # fingerprints of the files that the case reads
    seeds: list[int] = []  # of each repeat; empty if all have the seed of `settings`


class SweepManifest(_Part):
    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=new_run_id)
    cases: dict[str, PlannedCase]
    software: dict[str, str] = {}  # fingerprints of the software that the launches ran; empty if unknown
    rank_by: str | None = None  # the metric that picks the winner, if the sweep names one


def read_manifest(path: Path) -> SweepManifest:
    remedy = "remove it and run the sweep again"
    return parse_format(SweepManifest, FORMAT_VERSION, read_json_object(path, remedy), path, remedy)
