"""Takes fingerprints of the software, the host and the input files of a sweep, to detect stale results."""

import hashlib
import importlib.machinery
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from titan.data.sources.resolve import Split, configured_sources, origin_of
from titan.metrics.host import cpu_name, git_commit, package_version, query_gpu, tuning_variables
from titan.spec.config import JobConfig
from titan.spec.errors import InputError
from titan.spec.load import in_phase, setting_of
from titan.spec.micro import MicroConfig
from titan.spec.secrets import redact

COMMIT, TORCH = "commit of titan", "version of torch"
_PACKAGES = ("torch", "triton", "torchao", "torchrec")
_PATH_KEYS = (
    "model.tokenizer_path",
    "model.hf_assets_path",
    "training.chat_template",
    "checkpoint.initial_load_path",
    "lora.initial_load_path",
)
# A folder's own files, and the manifests of the checkpoints in a checkpoint folder or a dump folder.
_FOLDER_PATTERNS = ("*", "*/checkpoint.json", "*/*/checkpoint.json", "*/*/*/checkpoint.json")


def software() -> dict[str, str]:
    """Returns the versions that a launch from here would run. The source hash also shows uncommitted changes."""
    package = _launched_package()
    versions = {COMMIT: git_commit(package.parent)} | {
        f"version of {name}": package_version(name) for name in _PACKAGES
    }
    found = {key: version for key, version in versions.items() if version is not None}
    return found | {"version of Python": platform.python_version(), "source code of titan": _source_digest([package])}


def surroundings(is_local: bool) -> dict[str, str]:
    """Returns the tuning variables, and for a launch that runs here also this host's processor, GPU and driver."""
    variables = tuning_variables()
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # a scheduler gives each allocation its own
    found = {f"value of {name}": redact(value) for name, value in variables.items()}
    if is_local:
        found["processor"] = cpu_name()
        if (gpu := query_gpu("name,driver_version")) is not None:
            found["GPU or driver"] = gpu
    return found


def inputs(config: JobConfig | MicroConfig) -> dict[str, str]:
    """Returns fingerprints of the local files that a job reads. Data can be large, so only size and time count."""
    if not isinstance(config, JobConfig):
        return {}
    found = {}
    splits: list[Split] = ["train", "validation"] if config.validation.enable else ["train"]
    readers = {f"{split} data": (config, split) for split in splits}
    readers |= {f"data from step {one.from_step}": (in_phase(config, one), "train") for one in config.training.phases}
    for name, (reader, split) in readers.items():
        with suppress(InputError):  # the launch says what is wrong with the data
            sources = configured_sources(reader, origin_of(reader, split), fetch=False)
            if paths := [path for _, source in sources for path in source.files]:
                found[name] = _file_digest(paths)
    for key in _PATH_KEYS:
        if (name := setting_of(config, key)) and os.path.exists(path := os.path.expanduser(name)):
            found[f"content of {key}"] = _file_digest([Path(path)])
    if config.model.is_custom:
        module = config.model.name.partition(":")[0].partition(".")[0]
        if spec := importlib.machinery.PathFinder.find_spec(module, [os.getcwd(), *sys.path]):
            places = spec.submodule_search_locations or [spec.origin or ""]
            found["source code of the model"] = _source_digest(map(Path, places))
    return found


def _launched_package() -> Path:
    """Returns the package that `python -m titan` would import. It prefers one in the working folder."""
    local = Path("titan").absolute()
    is_preferred = (local / "__init__.py").is_file() and not os.environ.get("PYTHONSAFEPATH")
    return local if is_preferred else Path(__file__).parents[1]


def _source_digest(places: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for place in places:
        for path in sorted(place.rglob("[!.]*")) if place.is_dir() else [place]:
            if path.suffix in (".py", ".cpp") and path.is_file():
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _file_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        files = sorted(file for pattern in _FOLDER_PATTERNS for file in path.glob(pattern)) if path.is_dir() else [path]
        for file in files:
            if file.is_file():
                status = file.stat()
                digest.update(repr((file.name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:12]
