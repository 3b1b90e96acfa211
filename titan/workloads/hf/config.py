"""A decoder's shape from and to the `config.json` of `transformers`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from titan.spec.config import Count, Positive
from titan.spec.errors import ConfigError, InputError
from titan.spec.families import FAMILIES
from titan.spec.files import read_json_object
from titan.spec.shapes import DecoderShape, RopeScaling


class _Sizes(BaseModel, allow_inf_nan=False):
    """The defaults are those of `transformers.LlamaConfig`."""

    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    intermediate_size: Count
    vocab_size: Count
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10_000.0
    tie_word_embeddings: bool = False


class _Llama3Rope(BaseModel, allow_inf_nan=False):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


def read_hf_shape(path: Path, source: str) -> tuple[DecoderShape, int]:
    """The shape and the context length in the config.json at `path`, which belongs to the model `source`."""
    settings = read_json_object(path)
    try:
        # transformers 5 gathers under rope_parameters what version 4 keeps in rope_scaling and beside it.
        rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a model's config ({error}); download it again") from None
    settings |= {"rope_type": rope.get("type")} | rope
    if (family := settings.get("model_type")) not in list(FAMILIES):
        raise InputError(
            f"{source} has model_type={family!r}; titan trains only {', '.join(map(repr, FAMILIES))} models"
        )
    try:
        sizes = _Sizes.model_validate(settings)
        _refuse_what_differs(settings, sizes, source)
        scaling = _Llama3Rope.model_validate(rope) if settings["rope_type"] == "llama3" else None
        shape = DecoderShape(
            dim=sizes.hidden_size,
            n_layers=sizes.num_hidden_layers,
            n_heads=sizes.num_attention_heads,
            n_kv_heads=sizes.num_key_value_heads or sizes.num_attention_heads,
            ffn_dim=sizes.intermediate_size,
            vocab_size=sizes.vocab_size,
            rope_theta=sizes.rope_theta,
            rope_scaling=RopeScaling(**scaling.model_dump()) if scaling else None,
            tie_embeddings=sizes.tie_word_embeddings,
            norm_eps=sizes.rms_norm_eps,
            family=str(family),
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path}: {problem['loc'][0]}: {problem['msg']}; correct it or download it again") from None
    except ConfigError as error:
        raise InputError(f"{path} describes no possible model: {error}") from None
    return shape, sizes.max_position_embeddings


def _refuse_what_differs(settings: dict[str, Any], sizes: _Sizes, source: str) -> None:
    possible: dict[str, tuple[Any, ...]] = {
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "attention_dropout": (0,),
        "hidden_act": ("silu", "swish"),
        "head_dim": (sizes.hidden_size // sizes.num_attention_heads,),
        "rope_type": ("default", "llama3"),
        "partial_rotary_factor": (1,),
    }
    for key, values in possible.items():
        if settings.get(key) not in (None, *values):
            raise InputError(
                f"{source} has {key}={json.dumps(settings[key])}, and titan's decoder has only "
                f"{' or '.join(map(json.dumps, values))}; start from another model"
            )
    if settings.get("quantization_config"):
        raise InputError(f"{source} has a quantization_config; start from the model before it was quantized")


def hf_config(shape: DecoderShape, context_length: int) -> dict[str, Any]:
    """In the spelling of transformers 4, which version 5 and other readers also take."""
    if (scaling := shape.rope_scaling) and context_length <= scaling.original_max_position_embeddings:
        # transformers wants a scaled model's limit to lie beyond the context that the scaling starts from.
        context_length = round(scaling.factor * scaling.original_max_position_embeddings)
    return {
        "architectures": [FAMILIES[shape.family].architecture],
        "model_type": shape.family,
        "hidden_size": shape.dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.n_kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.ffn_dim,
        "vocab_size": shape.vocab_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": context_length,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": {"rope_type": "llama3", **asdict(shape.rope_scaling)} if shape.rope_scaling else None,
        "tie_word_embeddings": shape.tie_embeddings,
    }
