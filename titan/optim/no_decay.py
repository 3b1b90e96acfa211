"""Finds the parameters that `optimizer.no_decay` spares from weight decay."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from titan.spec.errors import ConfigError
from titan.spec.lists import join_limited


def is_spared(name: str, patterns: Sequence[str]) -> bool:
    """Whether any pattern matches a part of the parameter's name."""
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def name_kinds(names: Collection[str]) -> list[str]:
    """Returns the names with * for each layer's number, so that a deep model gives a short list."""
    return sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})


def check_patterns(patterns: Sequence[str], names: Collection[str]) -> None:
    """Refuses a pattern that matches none of `names`, which are those of all trained parameters."""
    for pattern in patterns:
        if not any(is_spared(name, [pattern]) for name in names):
            raise ConfigError(
                f"optimizer.no_decay has {pattern!r}, which matches no parameter; use a part of a name, in which * "
                f"stands for anything: {join_limited(name_kinds(names), 16, ', ')}"
            )
