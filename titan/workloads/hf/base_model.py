"""Finds the base model of a LoRA checkpoint, which holds only the adapters. It imports no torch."""

import logging
from pathlib import Path

from titan.checkpoint.manifest import Base, Checkpoint
from titan.checkpoint.object_store import find_checkpoint_at
from titan.data.sources.resolve import is_hub_name
from titan.runtime.agreement import SINGLE_RANK, Ranks, require_same
from titan.runtime.remote import location
from titan.spec.errors import InputError
from titan.spec.model import SETTINGS_OF_THE_FORWARD_PASS
from titan.workloads.hf.config import read_hf_shape
from titan.workloads.hf.files import is_hf_model, required_file

log = logging.getLogger(__name__)

# A Hugging Face model, a checkpoint with all its weights, or the seed of random weights.
BaseWeights = str | Checkpoint | int
_MOVED = "name its place in lora.base_path, or for `titan export` in --base"


def find_base(
    checkpoint: Checkpoint, moved_to: str | None = None, ranks: Ranks = SINGLE_RANK, thorough: bool = True
) -> BaseWeights:
    """Returns the weights that should be the checkpoint's base. Only loading them shows whether they are."""
    base = checkpoint.manifest.base
    assert base is not None
    if (source := moved_to or base.source) is None:
        return base.seed
    # The two kinds take different collectives, so ranks that disagree would hang.
    is_hf = is_hf_model(source)
    require_same(ranks.gather({"whether the base is a Hugging Face model": is_hf}), "Give every node the same files")
    if is_hf:
        return source
    if (found := find_checkpoint_at(location(source), ranks, thorough)) is None:
        raise InputError(
            f"{checkpoint.folder} holds only LoRA adapters, and their base model is not at {source}; {_MOVED}"
        )
    if found.manifest.base is None:
        return found
    if moved_to is None:
        raise InputError(f"{source} held the base model of {checkpoint.folder}, and now holds adapters; {_MOVED}")
    return find_base(found, None, ranks, thorough)


def describe_base(weights: BaseWeights, fingerprints: dict[str, str]) -> Base:
    """Returns what a checkpoint stores about its base. A local path becomes absolute."""
    if isinstance(weights, int):
        return Base(source=None, seed=weights, fingerprints=fingerprints)
    if isinstance(weights, str) and is_hub_name(weights):
        return Base(source=weights, fingerprints=fingerprints)
    place = weights.folder if isinstance(weights, Checkpoint) else location(weights)
    return Base(source=str(place.resolve() if isinstance(place, Path) else place), fingerprints=fingerprints)


def require_same_base(checkpoint: Checkpoint, found: Base) -> None:
    """Refuses another base than the one that the checkpoint's adapters were trained on."""
    saved = checkpoint.manifest.base
    assert saved is not None
    for kind in saved.fingerprints.keys() & found.fingerprints.keys():
        if saved.fingerprints[kind] != found.fingerprints[kind]:
            raise InputError(
                f"the adapters in {checkpoint.folder} were trained on another base model than {found.description}: "
                f"the weights' fingerprint was {saved.fingerprints[kind]}, and is now {found.fingerprints[kind]}. "
                f"Their base was then {saved.description}; if it has moved, {_MOVED}"
            )


def base_for_peft(checkpoint: Checkpoint, moved_to: str | None) -> str | None:
    """Returns the base model's name for an exported adapter, or None if it is no Hugging Face model."""
    saved = checkpoint.manifest
    overrides = [key for key in SETTINGS_OF_THE_FORWARD_PASS if saved.config["model"][key] is not None]
    base = find_base(checkpoint, moved_to, thorough=False)
    if not isinstance(base, str):
        log.warning(
            f"the adapter's base is {describe_base(base, {}).description}, which PEFT cannot load, so the adapter "
            "names none. For a checkpoint, export that too, and name the export in --base"
        )
        return None
    theirs, _ = read_hf_shape(required_file(base, "config.json"), base)
    if differing := [key for key in overrides if getattr(saved.shape, key) != getattr(theirs, key)]:
        raise InputError(
            f"{checkpoint.folder} was trained with model.{differing[0]}={getattr(saved.shape, differing[0])}, which an "
            f"adapter cannot store, and {base} has {getattr(theirs, differing[0])}; export the merged model instead"
        )
    return describe_base(base, {}).source
