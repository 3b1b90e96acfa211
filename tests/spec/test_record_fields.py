"""The declared types of a record's keys describe the records that exist, and never get in the way of reading one."""

import json
import re

import pytest
from pydantic import ConfigDict, TypeAdapter

from tests.tiny import ROOT
from titan.spec.record import RunRecord, read_record
from titan.spec.record_fields import Applied, Summary, WindowRow

RECORDS = sorted(path for folder in ("benchmarks", "tests") for path in (ROOT / folder).rglob("run*.json"))


def assert_has_declared_types(record):
    for kind, value in ((Applied, record.applied), (Summary, record.summary), (list[WindowRow], record.windows)):
        TypeAdapter(list[kind], config=ConfigDict(extra="forbid", strict=True)).validate_python([value])


def test_every_committed_record_has_only_declared_keys_with_their_types():
    assert len(RECORDS) > 100
    for path in RECORDS:
        assert_has_declared_types(read_record(path))


def test_a_record_with_unknown_keys_and_other_types_opens_whole(tmp_path):
    parts = {"summary": {"mfu": "high", "new": [1]}, "applied": {"new": 2}, "windows": [{"step": 0.5, "new": 3}]}
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1} | parts))
    read_record(tmp_path).write(tmp_path / "again.json")
    assert RunRecord.model_dump(read_record(tmp_path / "again.json"), include=set(parts)) == parts


@pytest.mark.parametrize("kind", [Applied, Summary, WindowRow])
def test_the_manual_names_every_key(kind):
    manual = " ".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    assert (
        sorted(kind.__annotations__.keys() - set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", manual))))) == []
    )
