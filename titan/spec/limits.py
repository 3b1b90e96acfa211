"""Refuses the settings that only the built-in decoder supports, for word models and users' models."""

from functools import partial

from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.shapes import CustomShape, WordShape


def _refuse(config: JobConfig, broken: object, setting: str, remedy: str) -> None:
    if broken:
        raise ConfigError(f"{setting} does not apply to {config.model.name}; {remedy}")


def check_limits(config: JobConfig, shape: WordShape | CustomShape) -> None:
    refuse = partial(_refuse, config)
    for kind in ("tensor", "pipeline", "context"):
        degree = getattr(config.parallelism, key := f"{kind}_parallel_degree")
        refuse(degree > 1, f"parallelism.{key}={degree}", "set it to 1, and use the ranks for data parallelism")
    refuse(config.model.converters, 'model.converters=["float8"]', "leave it empty")
    refuse(config.model.document_masking, "model.document_masking=true", "turn it off")
    backend = config.training.attention_backend
    refuse(backend != "auto", f'training.attention_backend="{backend}"', 'use "auto"')
    if isinstance(shape, CustomShape):
        refuse(config.training.matmul_backend == "onednn", 'training.matmul_backend="onednn"', 'use "auto"')
        return
    refuse(config.is_chat, 'training.dataset_format="chat"', "give it text, or use one of titan's decoders")
    check_dropout(config)
    refuse(
        shape.recurrent and config.compile.covers("model"),
        '"model" in compile.components',
        'compiling would unroll the LSTM token by token, so set compile.components=["loss"]',
    )


def check_dropout(config: JobConfig) -> None:
    """Refuses per-op activation checkpointing for a model with dropout: its recomputation could draw other masks."""
    mode, option = config.activation_checkpoint.mode, config.activation_checkpoint.selective_ac_option
    cause = "with dropout it could give wrong gradients, so use"
    _refuse(config, mode == "memory_budget", f'activation_checkpoint.mode="{mode}"', f'{cause} "selective" or "full"')
    setting = f'activation_checkpoint.selective_ac_option="{option}"'
    _refuse(config, mode == "selective" and not option.isdecimal(), setting, f"{cause} n for every n-th layer")
