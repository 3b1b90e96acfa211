"""Checks that the ranks of a training job agree: on their settings when they join, then on the initial weights."""

import importlib.metadata
import socket
import uuid
from dataclasses import asdict
from pathlib import Path

from titan.checkpoint.manifest import Checkpoint
from titan.checkpoint.store import BaseStore
from titan.data.file_hashes import content_hash
from titan.data.sources.resolve import is_hub_name
from titan.data.tokenizers.files import named_tokenizer
from titan.runtime import torchrun
from titan.runtime.agreement import Disagreement, Facts, require_same, shared_settings
from titan.runtime.build_cache import fingerprint_of
from titan.runtime.dtypes import compute_dtype
from titan.runtime.remote import Url
from titan.runtime.world import World
from titan.spec.config import JobConfig
from titan.spec.files import write_atomically
from titan.spec.lists import name_ranks
from titan.spec.paths import is_url
from titan.spec.shapes import Shape
from titan.train.resume.start import Start
from titan.workloads.hf.files import required_file

_REMEDY = "Give every node the same files; their paths may differ"


def job_facts(config: JobConfig) -> Facts:
    """Returns what the ranks compare when they join. Paths may differ between nodes, so only their presence counts."""
    tokenizer = named_tokenizer(config) or ""
    return {
        **shared_settings(config),
        "checkpoint.initial_load_path": "set" if config.checkpoint.initial_load_path else "unset",
        "lora.initial_load_path": "set" if config.lora.initial_load_path else "unset",
        "lora.base_path": "set" if config.lora.base_path else "unset",
        "checkpoint.folder": str(Url.parse(folder)) if is_url(folder := config.checkpoint.folder) else "a local folder",
        # Only rank 0 asks the hub, so a different name on another rank would be ignored.
        "the tokenizer from the hub": tokenizer if is_hub_name(tokenizer) else None,
        # All ranks use the template of rank 0.
        "training.chat_template": "set" if config.training.chat_template else "unset",
        "torchao's version": importlib.metadata.version("torchao") if "float8" in config.model.converters else None,
    }


def shape_facts(shape: Shape) -> Facts:
    return {f"the model's {key}": value for key, value in asdict(shape).items()}


def agree_on_start(start: Start, world: World, store: BaseStore | None = None) -> None:
    """Raises `Disagreement` unless all ranks start from the same weights and share `store`, where the job saves."""
    if world.host_group is None:
        return
    facts = {
        "the checkpoint to resume": _identity(start.resumed),
        "the content of checkpoint.initial_load_path": _identity(start.initial),
        "the content of lora.initial_load_path": start.adapter and content_hash(start.adapter.weights),
        "the adapter's alpha": start.config.lora.alpha,
        **shape_facts(start.shape),
    }
    require_same(world.gather(facts), _REMEDY)
    dtype = {"training.mixed_precision_param": str(compute_dtype(start.config.training, world.device.type))}
    require_same(world.gather(dtype), 'Their GPUs differ; set it to "float32"')
    if store and isinstance(store.folder, Path):  # `job_facts` has compared URLs
        _agree_on_folder(store.folder, world)
    if isinstance(start.initial, str) and not is_hub_name(start.initial) and not is_url(start.initial):
        _agree_on_files(sorted(Path(start.initial).expanduser().glob("*.safetensors")), world)


def _identity(weights: Checkpoint | str | None) -> str | None:
    """Returns a description of the weights that is equal on two nodes if their contents are."""
    if isinstance(weights, Checkpoint):
        return f"step {weights.manifest.step} [{fingerprint_of(weights.manifest.files)}]"
    if weights and is_hub_name(weights):  # the hub's cache names a folder after its commit
        return f"{weights}@{required_file(weights, 'config.json').parent.name}"
    if weights and is_url(weights):
        return f"objects [{fingerprint_of(Url.parse(weights).files('model'))}]"
    return weights and "a Hugging Face folder"


def _agree_on_folder(folder: Path, world: World) -> None:
    """Checks that rank 0 sees every node's checkpoint folder. One rank of each node writes a marker file there."""
    places = world.gather(place := (socket.gethostname(), str(folder.resolve())))
    if len(set(places)) == 1:
        return
    marker = folder / f".rank-{world.rank}-{uuid.uuid4().hex}" if places.index(place) == world.rank else None
    try:
        if marker:
            write_atomically(marker, "")
        names = world.gather(marker and marker.name)
        unseen = [rank for rank, name in enumerate(names) if name and world.rank == 0 and not (folder / name).exists()]
        unseen = world.gather(unseen)[0]
    finally:
        if marker:
            marker.unlink(missing_ok=True)
    if unseen:
        raise Disagreement(
            f"the checkpoint folder of {name_ranks(unseen)} ({places[unseen[0]][1]}) is not that of rank 0 "
            f"({places[0][1]}); put job.dump_folder or checkpoint.folder on a file system that all nodes share, "
            "or set checkpoint.enable=false to save nothing"
        )


def _agree_on_files(paths: list[Path], world: World) -> None:
    """Checks that the files are equal on all ranks. Shared files are not read; copies are hashed once."""
    stamps = [(path.name, (status := path.stat()).st_ino, status.st_size, status.st_mtime_ns) for path in paths]
    if len(set(world.gather(fingerprint_of(stamps)))) == 1:
        return
    # Each rank of a node begins with a different file, and then finds the other hashes in the cache.
    turn = len(paths) * torchrun.place().local_rank // (torchrun.place().local_size or 1)
    hashes = {path.name: content_hash(path) for path in paths[turn:] + paths[:turn]}
    require_same(world.gather({"the content of checkpoint.initial_load_path": fingerprint_of(hashes)}), _REMEDY)
