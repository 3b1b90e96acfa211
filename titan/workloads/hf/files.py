"""Finds the files of a Hugging Face model, in a folder, in an object store or on the hub. It imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from titan.data.sources.hub_files import HubError, cached_file, hub_extras, hub_file, hub_has
from titan.data.sources.resolve import is_hub_name
from titan.runtime.remote import Url, location
from titan.runtime.remote_cache import fetch_file
from titan.spec.errors import InputError
from titan.spec.files import read_json_object

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
_MODEL_KEY = "checkpoint.initial_load_path"


def is_hf_folder(source: str) -> bool:
    return (location(source) / "config.json").is_file()


def is_hf_model(source: str) -> bool:
    return is_hub_name(source) or is_hf_folder(source)


def optional_file(source: str, name: str, key: str = _MODEL_KEY) -> Path | None:
    """`key` is the config key that names `source`."""
    if not is_hub_name(source):
        path = location(source) / name
        if isinstance(path, Url):
            info = path.info()
            return fetch_file(path, info) if info else None
        return path if path.is_file() else None
    with _asking_the_hub(source, key):
        return hub_file(source, name)


def extra_file(source: str, name: str) -> Path | None:
    """Like `optional_file`, but when offline, a file that is not in the cache counts as missing."""
    if not is_hub_name(source):
        return optional_file(source, name)
    with _asking_the_hub(source):
        return hub_extras(source, [name])[0]


def required_file(source: str, name: str) -> Path:
    if (path := optional_file(source, name)) is None:
        raise _missing(source, name)
    return path


def check_weights(source: str) -> None:
    """Refuses a model that lacks one of its weight files. It downloads no weights."""
    for name in sorted(set((read_index(source) or {}).values())):
        if not _has_file(source, name):
            raise _missing(source, name)


def read_index(source: str) -> dict[str, str] | None:
    """Returns the file that holds each tensor, or None if all are in `SINGLE_FILE`."""
    if not _is_sharded(source):
        return None
    index = required_file(source, INDEX_FILE)
    try:
        files = dict(read_json_object(index)["weight_map"])
        if any(Path(file).name != file for file in files.values()):
            raise ValueError("it names a file outside its folder")
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{index} is not an index of weights ({error}); download it again") from None
    return files


def _is_sharded(source: str) -> bool:
    # Look in the cache first: when offline, there is no way to learn that the single file does not exist.
    if is_hub_name(source) and cached_file(source, INDEX_FILE) and not cached_file(source, SINGLE_FILE):
        return True
    if _has_file(source, SINGLE_FILE):
        return False
    if _has_file(source, INDEX_FILE):
        return True
    folder = location(source)
    files = map(Path, folder.files()) if isinstance(folder, Url) else folder.glob("*")
    pickles = (file for file in files if file.suffix in (".bin", ".pt", ".pth"))
    remedies = ["to train its shape from random weights, set checkpoint.initial_load_weights=false"]
    if is_hub_name(source) or any(pickles):
        remedies += [
            "titan reads no pickled weights such as pytorch_model.bin, since they can run code: if you trust them, "
            "load them in transformers and call save_pretrained"
        ]
    raise InputError(f"{source} holds no {SINGLE_FILE}; {'; '.join(remedies)}")


def _has_file(source: str, name: str) -> bool:
    if not is_hub_name(source):
        return (location(source) / name).is_file()
    with _asking_the_hub(source):
        return hub_has(source, name)


def _missing(source: str, name: str) -> InputError:
    return InputError(f"{source} has no {name}; check the name, and that it is a whole model in transformers' format")


@contextmanager
def _asking_the_hub(source: str, key: str = _MODEL_KEY) -> Iterator[None]:
    try:
        yield
    except HubError as problem:
        raise InputError(f"{key}={source!r} is not a local folder, and {problem}") from None


@contextmanager
def explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"cannot read {path} ({error}); it may be truncated or a Git LFS pointer, so download it again"
        ) from None
