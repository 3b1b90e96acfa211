"""Upgrades the manifests that earlier releases wrote, so that the rest of the code sees every field.

`tests/data/fixtures/prepared_v1` and `tests/chat/fixtures/prepared_v2` hold the earliest folder of each format.
"""

from typing import Any

# Fields that were added to a format without raising its version, each with the value that its absence means.
_ADDED_TO_FORMAT_2: dict[str, Any] = {"reader_version": 1}
_ADDED_TO_FORMAT_1: dict[str, Any] = {
    "documents_sha256": None,  # The folder has no index of its documents.
    "adds_bos": True,
    "adds_eos": True,
    "doubled_markers": 0,
    "chat": None,
    **_ADDED_TO_FORMAT_2,
}


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored manifest with the fields that it lacks filled in. The file itself is never rewritten."""
    added = _ADDED_TO_FORMAT_1 if stored.get("format_version") == 1 else _ADDED_TO_FORMAT_2
    return added | stored
