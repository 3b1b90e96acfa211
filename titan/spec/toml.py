"""Finds presets, and reads and writes TOML files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from titan.spec.errors import ConfigError
from titan.spec.files import read_text

# Our longest key has 4 parts, and 6 within a sweep.
MAX_KEY_PARTS, MAX_TOML_BYTES = 32, 4 * 2**20


def presets_folder() -> Path:
    """Returns `train_configs/` in a checkout. A wheel holds the same files in `titan/presets/`."""
    package = Path(__file__).parents[1]
    return package / "presets" if (package / "presets").is_dir() else package.parent / "train_configs"


def find_toml(name: str | Path, presets: Path) -> Path:
    """Finds a file by its path, or by its name in `presets`, with or without `.toml`."""
    given = Path(name).expanduser()
    for path in (given, Path(f"{given}.toml"), presets / given, presets / f"{given}.toml"):
        if path.is_file():
            return path
    known = ", ".join(sorted(path.stem for path in presets.glob("*.toml")))
    raise ConfigError(f"no file or preset named {str(name)!r}; give the path of a TOML file, or one of: {known}")


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_TOML_BYTES:
        raise ConfigError(f"{path} is past the limit of {MAX_TOML_BYTES >> 20} MiB for a TOML file; check the path")
    try:
        tree = tomli.loads(read_text(path))
        _check_depth(tree)
        return tree
    except RecursionError:
        raise ConfigError(
            f"{path} is nested past the limit of {MAX_KEY_PARTS} levels; write its keys as section.key"
        ) from None
    except ValueError as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}; put text in straight quotes, and backslashes in 'single' ones"
        ) from None


def _check_depth(node: Any, depth: int = 0) -> None:
    if depth > MAX_KEY_PARTS:
        raise RecursionError  # as the parser does at its own, higher limit
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _check_depth(child, depth + 1)


def as_toml(table: Mapping[str, Any]) -> str:
    """Returns the table as TOML. TOML has no null, so a key whose value is None becomes a comment."""

    def marked(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: marked(value) for key, value in node.items()}
        return "\0" if node is None else node

    tree = marked(table)
    # Phases go last, each as a table, because TOML lets nobody add one to `phases = [...]`.
    phases = tree["training"].pop("phases", ()) if isinstance(tree.get("training"), dict) else ()
    text = tomli_w.dumps(tree) + "".join(f"\n[[training.phases]]\n{tomli_w.dumps(marked(one))}" for one in phases)
    return re.sub(r'(?m)^(.+) = "\\u0000"$', r"# \1 is not set", text)
