"""The arguments that the benchmark commands share."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from titan.spec.overrides import parse_overrides
from titan.spec.record import new_run_id


def new_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"titan {command}", description=description, allow_abbrev=False)


def parse_with_overrides(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Takes out each `--section.key value` first, since argparse would read its value as a positional argument."""
    own: list[str] = []
    dotted: list[str] = []
    awaits_value = False
    for word in argv:
        is_key = word.startswith("--") and "." in word.partition("=")[0].partition(" ")[0]
        (dotted if is_key or (awaits_value and not word.startswith("--")) else own).append(word)
        awaits_value = is_key and "=" not in word
    return parser.parse_args(own), parse_overrides(dotted)


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, at least {least}")
        return int(text)

    return whole_number


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} should be a positive number of seconds")
    return float(text)


def fraction(text: str) -> float:
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} should lie between 0 and 1, as 0.03 or 3% does")
    return value


def fresh_folder(parent: Path | None, command: str) -> Path:
    """Launches of different calls must not end up as one side's samples."""
    return (parent or Path("outputs", command)) / new_run_id()


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))
