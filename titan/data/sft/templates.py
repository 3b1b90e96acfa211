"""Finds the chat template of a job, and saves it beside a tokenizer."""

import functools
import json
import logging
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from titan.data.sources.hub_files import HubError, hub_extras, hub_file
from titan.data.sources.resolve import is_hub_name
from titan.data.tokenizers.files import CHAT_TEMPLATE, CONFIG, MORE_CHAT_TEMPLATES, TOOL_TEMPLATE
from titan.data.tokenizers.settings import read_chat_templates, read_optional
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.errors import ConfigError, InputError
from titan.spec.files import read_text, write_atomically

log = logging.getLogger(__name__)

BUILT_IN = ("chatml", "llama3", "plain")
AUTO = "auto"  # the model's own, and "plain" for one that has none
REMEDY = (
    f"set training.chat_template to {', '.join(BUILT_IN)}, a Jinja file, or the folder or hub name of a tokenizer that "
    "has one"
)


class Templates(NamedTuple):
    """The Jinja sources of a chat template. `origin` says in messages where they came from."""

    origin: str
    sources: dict[str, str]  # "default", and perhaps "tool_use" for conversations that have tools

    def save(self, folder: Path) -> None:
        """Writes the templates into a tokenizer's folder, replacing the tokenizer's own."""
        for name, source in self.sources.items():
            write_atomically(
                folder / (CHAT_TEMPLATE if name == "default" else f"{MORE_CHAT_TEMPLATES}/{name}.jinja"), source
            )
        settings = read_optional(folder / CONFIG)
        if settings.pop("chat_template", None):
            write_atomically(folder / CONFIG, json.dumps(settings, indent=2))


def own_templates(tokenizer: Tokenizer, or_plain: bool = False) -> Templates:
    """Returns the tokenizer's templates.

    If it has none, `or_plain` selects the built-in "plain" instead of an error.
    """
    if tokenizer.path and (own := templates_in(tokenizer.path.parent, f"tokenizer {tokenizer.name}")):
        return own
    if or_plain:
        _announce_plain(tokenizer.name)
        return named_templates("plain")
    raise ConfigError(
        f"tokenizer {tokenizer.name} has no chat template, as those of base models often do not; {REMEDY}"
    )


@functools.cache  # training and validation both ask for the template, and one notice is enough
def _announce_plain(tokenizer_name: str) -> None:
    log.info('tokenizer %s has no chat template, so training.chat_template="auto" takes "plain"', tokenizer_name)


def named_templates(name: str) -> Templates:
    """Resolves `training.chat_template`: a built-in name, a Jinja file, or the folder or hub name of a tokenizer."""
    if name in BUILT_IN:
        source = resources.files("titan.data.sft").joinpath(f"templates/{name}.jinja").read_text("utf-8")
        return Templates(name, {"default": source})
    path = _download(name) if is_remote(name) else Path(name).expanduser()
    if path.is_file() and path.name != CONFIG:
        return Templates(name, {"default": read_text(path)})
    if found := templates_in(path.parent if path.is_file() else path, name):
        return found
    problem = "holds no chat template" if path.exists() else "does not exist"
    raise InputError(f"training.chat_template={name!r:.200} {problem}; {REMEDY}")


def is_remote(name: str) -> bool:
    """Whether the name of a template is a repository on the hub."""
    return is_hub_name(name) and not name.lower().endswith((".jinja", ".jinja2", ".j2"))


def templates_in(folder: Path, origin: str) -> Templates | None:
    """Returns the templates of a tokenizer folder, or None if it has no default template."""
    sources = {name: one for name, one in read_chat_templates(folder).items() if name in ("default", "tool_use")}
    return Templates(origin, sources) if "default" in sources else None


def _download(name: str) -> Path:
    try:
        paths = [hub_file(name, CONFIG), *hub_extras(name, [CHAT_TEMPLATE, TOOL_TEMPLATE])[:1]]
    except HubError as problem:
        raise InputError(f"training.chat_template={name!r} is not a file here, and {problem}") from None
    return next((path.parent for path in paths if path), Path(name))
