"""Keeps the credentials in URLs out of everything that titan prints or stores."""

import os
import re
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

# `Path` collapses the two slashes into one. For HTTP clients, the password ends at the last @ before the path.
_USER = re.compile(r"(?<=[A-Za-z][A-Za-z0-9]:/)(/?)[^/\s\"<>]+@")
_QUERY = re.compile(
    r"(?i)([?&][\w-]{0,40}(?:token|key|keyid|secret|sig|signature|credential|password|auth)=)[^&\s\"'<>\\)]+"
)
_IN_VARIABLE = re.compile(r"(?:[A-Za-z][\w+.-]*://)?([^\s:/@]*:\S+)@[^\s@]+")


def redact(text: str) -> str:
    """Returns `text` without the user name, password or access token of any URL."""
    if "@" in text or "?" in text:
        for secret in _known_credentials():
            text = text.replace(secret, HIDDEN)
        text = _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(rf"\1{HIDDEN}@", text))
    return text


def redact_values(data: Any) -> Any:
    """Applies `redact` to every string in a tree of dicts and lists."""
    if isinstance(data, dict):
        return {key: redact_values(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redact_values(value) for value in data]
    return redact(data) if isinstance(data, str) else data


def _known_credentials() -> list[str]:
    """Returns the credentials of endpoints and proxies in the environment. These may have a slash, or no scheme."""
    urls = [value for name, value in os.environ.items() if name.upper().endswith(("_ENDPOINT", "_URL", "_PROXY"))]
    matches = [_IN_VARIABLE.fullmatch(url.strip()) for url in urls]
    found = [match[1] for match in matches if match]
    return [*found, *map(unquote, found)]
