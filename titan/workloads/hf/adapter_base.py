"""Chooses the base model that an exported adapter names, and checks that PEFT would compute the trained model."""

import logging
from typing import Any

from titan.checkpoint.manifest import Checkpoint
from titan.spec.errors import InputError
from titan.spec.model import SETTINGS_OF_THE_FORWARD_PASS
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.base_model import describe_base, find_base, hf_shape

log = logging.getLogger(__name__)


def base_for_peft(checkpoint: Checkpoint, moved_to: str | None) -> str | None:
    """Returns the base model's name, or None if it is no Hugging Face model. The adapter needs none of its weights."""
    saved = checkpoint.manifest
    assert saved.base is not None and isinstance(saved.shape, DecoderShape)
    base = find_base(checkpoint, moved_to, thorough=False)
    if not isinstance(base, str):
        log.warning(
            f"the adapter's base is {saved.base.description}, which PEFT cannot load, so the adapter names none. For a "
            "checkpoint, export that too, and name the export in --base"
        )
        return None
    ours, theirs = _forward_pass(saved.shape), _forward_pass(hf_shape(base))
    if key := next((key for key in ours if ours[key] != theirs[key]), None):
        raise InputError(
            f"{checkpoint.folder} was trained with model.{key}={ours[key]}, which an adapter cannot store, and {base} "
            f"has {theirs[key]}; export the merged model instead"
        )
    return describe_base(base, {}).source


def _forward_pass(shape: DecoderShape) -> dict[str, Any]:
    settings = {key: getattr(shape, key) for key in (*SETTINGS_OF_THE_FORWARD_PASS, "rope_scaling")}
    # Several patterns can mean the same layers.
    return settings | {"window_pattern": "".join("S" if layer.sliding_window else "F" for layer in shape.layers)}
