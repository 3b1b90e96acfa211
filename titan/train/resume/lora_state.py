"""Loads the two parts of a LoRA model into a trainer: its frozen base, and its adapters."""

import logging
from dataclasses import replace

from titan.checkpoint.fingerprint import Fingerprint
from titan.checkpoint.manifest import Base, Checkpoint
from titan.checkpoint.tensors import DTYPES, Piece, TensorReader
from titan.spec.lora import is_factor
from titan.spec.shapes import DecoderShape
from titan.spec.stand_in import is_stand_in
from titan.train.trainer import Evaluator
from titan.workloads.hf.base_model import BaseWeights, describe_base, require_same_base
from titan.workloads.hf.base_weights import reading_base
from titan.workloads.hf.peft_config import PeftAdapter
from titan.workloads.hf.peft_weights import load_adapter, merge_adapters

log = logging.getLogger(__name__)


def base_pieces(target: Evaluator) -> dict[str, Piece]:
    """Returns this rank's weights and buffers, without any adapters."""
    state = target.weights() | target.buffers()
    return {name: Piece.of(one) for name, one in state.items() if not (target.workload.lora and is_factor(name))}


def identify_base(target: Evaluator, weights: BaseWeights) -> Base:
    """Describes the base model that `target` has loaded from `weights`. Every rank must call it."""
    fingerprint = Fingerprint(target.dtype if target.workload.lora else DTYPES[target.config.training.dtype])
    fingerprint.add(base_pieces(target))
    return describe_base(weights, fingerprint.result(target.world))


def load_base(target: Evaluator, checkpoint: Checkpoint, weights: BaseWeights) -> None:
    """Loads the base model of a LoRA checkpoint from `weights`, and refuses any other model."""
    saved = checkpoint.manifest.base
    assert saved is not None
    with reading_base(weights, _shape_of(target)) as fill:
        fill(base_pieces(target))
    found = identify_base(target, weights)
    if not (target.world.simulated or is_stand_in(target.world.device.type)):  # these do not see all values
        require_same_base(checkpoint, found)
    if target.workload.lora:
        target.base = replace(found, fingerprints=saved.fingerprints | found.fingerprints)


def merge_checkpoint(target: Evaluator, checkpoint: Checkpoint) -> None:
    """Adds the checkpoint's adapters to the weights of a model that has none."""
    assert checkpoint.manifest.lora is not None
    log.info(f"merging the adapters of {checkpoint.folder} into their base model, because lora.rank is 0")
    reader, lora = TensorReader(checkpoint), checkpoint.manifest.lora
    merge_adapters(lora, _shape_of(target), lambda name: reader.read(f"model.{name}"), base_pieces(target))


def load_peft_adapter(target: Evaluator, adapter: PeftAdapter) -> None:
    load_adapter(adapter, _shape_of(target), {name: Piece.of(one) for name, one in target.weights().items()})
    named = f", which names {adapter.base} as its base" if adapter.base else ""
    log.info(f"LoRA: loaded the adapter {target.config.lora.initial_load_path}{named}")


def _shape_of(target: Evaluator) -> DecoderShape:
    assert isinstance(target.workload.shape, DecoderShape)
    return target.workload.shape
