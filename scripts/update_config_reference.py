"""Writes the tables of keys in docs/config.md from the docstrings of titan/spec/config.py.

python scripts/update_config_reference.py [--check]
"""

import argparse
import ast
import inspect
import json
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from titan.spec.config import JobConfig

PAGE = Path(__file__).parents[1] / "docs/config.md"
MARKER = "<!-- The rest of this page is written by scripts/update_config_reference.py. -->"


def key_docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Returns the docstring below each field of the class, on one line."""
    [definition] = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for field, below in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
            docstrings[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return docstrings


def choices(annotation: Any) -> list[str]:
    """Returns the values of every `Literal` in a type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in choices(argument)]


def sections(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """Yields each table that holds keys, with its dotted name."""
    tables = {name: type(field.default) for name, field in model.model_fields.items()}
    tables = {name: kind for name, kind in tables.items() if issubclass(kind, BaseModel)}
    if not tables:
        yield prefix.removesuffix("."), model
    for name, table in tables.items():
        yield from sections(table, f"{prefix}{name}.")


def reference() -> str:
    lines = []
    for name, section in sections(JobConfig):
        lines += ["", f"## `[{name}]`", "", " ".join(str(section.__doc__).split()), ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        docstrings = key_docstrings(section)
        for key, field in section.model_fields.items():
            if key not in docstrings:
                sys.exit(f"{name}.{key} has no docstring; add one below its line in titan/spec/config.py")
            meaning, values = docstrings[key], choices(field.annotation)
            if not all(f"`{value}`" in meaning or f'"{value}"' in meaning for value in values):
                meaning += f" Values: {', '.join(f'`{value}`' for value in values)}."
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{name}.{key}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and exit 1 if the page is out of date")
    check = parser.parse_args().check
    old = PAGE.read_text()
    new = f"{old[: old.index(MARKER)]}{MARKER}\n{reference()}"
    if check and new != old:
        print("docs/config.md is out of date; run python scripts/update_config_reference.py", file=sys.stderr)
        return 1
    if new != old:
        PAGE.write_text(new)
    return 0


if __name__ == "__main__":
    sys.exit(main())
