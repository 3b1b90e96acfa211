"""The files of a Hugging Face model, in a folder or on the hub. No torch."""

from pathlib import Path

from titan.data.hub_files import HubError, hub_file
from titan.data.sources import is_hub_name
from titan.spec.errors import InputError

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def is_hf_folder(source: str) -> bool:
    return (Path(source).expanduser() / "config.json").is_file()


def is_hf_model(source: str) -> bool:
    return is_hub_name(source) or is_hf_folder(source)


def optional_file(source: str, name: str) -> Path | None:
    if not is_hub_name(source):
        path = Path(source).expanduser() / name
        return path if path.is_file() else None
    try:
        return hub_file(source, name)
    except HubError as reason:
        raise InputError(
            f"checkpoint.initial_load_path={source!r} is no folder here, and the hub did not give its {name} "
            f"({reason}); check the name and the network, and run `hf auth login` if the model is gated"
        ) from None


def required_file(source: str, name: str) -> Path:
    if (path := optional_file(source, name)) is None:
        raise InputError(
            f"{source} has no {name}; check the name, and that it is a whole model in transformers' format"
        )
    return path


def weights_file(source: str) -> Path:
    """The one file of weights, or the index of several."""
    if path := optional_file(source, SINGLE_FILE) or optional_file(source, INDEX_FILE):
        return path
    pickles = (file for file in Path(source).expanduser().glob("*") if file.suffix in (".bin", ".pt", ".pth"))
    remedies = ["to train its shape from random weights, set checkpoint.initial_load_weights=false"]
    if is_hub_name(source) or any(pickles):
        remedies += [
            "titan reads no pickled weights such as pytorch_model.bin, since they can run code: if you trust them, "
            "load them in transformers and call save_pretrained"
        ]
    raise InputError(f"{source} holds no {SINGLE_FILE}; {'; '.join(remedies)}")
