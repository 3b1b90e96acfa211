"""Keeps a benchmark's launch inside its own folder, away from the checkpoints of the user's real job."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from titan.spec import legacy
from titan.spec.errors import InputError
from titan.spec.load import DEFAULTS, flatten
from titan.spec.paths import WRITTEN_PATHS, is_url
from titan.spec.toml import find_toml, presets_folder, read_toml

log = logging.getLogger(__name__)

_ENABLE, _CHECKPOINTS, _LOAD_STEP = "checkpoint.enable", "checkpoint.folder", "checkpoint.load_step"
# The trainer joins each to job.dump_folder, so a URL, an absolute path, `~` or `..` leads out of it.
_OUTPUT_FOLDERS = tuple(key for key in WRITTEN_PATHS if key != "job.dump_folder")


def isolating_overrides(config: str | None, overrides: Mapping[str, Any], checkout: Path | None) -> dict[str, Any]:
    """Returns the overrides to add to a job's own. The launch saves checkpoints only if the job enables them."""
    settings = _file_settings(config, checkout) | legacy.translate(dict(overrides)).settings
    saves = _is_true(settings.get(_ENABLE))
    added: dict[str, Any] = {_ENABLE: False} if settings.get(_ENABLE) in (None, "") else {}
    for key in _OUTPUT_FOLDERS:
        folder = Path(name := os.path.expanduser(str(settings.get(key, ""))))
        if (is_url(name) or folder.is_absolute() or ".." in folder.parts) and (saves or key != _CHECKPOINTS):
            added[key] = DEFAULTS[key]
            _announce(key)
    if saves and _LOAD_STEP in settings:  # a launch's new folder holds no step to load
        added[_LOAD_STEP] = DEFAULTS[_LOAD_STEP]
    return added


def _file_settings(config: str | None, checkout: Path | None) -> dict[str, Any]:
    """Reads the config file without validating it, since another commit or environment has keys of its own."""
    if config:
        with suppress(InputError):
            path = find_toml(config, checkout / "train_configs" if checkout else presets_folder())
            return legacy.translate(flatten(read_toml(path))).settings
    return {}


def _is_true(value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False


@cache
def _announce(key: str) -> None:
    log.info(f"{key} leads out of the dump folder; each launch writes to {DEFAULTS[key]}/ in its own folder instead")
