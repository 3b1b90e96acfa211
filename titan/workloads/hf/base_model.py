"""Finds and recognizes the base model of a LoRA checkpoint, which holds only the adapters. It imports no torch."""

from pathlib import Path

from titan.checkpoint.manifest import Base, Checkpoint
from titan.checkpoint.object_store import find_checkpoint_at
from titan.checkpoint.store import is_checkpoint
from titan.data.sources.resolve import is_hub_name
from titan.runtime.agreement import SINGLE_RANK, Ranks, require_same
from titan.runtime.remote import location
from titan.spec.errors import InputError
from titan.spec.lora import Lora
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.config import read_hf_shape
from titan.workloads.hf.files import is_hf_model, required_file
from titan.workloads.hf.generation import CONFIG

# A Hugging Face model, a checkpoint with all its weights, or the seed of random weights.
BaseWeights = str | Checkpoint | int
_MOVED = "correct the job's checkpoint.initial_load_path, or name its place in lora.base_path (`titan export`: --base)"


def kind_of_weights(source: str | None) -> str:
    """Names the kind of weights at `source`. Ranks compare it first, as each kind takes different collectives."""
    if not source:
        return "unset"
    if is_hf_model(source):
        return "a Hugging Face model"
    return "a checkpoint" if is_checkpoint(location(source)) else "a folder of checkpoints"


def adapters_at(source: str) -> Lora | None:
    """Returns the settings of the LoRA checkpoint at `source`, or None if it holds a whole model or nothing."""
    found = None if is_hf_model(source) else find_checkpoint_at(location(source), thorough=False)
    return found.manifest.lora if found else None


def find_base(
    checkpoint: Checkpoint, moved_to: str | None = None, ranks: Ranks = SINGLE_RANK, thorough: bool = True
) -> BaseWeights:
    """Returns the weights that should be the checkpoint's base. Only loading them shows whether they are."""
    base = checkpoint.manifest.base
    assert base is not None
    source = moved_to or base.source
    remedy = "Give every node a copy of the same kind, and name its place in lora.base_path"
    require_same(ranks.gather({"the base model": kind_of_weights(source)}), remedy)
    if source is None:
        return base.seed
    if is_hf_model(source):
        _require_same_size(checkpoint, source, hf_shape(source).parameters)
        return source
    found = find_checkpoint_at(location(source), ranks, thorough)
    if found is None or found.manifest.lora:
        raise InputError(
            f"{checkpoint.folder} holds only LoRA adapters, and their base model is not at {source}; {_MOVED}"
        )
    _require_same_size(checkpoint, source, found.manifest.shape.parameters)
    return found


def hf_shape(source: str) -> DecoderShape:
    return read_hf_shape(required_file(source, CONFIG), source)[0]


def describe_base(weights: BaseWeights, fingerprints: dict[str, str]) -> Base:
    """Returns what a checkpoint stores about its base. A local path becomes absolute."""
    if isinstance(weights, int):
        return Base(None, fingerprints, seed=weights)
    if isinstance(weights, str) and is_hub_name(weights):  # the hub's cache names a folder after its commit
        return Base(weights, fingerprints, revision=required_file(weights, CONFIG).parent.name)
    place = weights.folder if isinstance(weights, Checkpoint) else location(weights)
    return Base(str(place.resolve() if isinstance(place, Path) else place), fingerprints)


def require_same_base(checkpoint: Checkpoint, found: Base) -> None:
    """Refuses another base than the one that the checkpoint's adapters were trained on."""
    saved = checkpoint.manifest.base
    assert saved is not None
    for kind in sorted(saved.fingerprints.keys() & found.fingerprints.keys()):
        then, now = saved.fingerprints[kind], found.fingerprints[kind]
        if then != now:
            raise _another_base(checkpoint, found.description, f"its weights have the fingerprint {now}, not {then}")


def _require_same_size(checkpoint: Checkpoint, source: str, parameters: int) -> None:
    if parameters != (wanted := checkpoint.manifest.shape.parameters):
        raise _another_base(checkpoint, source, f"it has {parameters:,} parameters, not {wanted:,}")


def _another_base(checkpoint: Checkpoint, found: str, difference: str) -> InputError:
    assert checkpoint.manifest.base is not None
    theirs = checkpoint.manifest.base.description
    history = "That place has changed since" if theirs == found else f"Theirs was {theirs}"
    return InputError(
        f"the adapters in {checkpoint.folder} were trained on another base model than {found}: {difference}. "
        f"{history}; if you have it elsewhere, {_MOVED}. A new run on another model needs another job.dump_folder"
    )
