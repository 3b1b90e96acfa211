"""Converts between command-line words and dotted config overrides."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, time
from typing import Any

import tomli

from titan.spec import legacy
from titan.spec.errors import ConfigError
from titan.spec.load import DEFAULTS, is_arg
from titan.spec.toml import as_toml

_UNSET_BOOLEANS = ("model.tie_embeddings", "checkpoint.enable")


def _is_boolean(key: str) -> bool:
    latest = legacy.RENAMED.get(key, key)
    default = DEFAULTS.get(latest, legacy.INERT.get(latest, [None])[0])
    return latest in _UNSET_BOOLEANS or key in legacy.SWITCHES or isinstance(default, bool)


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Turns `--a.b 1 --c.d=x --e.flag` into dotted settings. Values stay text until the config validates them."""
    overrides: dict[str, Any] = {}
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith("--"):
            raise ConfigError(f"unexpected argument {word!r}; write an override as --section.key value, a list as a,b")
        name, equals, value = word[2:].partition("=")
        key = name if is_arg(name) else name.replace("-", "_")
        section, _, last = key.rpartition(".")
        overrides.pop(key, None)
        if equals:
            overrides[key] = value
        elif remaining and not remaining[0].startswith("--"):
            overrides[key] = remaining.pop(0)
        elif last.startswith("no_") and _is_boolean(f"{section}.{last[3:]}"):
            overrides[f"{section}.{last[3:]}"] = False
        elif _is_boolean(key) or key not in DEFAULTS:
            overrides[key] = True
        else:
            raise ConfigError(f"--{key} needs a value, as in --{key} {DEFAULTS[key] or 'VALUE'}")
    return {key: _typed(value) if is_arg(key) else value for key, value in overrides.items()}


def _typed(value: Any) -> Any:
    """Reads a value of `model.args` as TOML if it can, and otherwise as text. That table has no declared types."""
    if not isinstance(value, str):
        return value
    try:
        read = tomli.loads(f"value = {value.lower() if value in ('True', 'False') else value}")["value"]
    except (ValueError, RecursionError):
        return value
    return value if isinstance(read, date | time) else read


def override_words(overrides: Mapping[str, Any]) -> list[str]:
    """The reverse of `parse_overrides`."""
    return [f"--{key}={_arg_text(value) if is_arg(key) else setting_text(value)}" for key, value in overrides.items()]


def _arg_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_arg_text(key)} = {_arg_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_arg_text, value))}]"
    return as_toml({"value": value}).removeprefix("value = ").rstrip()


def setting_text(value: Any) -> str:
    if isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):  # an array of tables
        return _arg_text(value)
    if isinstance(value, list | tuple):
        return ",".join(map(setting_text, value))
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)
