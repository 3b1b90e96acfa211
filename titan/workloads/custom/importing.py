"""Imports the function that `model.name` names. The name must come from the user's own config or flags."""

import hashlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from titan.runtime.disks import full_disk
from titan.spec.errors import ConfigError, TitanError
from titan.torch_private.errors import is_out_of_memory


def find_builder(name: str) -> Callable[..., Any]:
    module_name, _, function = name.partition(":")
    if module_name == "__main__":
        raise ConfigError(f"model.name={name!r}: the ranks are other processes; move {function} to a file of its own")
    if os.getcwd() not in sys.path:
        # As `python -m` does. When `titan compare` or `bisect` has chosen a source tree, that tree comes first.
        sys.path.insert(len(sys.path) if sys.flags.safe_path else 0, os.getcwd())
    importlib.invalidate_caches()
    with explained(name, "importing it"), redirect_stdout(sys.stderr):  # standard output may be for JSON
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise ConfigError(
                f"model.name={name!r}: there is no module {error.name} in {os.getcwd()} or in this environment; give "
                "its dotted name without .py, and start from the folder that holds it or add that to PYTHONPATH"
            ) from None
    builder: Any = module
    for attribute in function.split("."):
        builder = getattr(builder, attribute, None)
    if not callable(builder):
        place = getattr(module, "__file__", None) or module_name
        raise ConfigError(f"model.name={name!r}: {place} has no function {function}; define {function}(config) there")
    return builder


def code_digest(name: str, classes: Iterable[type]) -> str:
    """Hashes the file that `name` points to and the files that define `classes`, except titan's and PyTorch's."""
    digest = hashlib.sha256()
    for module in sorted({name.partition(":")[0], *(kind.__module__ for kind in classes)}):
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        if module.partition(".")[0] not in ("titan", "torch") and file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


@contextmanager
def explained(
    name: str, doing: str, remedy: str = "see docs/own-model.md", if_out_of_memory: str = ""
) -> Iterator[None]:
    """Turns an error in the user's code into one message that points to the last line of that code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, TitanError) or full_disk(error):
            raise
        remedy = if_out_of_memory if if_out_of_memory and is_out_of_memory(error) else remedy
        package = name.partition(":")[0].partition(".")[0]
        lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not _is_library(frame)]
        own = [(frame, line) for frame, line in lines if _package_of(frame) == package] or lines
        place = f" at {inspect.getfile(own[-1][0])}:{own[-1][1]}" if own else ""
        raise ConfigError(
            f"model.name={name!r}: {doing} failed{place} with {type(error).__name__}: {error}; {remedy}"
        ) from error


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: Any) -> bool:
    return _package_of(frame) in ("titan", "torch", *sys.stdlib_module_names)
