"""Finds the tokenizer that a config asks for, and downloads its files if it is on the hub or in a store."""

from pathlib import Path

from titan.data.sources.hub_files import HubError, first_hub_file, hub_extras, hub_file, hub_folder
from titan.data.sources.resolve import MANIFEST, configured_sources, is_hub_name
from titan.runtime.remote import Url, location
from titan.runtime.remote_cache import fetch_folder
from titan.spec.config import JobConfig
from titan.spec.errors import InputError

# In order of preference. Meta's Llama 3 repositories keep the tiktoken file under original/.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model")
CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
MODEL_CONFIG = "config.json"
CHAT_TEMPLATE, MORE_CHAT_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
TOOL_TEMPLATE = f"{MORE_CHAT_TEMPLATES}/tool_use.jinja"
REMEDY = 'set model.tokenizer_path to a tokenizer file, its folder, a hub name or "builtin"'


def named_tokenizer(config: JobConfig) -> str | None:
    """Returns the tokenizer that the config names, directly or through the Hugging Face model that it starts from."""
    if named := config.model.tokenizer_path or config.model.hf_assets_path:
        return named
    start = config.checkpoint.initial_load_path
    if not start or is_hub_name(start):
        return start
    folder = location(start)
    if not (folder / MODEL_CONFIG).is_file():
        return None
    has_one = any((folder / name).is_file() for name in TOKENIZER_FILES)
    sources = configured_sources(config, "train", fetch=False)
    reads_text = any(source.kind not in ("tokens", "synthetic") for _, source in sources)
    return start if has_one or (reads_text and config.checkpoint.initial_load_weights) else None


def is_stored(folder: Path) -> bool:
    """Whether titan saved this tokenizer in a prepared folder or a checkpoint.

    Its settings are then applied already.
    """
    return folder.name == "tokenizer" and any(
        (folder.parent / name).is_file() for name in (MANIFEST, "checkpoint.json")
    )


def find_tokenizer_file(source: str) -> Path:
    """Returns the tokenizer file of a path or a hub name."""
    return local_tokenizer_file(_download(source) if is_hub_name(source) else source)


def local_tokenizer_file(source: str) -> Path:
    """Returns `source` if it is a file, and the preferred tokenizer file in it if it is a folder."""
    path = location(source)
    if isinstance(path, Url):
        path = _fetch(path)
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(f"tokenizer {source} does not exist; {REMEDY}")
    for name in TOKENIZER_FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"{source} holds no tokenizer.json or tokenizer.model; {REMEDY}")


def _fetch(url: Url) -> Path:
    """Downloads a tokenizer file or folder with its settings, but not the weights or data beside them."""
    is_file = url.is_file()
    folder = url.parent if is_file else url
    settings = (CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, MODEL_CONFIG, CHAT_TEMPLATE)
    wanted = [folder / name for name in (*([url.name] if is_file else TOKENIZER_FILES), *settings)]
    if folder.name == "tokenizer":  # for `is_stored`
        wanted += [folder.parent / MANIFEST, folder.parent / "checkpoint.json"]
    found = {file.key: info for file in wanted if (info := file.info())}
    templates = folder / MORE_CHAT_TEMPLATES
    found |= {(templates / name).key: info for name, info in templates.files().items()}
    return fetch_folder(Url(url.bucket, ""), found) / url.key


def _download(name: str) -> str:
    try:
        path = first_hub_file(name, TOKENIZER_FILES)
        if path is not None and path.parent.name != "original":  # Meta's own file has no settings beside it
            _download_settings(name)
    except HubError as problem:
        raise InputError(f"tokenizer {name} is not a file or folder here, and {problem}; or {REMEDY}") from None
    if path is None:
        raise InputError(f"{name} on the hub holds no tokenizer.json or tokenizer.model; {REMEDY}")
    return str(path)


def _download_settings(name: str) -> None:
    """Downloads the files beside a tokenizer. Each can change its ids or its template, so a failed request raises."""
    hub_file(name, CONFIG)
    templates = [CHAT_TEMPLATE, TOOL_TEMPLATE, *hub_folder(name, MORE_CHAT_TEMPLATES)]
    hub_extras(name, [SPECIAL_TOKENS, ADDED_TOKENS, *dict.fromkeys(templates), MODEL_CONFIG])
