"""Loads a `JobConfig` from a TOML file and dotted overrides."""

import logging
import os
from collections.abc import Collection, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from titan.spec import legacy
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.hints import unknown_keys
from titan.spec.paths import settle_paths
from titan.spec.phases import DATA_KEYS, Phase
from titan.spec.toml import find_toml, presets_folder, read_toml

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=BaseModel)
_LOCAL_BATCH, _LIMIT = "training.local_batch_size", "training.limit_local_batch_to_ranks"


def is_arg(key: str) -> bool:
    """Whether a dotted key is `model.args` or lies inside it."""
    return f"{key}.".startswith("model.args.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        # In `model.args`, a table stays whole if dotted keys cannot express it: it is empty, or its keys have dots.
        whole = (
            isinstance(value, Mapping) and is_arg(f"{prefix}{name}") and (not value or "." in "".join(map(str, value)))
        )
        if isinstance(value, Mapping) and not whole:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


DEFAULTS = flatten(JobConfig().model_dump())


def load_config(name: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> JobConfig:
    """Returns the file or preset `name` with the dotted `overrides` applied.

    With no name, it starts from the defaults.
    """
    if not isinstance(overrides, Mapping | None):
        raise ConfigError(f'the overrides {overrides!r} are not a mapping; write them as {{"training.steps": 10}}')
    given = {key: os.fspath(one) if isinstance(one, Path) else one for key, one in flatten(overrides or {}).items()}
    sources = {"": legacy.translate(given)}
    if name is not None:
        path = find_toml(name, presets_folder())
        sources = {f" in {path}": legacy.translate(flatten(read_toml(path)))} | sources
    settings: dict[str, Any] = {}
    notices: dict[str, str] = {}
    problems = []
    for where, source in sources.items():
        fixed = [key for key in source.settings if not is_arg(key)]
        problems += unknown_keys(fixed, DEFAULTS, where, "`titan config` lists the keys", legacy.KEYS)
        problems += source.problems
        _yield_to_overrides(settings, source.settings)
        settings |= {k: value for k, value in source.settings.items() if k in DEFAULTS or k in legacy.KEYS or is_arg(k)}
        notices = {key: notice for key, notice in notices.items() if key not in source.settings} | source.notices
    if any(source.keeps_all_checkpoints for source in sources.values()):
        legacy.keep_all_checkpoints(settings, notices)
    try:
        legacy.settle(settings, notices)
        settle_paths(settings)
        config = build_config(JobConfig, settings)
        _check_phase_paths(config)
    except ConfigError as error:
        problems.append(str(error))
    if problems:
        raise ConfigError(" Also, ".join([*map(_as_sentence, problems[:-1]), problems[-1]]))
    for notice in notices.values():
        log.warning(notice)
    return config


def _check_phase_paths(config: JobConfig) -> None:
    """Applies the checks of the data's paths to each phase, and to a phase from step 1, which has become that data."""
    for data in (config.training, *config.training.phases):
        settle_paths({f"training.{key}": getattr(data, key) or "" for key in DATA_KEYS})


def _as_sentence(problem: str) -> str:
    return problem.rstrip(".") + ("" if problem[-1] == "?" else ".")


def _yield_to_overrides(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Drops settings that would have priority over an override: epochs over steps, sequences over steps between
    validations, and the limit over the local batch.
    """
    if "training.steps" in overrides:
        settings.pop("training.epochs", None)
    if "validation.freq" in overrides:
        settings.pop("validation.freq_sequences", None)
    if _LOCAL_BATCH in overrides:
        settings.pop(_LIMIT, None)


def check_keys(settings: Mapping[str, Any], where: str, keys: Collection[str], remedy: str) -> None:
    if problems := unknown_keys(settings, keys, where, remedy):
        raise ConfigError(problems[0])


def build_config(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    defaults = flatten(kind().model_dump())
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            # Copy the table, or a later key would change the caller's own.
            node[section] = node = dict(node[section]) if isinstance(node.get(section), Mapping) else {}
        # TOML has no null, so an empty value unsets an optional key.
        node[leaf] = None if defaults.get(key, "") is None and value == "" else value
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        raise ConfigError(_explain(error, settings)) from None


def _explain(error: ValidationError, settings: Mapping[str, Any]) -> str:
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        place = ".".join(str(part) for part in problem["loc"])
        key = next((key for key in settings if f"{place}.".startswith(f"{key}.")), place)
        reasons.setdefault(key, []).append(problem["msg"].removeprefix("Value error, ").removeprefix("Input "))
    messages = []
    for key, texts in reasons.items():
        if key == "training.phases":  # the reason names the phase, and all of them would be too long to show
            messages.append(f"{key} {texts[0]}")
        elif key in settings:
            messages.append(f"{key}={settings[key]!r} {', or '.join(texts)}")
        else:  # the check of a whole section, whose text starts with the name of a key
            messages.append(f"{key}{' ' if is_arg(key) else '.'}{texts[0]}")
    return "; ".join(messages)


def with_overrides(config: BaseModel, overrides: Mapping[str, Any]) -> JobConfig:
    """Returns a validated copy of `config` with some dotted keys changed."""
    _yield_to_overrides(settings := flatten(config.model_dump(exclude_unset=True)), overrides)
    return load_config(None, settings | dict(overrides))


def setting_of(config: JobConfig, key: str) -> Any:
    return attrgetter(key)(config)


def for_a_short_run(config: JobConfig) -> dict[str, Any]:
    """Returns the overrides that let a few steps of a long run be timed, without checkpoints."""
    overrides: dict[str, Any] = {"training.phases": []} if config.training.phases else {}
    if config.training.on_spike == "rollback":  # it needs checkpoints, and a step costs the same with "skip"
        overrides["training.on_spike"] = "skip"
    return overrides


def in_phase(config: JobConfig, phase: Phase) -> JobConfig:
    """Returns the config of a job that trains only on the data of `phase`."""
    return changed(config, {f"training.{key}": value for key, value in (phase.data_settings | {"phases": ()}).items()})


def changed(config: JobConfig, settings: Mapping[str, Any]) -> JobConfig:
    """Like `with_overrides`, but without validation. It is for values that titan has computed itself."""
    sections: dict[str, dict[str, Any]] = {}
    if _LOCAL_BATCH in settings and config.training.limit_local_batch_to_ranks:
        settings = {_LIMIT: False, **settings}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return config.model_copy(update={k: getattr(config, k).model_copy(update=v) for k, v in sections.items()})
