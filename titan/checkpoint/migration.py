"""Completes the `checkpoint.json` of an earlier release, so that no other code has to allow for missing fields.

Later releases have only added fields. Format 2 marks a checkpoint that needs two of them: `left_out`, or `phases` in
its data position. Format 3 marks one that holds only LoRA adapters. The file on disk is never changed.
`tests/checkpoint/fixtures` and `tests/lora/fixtures` hold checkpoints of each format.
"""

from contextlib import suppress
from typing import Any

from titan.spec.config import JobConfig
from titan.spec.record import time_of_run_id


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest's fields as this release would have written them.

    Fields that are missing and not listed here get their defaults from `Manifest`, `DecoderShape` and `RopeScaling`.
    """
    migrated = dict(fields)
    if isinstance(config := fields.get("config"), dict):
        # A config key that is newer than the checkpoint had its default value.
        migrated["config"] = _with_defaults(config, JobConfig().model_dump(mode="json"))
    if not fields.get("saved_by"):
        # Without the id of the launch that saved it, that of the run's first launch is the closest in time.
        migrated |= {"saved_by": fields.get("series"), "from_earlier_release": True}
    if "clock_began_at" not in fields:
        # The id of the run's first launch holds its start, which is a few seconds before it opened the data.
        with suppress(ValueError):  # `Manifest` reports a damaged field
            migrated["clock_began_at"] = time_of_run_id(str(fields.get("series")))
    return migrated


def _with_defaults(table: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | table
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(table.get(key), dict):
            merged[key] = _with_defaults(table[key], default)
    return merged
