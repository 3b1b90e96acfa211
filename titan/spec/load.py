"""From a TOML file and dotted overrides to a `JobConfig`."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ValidationError

from titan.spec import legacy
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.files import read_text
from titan.spec.hints import unknown_keys

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=BaseModel)

# Our longest key has 4 parts, and 6 within a sweep.
MOST_KEY_PARTS, LARGEST_TOML_BYTES = 32, 4 * 2**20


def presets_folder() -> Path:
    """`train_configs/` in a checkout; a wheel holds the same files as `titan/presets/`."""
    package = Path(__file__).parents[1]
    return package / "presets" if (package / "presets").is_dir() else package.parent / "train_configs"


def find_toml(name: str | Path, presets: Path) -> Path:
    """A path, or the name of a file in `presets`, with or without `.toml`."""
    given = Path(name).expanduser()
    for path in (given, Path(f"{given}.toml"), presets / given, presets / f"{given}.toml"):
        if path.is_file():
            return path
    known = ", ".join(sorted(path.stem for path in presets.glob("*.toml")))
    raise ConfigError(f"no file or preset named {str(name)!r}; give the path of a TOML file, or one of: {known}")


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_TOML_BYTES:
        raise ConfigError(f"{path} is past the limit of {LARGEST_TOML_BYTES >> 20} MiB for a TOML file; check the path")
    try:
        tree = tomli.loads(read_text(path))
        _check_depth(tree)
        return tree
    except RecursionError:
        raise ConfigError(
            f"{path} is nested past the limit of {MOST_KEY_PARTS} levels; write its keys as section.key"
        ) from None
    except ValueError as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}; put text in straight quotes, and backslashes in 'single' ones"
        ) from None


def _check_depth(node: Any, depth: int = 0) -> None:
    if depth > MOST_KEY_PARTS:
        raise RecursionError  # as the parser does at its own, higher limit
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _check_depth(child, depth + 1)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


DEFAULTS = flatten(JobConfig().model_dump())


def load_config(name: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> JobConfig:
    """The file or preset `name` (None: the defaults), with dotted `overrides` on top."""
    if not isinstance(overrides, Mapping | None):
        raise ConfigError(f'the overrides {overrides!r} are no mapping; write them as {{"training.steps": 10}}')
    sources = {"": legacy.translate(flatten(overrides or {}))}
    if name is not None:
        path = find_toml(name, presets_folder())
        sources = {f" in {path}": legacy.translate(flatten(read_toml(path)))} | sources
    settings: dict[str, Any] = {}
    notices: dict[str, str] = {}
    problems = []
    for where, source in sources.items():
        problems += unknown_keys(source.settings, DEFAULTS, where, "`titan config` lists the keys", legacy.KEYS)
        problems += source.problems
        settings |= {key: value for key, value in source.settings.items() if key in DEFAULTS or key in legacy.KEYS}
        notices = {key: notice for key, notice in notices.items() if key not in source.settings} | source.notices
    try:
        legacy.settle(settings, notices)
        config = build_config(JobConfig, settings)
    except ConfigError as error:
        problems.append(str(error))
    if problems:
        raise ConfigError(". Also, ".join(problems).replace("?. Also", "? Also"))
    for notice in notices.values():
        log.warning(notice)
    return config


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
            node = node.setdefault(section, {})
        # TOML has no null, so an empty value unsets an optional key.
        node[leaf] = None if defaults[key] is None and value == "" else value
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
    return "; ".join(
        f"{key}={settings[key]!r} {', or '.join(texts)}" if key in settings else f"{key}.{texts[0]}"
        for key, texts in reasons.items()
    )


def with_overrides(config: BaseModel, overrides: Mapping[str, Any]) -> JobConfig:
    """A checked copy of `config` with some dotted keys changed."""
    return load_config(None, flatten(config.model_dump(exclude_unset=True)) | dict(overrides))
