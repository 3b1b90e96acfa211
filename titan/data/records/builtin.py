"""The builtin data set: text that ships with every Python, so that a first run needs no network."""

import functools
import os
import sys
import zlib
from pathlib import Path
from typing import Literal


@functools.cache
def builtin_documents(split: Literal["train", "validation"]) -> tuple[str, ...]:
    """Returns the language reference and the standard library's top-level modules. One in 20 is for validation."""
    from pydoc_data.topics import topics

    modules = {
        path.name: path.read_text(encoding="utf-8")
        for path in Path(os.__file__).parent.glob("*.py")
        if path.stem in sys.stdlib_module_names
    }
    # Some topics are quoted whole inside others, so only modules can be held out.
    held_out = {name for name in modules if zlib.crc32(name.encode()) % 20 == 0}
    texts = sorted((topics | modules).items())
    return tuple(text for name, text in texts if (name in held_out) == (split == "validation"))
