"""Turns the config's `[model]` section into a model shape."""

from dataclasses import fields, replace

from titan.spec.config import JobConfig, Model
from titan.spec.errors import ConfigError
from titan.spec.families import DEFAULT_NAME, FLAVORS, WORD_SHAPES
from titan.spec.shapes import CustomShape, DecoderShape, Shape, WordShape

# The keys of `[model]` that change what a decoder computes, but not the sizes of its weights.
SETTINGS_OF_THE_FORWARD_PASS = (
    *("rope_theta", "norm_eps", "sliding_window", "window_pattern"),
    *("n_active_experts", "n_expert_groups", "n_active_groups"),
)


def shape_overrides(model: Model) -> dict[str, int | float]:
    """Returns the shape's fields that the config sets explicitly."""
    return {f.name: value for f in fields(DecoderShape) if (value := getattr(model, f.name, None)) is not None}


def flavor_shape(model: Model) -> DecoderShape:
    if model.name not in FLAVORS:
        raise ConfigError(
            f"model.name={model.name!r} is not one of titan's decoders, and this needs one; use one of {list(FLAVORS)}"
        )
    flavors = FLAVORS[model.name]
    if model.flavor not in flavors:
        raise ConfigError(f"model.flavor={model.flavor!r} is not a {model.name} flavor; use one of {list(flavors)}")
    return flavors[model.flavor].resized(**shape_overrides(model))


def vocabulary_follows_data(config: JobConfig) -> bool:
    """Whether the vocabulary grows to fit the data: only in a new debug, word or user's model.

    Any other model keeps its size, because that size is part of what a benchmark measures.
    """
    model = config.model
    if config.checkpoint.initial_load_path:
        return False
    is_open = model.flavor.startswith("debugmodel") or (model.is_custom and model.flavor not in FLAVORS[DEFAULT_NAME])
    return model.name in WORD_SHAPES or (is_open and model.vocab_size is None)


def model_shape(model: Model) -> Shape:
    if model.is_custom:  # under a preset it keeps the flavor's vocabulary, so that it does the same work
        usual = FLAVORS[DEFAULT_NAME]
        return CustomShape(model.vocab_size or usual.get(model.flavor, usual["debugmodel"]).vocab_size)
    return word_shape(model) if model.name in WORD_SHAPES else flavor_shape(model)


def word_shape(model: Model) -> WordShape:
    usual = WORD_SHAPES[model.name]
    for key, value in shape_overrides(model).items():
        if getattr(usual, key, None) is None:
            raise ConfigError(f"model.{key}={value} does not apply to {model.name}; leave it unset")
    if model.flavor != Model().flavor:
        raise ConfigError(
            f"model.flavor={model.flavor!r} does not apply to {model.name}, which has no flavors; remove the key, "
            "and size the model with model.dim and model.n_layers"
        )
    overrides = {f.name: value for f in fields(usual) if (value := getattr(model, f.name)) is not None}
    return replace(usual, **overrides)
