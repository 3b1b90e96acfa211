"""`titan.build_decoder`: the built-in decoder as the starting point of a user's model."""

from functools import partial
from typing import Any

import torch

from titan.models.decoder import Decoder, initial_std
from titan.models.rope import rope_table
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.families import DEFAULT_NAME
from titan.spec.load import changed
from titan.spec.model import flavor_shape


def build_decoder(config: JobConfig, name: str = DEFAULT_NAME) -> Any:
    """Returns the model that `model.name = name` would train, on the meta device.

    Unchanged, it gives the same losses.
    """
    shape = flavor_shape(changed(config, {"model.name": name}).model)
    if shape.n_experts:  # a user's model gets neither expert parallelism nor MoE-safe activation checkpointing
        raise ConfigError(
            f"build_decoder makes dense models, and this {name} has {shape.n_experts} experts; "
            f'set model.n_experts=0, or train it unchanged with model.name="{name}"'
        )
    with torch.device("meta"):
        model = Decoder(shape, None, config.training.loss_chunks, "sdpa")
    with torch.device("cpu"):
        model.register_buffer("rope", rope_table(shape, range(config.training.seq_len)).float(), persistent=False)
    model.initial_std = partial(initial_std, shape)  # type: ignore[assignment]
    return model
