"""Converts a decoder's shape from and to the `config.json` of `transformers`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from titan.spec.errors import ConfigError, InputError
from titan.spec.families import FAMILIES
from titan.spec.files import read_json_object
from titan.spec.key_types import MAX_EXPERTS, MAX_LAYERS, Count, NotNegative, Positive
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.dialects import DIALECTS, EXPERT_COUNTS, FIXED, Dialect
from titan.workloads.hf.rope import gathered_rope, read_scaling, scaling_settings, stretched_context

_ExpertCount = Annotated[Count, Field(le=MAX_EXPERTS)]


class _Sizes(BaseModel, allow_inf_nan=False):
    """The sizes in a `config.json`. A default here applies to the families that do not read that key."""

    hidden_size: Count
    num_hidden_layers: Annotated[Count, Field(le=MAX_LAYERS)]
    num_attention_heads: Count
    num_key_value_heads: Count | None
    head_dim: Count | None
    intermediate_size: Count
    vocab_size: Count
    max_position_embeddings: Count
    rms_norm_eps: Positive
    rope_theta: Positive
    tie_word_embeddings: bool
    attention_bias: bool | None = False
    use_sliding_window: bool | None = True
    moe_intermediate_size: Count = 0
    num_experts: _ExpertCount = 0
    num_local_experts: _ExpertCount = 0
    num_experts_per_tok: Count = 0
    norm_topk_prob: bool = True
    router_aux_loss_coef: NotNegative = 0.0


class _WindowedLayers(BaseModel):
    sliding_window: Count
    max_window_layers: int = 0  # this many first layers have no window
    layer_types: Annotated[list[Literal["full_attention", "sliding_attention"]], Field(min_length=1)] | None = None


def read_hf_shape(path: Path, source: str) -> tuple[DecoderShape, int]:
    """Returns the shape and the context length in the config.json at `path`, which belongs to the model `source`."""
    settings = read_json_object(path)
    try:
        return _shape_of(settings, source)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path}: {problem['loc'][0]}: {problem['msg']}; correct it or download it again") from None
    except ConfigError as error:
        raise InputError(f"{path} describes an impossible model: {error}") from None


def _shape_of(settings: dict[str, Any], source: str) -> tuple[DecoderShape, int]:
    if (family := settings.get("model_type")) not in list(DIALECTS):
        raise InputError(
            f"{source} has model_type={family!r}; titan trains only {', '.join(map(repr, DIALECTS))} models, "
            "so start from one of those"
        )
    dialect = DIALECTS[family]
    try:
        rope = gathered_rope(settings)
    except (ValueError, TypeError) as error:
        raise InputError(f"{source}'s RoPE settings are not a model's config ({error}); download it again") from None
    _refuse_what_differs(settings, rope, source)
    settings = dialect.defaults | _with_one_count(settings, dialect, source)
    settings["rope_theta"] = rope.get("rope_theta", settings["rope_theta"])
    sizes = _Sizes.model_validate({key: settings[key] for key in dialect.defaults})
    shape = DecoderShape(
        dim=sizes.hidden_size,
        n_layers=sizes.num_hidden_layers,
        n_heads=sizes.num_attention_heads,
        n_kv_heads=sizes.num_key_value_heads or sizes.num_attention_heads,
        ffn_dim=sizes.moe_intermediate_size or sizes.intermediate_size,
        vocab_size=sizes.vocab_size,
        rope_theta=sizes.rope_theta,
        rope_scaling=read_scaling(rope, sizes.max_position_embeddings),
        tie_embeddings=sizes.tie_word_embeddings,
        norm_eps=sizes.rms_norm_eps,
        family=family,
        head_dim=sizes.head_dim or sizes.hidden_size // sizes.num_attention_heads,
        qkv_bias=sizes.attention_bias or "qkv_bias" in dialect.built_in,
        attention_output_bias=bool(sizes.attention_bias),
        qk_norm="qk_norm" in dialect.built_in,
        sliding_window=_window(settings, sizes, dialect, source),
        n_experts=sizes.num_experts or sizes.num_local_experts,
        n_active_experts=sizes.num_experts_per_tok,
        moe_aux_loss_weight=sizes.router_aux_loss_coef,
        moe_renormalize=sizes.norm_topk_prob,
    )
    return shape, sizes.max_position_embeddings


def _refuse_what_differs(settings: dict[str, Any], rope: dict[str, Any], source: str) -> None:
    for key, (values, remedy) in FIXED.items():
        if (value := rope.get(key, settings.get(key))) not in (None, *values):
            raise InputError(
                f"{source} has {key}={json.dumps(value)}, and titan's decoder has only "
                f"{' or '.join(map(json.dumps, values))}; {remedy}"
            )
    if kinds := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise InputError(
            f"{source} has rope_parameters for each kind of layer ({', '.join(kinds)}), and titan's decoder has one "
            "RoPE; if the layers are alike, put their settings directly under rope_parameters"
        )
    if settings.get("quantization_config"):
        raise InputError(f"{source} has a quantization_config; start from the model before it was quantized")


def _with_one_count(settings: dict[str, Any], dialect: Dialect, source: str) -> dict[str, Any]:
    """Puts the number of experts under the family's own key, whichever of the two keys the file uses."""
    own = [key for key in EXPERT_COUNTS if key in dialect.defaults]
    given = [settings[key] for key in EXPERT_COUNTS if key in settings]
    if own and given and given[0] != given[-1]:
        both = " and ".join(f"{key}={json.dumps(settings[key])}" for key in EXPERT_COUNTS)
        raise InputError(f"{source} has {both}, which are two names of one number; remove the wrong one")
    return settings | dict(zip(own, given, strict=False))


