"""The earliest manifest of each format opens with every field filled in, and is never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from titan.data.store.manifest import read_manifest
from titan.spec.errors import InputError

TEXT_FOLDER = Path(__file__).parent / "fixtures/prepared_v1"
CHAT_FOLDER = Path(__file__).parents[1] / "chat/fixtures/prepared_v2"
ADDED_FOR_TEXT = {"documents_sha256": None, "adds_bos": True, "adds_eos": True, "doubled_markers": 0, "chat": None}


@pytest.mark.parametrize(("folder", "added"), [(TEXT_FOLDER, ADDED_FOR_TEXT), (CHAT_FOLDER, {})])
def test_the_earliest_manifest_keeps_its_fields_and_gets_the_missing_ones(folder, added):
    stored = (folder / "titan_tokens.json").read_text()
    assert read_manifest(folder).model_dump() == json.loads(stored) | added | {"reader_version": 1}
    assert (folder / "titan_tokens.json").read_text() == stored


def test_a_field_that_its_format_always_had_is_not_filled_in(tmp_path):
    manifest = shutil.copytree(CHAT_FOLDER, tmp_path / "folder") / "titan_tokens.json"
    fields = json.loads(manifest.read_text())
    del fields["chat"]
    manifest.write_text(json.dumps(fields))
    with pytest.raises(InputError, match="is damaged: chat"):
        read_manifest(manifest.parent)
