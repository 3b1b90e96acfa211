"""Reads the settings files beside a tokenizer: `tokenizer_config.json`, its older companions and chat templates."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from titan.data.tokenizers.files import ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, MORE_CHAT_TEMPLATES, SPECIAL_TOKENS
from titan.spec.errors import InputError
from titan.spec.files import read_json_object, read_text

Settings = dict[str, Any]  # with the keys of tokenizer_config.json

# The class of transformers that runs a tokenizer.json as it is.
GENERIC_CLASS = "PreTrainedTokenizerFast"
# Our own key. In a stored copy, it records that `split_special_tokens` was in effect, which a tokenizer.json cannot.
SPLITS_SPECIAL_TOKENS = "titan_splits_special_tokens"


def read_optional(path: Path) -> Settings:
    """Returns the object in a JSON file, or an empty one if there is no such file."""
    return read_json_object(path) if path.is_file() else {}


def read_markers(folder: Path) -> Settings:
    """Returns the settings for a tokenizer.json that runs as it is. Only the names of BOS and EOS have an effect."""
    return read_optional(folder / SPECIAL_TOKENS) | read_optional(folder / CONFIG)


def merged_settings(folder: Path, special_tokens: Collection[str] = ()) -> Settings:
    """Merges all settings files into one tokenizer_config.json, for checkpoints and exports. Empty if there are none.

    `special_tokens` says which tokens of an added_tokens.json are special.
    """
    settings = read_optional(folder / CONFIG)
    if "added_tokens_decoder" not in settings:  # That key replaces the two older files.
        settings |= read_optional(folder / SPECIAL_TOKENS)
        if added := read_optional(folder / ADDED_TOKENS):
            settings["added_tokens_decoder"] = {
                str(token_id): {"content": token, "special": token in special_tokens}
                for token, token_id in added.items()
            }
    templates = _template_files(folder)
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
    elif templates:
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    return settings


def _template_files(folder: Path) -> dict[str, str]:
    files = {file.stem: file for file in sorted(folder.glob(f"{MORE_CHAT_TEMPLATES}/*.jinja"))}
    files = {"default": folder / CHAT_TEMPLATE} | files
    return {name: read_text(file) for name, file in files.items() if file.is_file()}


def read_chat_templates(folder: Path) -> dict[str, str]:
    """Returns the folder's chat templates by name. Jinja files take precedence over tokenizer_config.json."""
    if files := _template_files(folder):
        return files
    match read_optional(folder / CONFIG).get("chat_template") or []:
        case str(source):
            return {"default": source}
        case [*named] if all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in named):
            return {entry.get("name"): entry["template"] for entry in named}
    raise InputError(f"the chat_template in {folder / CONFIG} is neither text nor a list of named ones; repair it")


def token_text(token: Any) -> str:
    """Returns the text of a token in the settings, which is a string or an object with flags."""
    return token["content"] if isinstance(token, dict) else token


def added_tokens_by_id(settings: Settings) -> dict[int, str]:
    """Returns the text of each added token, in the order of the ids."""
    tokens = settings.get("added_tokens_decoder", {})
    return dict(sorted((int(token_id), token_text(token)) for token_id, token in tokens.items()))