def _window(settings: dict[str, Any], sizes: _Sizes, dialect: Dialect, source: str) -> int:
    if "sliding_window" not in dialect.defaults or settings["sliding_window"] is None or not sizes.use_sliding_window:
        return 0
    said = _WindowedLayers.model_validate(settings)
    if said.layer_types:
        key, windowed = "layer_types", {kind == "sliding_attention" for kind in said.layer_types}
    else:
        key, windowed = "max_window_layers", {n >= said.max_window_layers for n in range(sizes.num_hidden_layers)}
    if windowed == {True}:
        return said.sliding_window
    if key not in dialect.defaults:
        raise InputError(
            f"{source} has a sliding_window and {key}={json.dumps(settings[key])}, which transformers ignores in a "
            f"{settings['model_type']} model; remove {key} for a window on every layer, or set sliding_window to null"
        )
    if windowed == {False}:
        return 0
    raise InputError(
        f"{source} has {key}={json.dumps(settings[key])}, so a sliding_window on only some layers, and titan's "
        "decoder has it on all or on none; start from another model"
    )


def as_exported(shape: DecoderShape) -> DecoderShape:
    """Returns `shape` in its own family, or else in the first related family whose config.json can describe it."""
    problems = []
    for family in (shape.family, *DIALECTS[shape.family].relatives):
        held = replace(shape, family=family)
        if not (lost := _lost_in_export(held)):
            return held
        problems.append(f"{FAMILIES[family].architecture} cannot have {lost}")
    raise InputError(
        f"no architecture of transformers computes this {shape.family} model: {'; '.join(problems)}. Train a model "
        "without that, or read the checkpoint with PyTorch's own tools (docs/records.md)"
    )


def _lost_in_export(shape: DecoderShape) -> str:
    """Returns the features of `shape` that its family's config.json cannot express, or an empty string."""
    dialect = DIALECTS[shape.family]
    if dialect.heads_divide_width and shape.dim % shape.n_heads:
        return f"n_heads={shape.n_heads} with dim={shape.dim}"
    if bool(shape.n_experts) != any(key in dialect.defaults for key in EXPERT_COUNTS):
        return f"n_experts={shape.n_experts}"
    read_back = asdict(_shape_of(hf_config(shape, 1), "the export")[0])
    return " and ".join(f"{key}={json.dumps(value)}" for key, value in asdict(shape).items() if value != read_back[key])


def hf_config(shape: DecoderShape, context_length: int) -> dict[str, Any]:
    """Returns the config.json of a shape from `as_exported`, with the keys of transformers 4, which version 5 also
    reads.
    """
    scaling, read = shape.rope_scaling, DIALECTS[shape.family].defaults
    # If the experts' width has its own key, intermediate_size is the width of a dense layer with the same FLOPs.
    widths = shape.n_active_experts if "moe_intermediate_size" in read else 1
    settings = {
        "architectures": [FAMILIES[shape.family].architecture],
        "model_type": shape.family,
        "hidden_size": shape.dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.n_kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": widths * shape.ffn_dim,
        "vocab_size": shape.vocab_size,
        "hidden_act": "silu",
        "attention_bias": shape.attention_output_bias,
        "mlp_bias": False,
        "max_position_embeddings": stretched_context(scaling, context_length) if scaling else context_length,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling_settings(scaling) if scaling else None,
        "tie_word_embeddings": shape.tie_embeddings,
        "use_sliding_window": shape.sliding_window > 0,
        "sliding_window": shape.sliding_window or None,
        "max_window_layers": 0 if shape.sliding_window else shape.n_layers,
        "moe_intermediate_size": shape.ffn_dim,
        **dict.fromkeys(EXPERT_COUNTS, shape.n_experts),
        "num_experts_per_tok": shape.n_active_experts,
        "norm_topk_prob": shape.moe_renormalize,
        "router_aux_loss_coef": shape.moe_aux_loss_weight,
    }
    written = {"architectures", "model_type", "rope_scaling", *read}
    return {key: value for key, value in settings.items() if key in written}
