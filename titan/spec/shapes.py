"""Llama shapes, and the parameter and FLOP counts that follow from them."""

import math
from dataclasses import dataclass, fields, replace

from titan.spec.config import JobConfig, Model
from titan.spec.errors import ConfigError
from titan.spec.word import WORD_SHAPES, WordShape, word_shape


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretch of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class DecoderShape:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    ffn_dim: int
    vocab_size: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_embeddings: bool = False
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.dim % (2 * self.n_heads):
            raise ConfigError(
                f"model.dim={self.dim} does not split into model.n_heads={self.n_heads} heads of even width; "
                f"use a multiple of {2 * self.n_heads}"
            )
        if self.n_heads % self.n_kv_heads:
            raise ConfigError(
                f"model.n_kv_heads={self.n_kv_heads} does not divide model.n_heads={self.n_heads}; "
                f"use one of {divisors(self.n_heads)}"
            )

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    @property
    def layer_matmul_weights(self) -> int:
        return self.dim * (2 * (self.n_heads + self.n_kv_heads) * self.head_dim + 3 * self.ffn_dim)

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.dim

    @property
    def matmul_weights(self) -> int:
        """N: the head counts, tied or not; the embedding lookup and the norms do not."""
        return self.n_layers * self.layer_matmul_weights + self.head_weights

    @property
    def parameters(self) -> int:
        norms = (2 * self.n_layers + 1) * self.dim
        return self.matmul_weights + norms + (0 if self.tie_embeddings else self.head_weights)

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        """Forward and backward. `span` is the sequence length, or with document masking the mean
        length of the document that a token lies in."""
        return 6 * self.matmul_weights + round((6 if causal else 12) * self.n_layers * self.dim * span)


Shape = DecoderShape | WordShape


def divisors(n: int) -> list[int]:
    return sorted({d for k in range(1, math.isqrt(n) + 1) if n % k == 0 for d in (k, n // k)})


# Columns: width, layers, heads, KV heads, feed-forward width, vocabulary. From Meta's model cards.
FLAVORS = {
    "llama2": {
        "debugmodel": DecoderShape(256, 6, 8, 8, 768, 2048),
        "7B": DecoderShape(4096, 32, 32, 32, 11008, 32000),
        "13B": DecoderShape(5120, 40, 40, 40, 13824, 32000),
        "70B": DecoderShape(8192, 80, 64, 8, 28672, 32000),
    },
    "llama3": {
        "debugmodel": DecoderShape(256, 6, 8, 4, 768, 2048, 500_000.0, RopeScaling(8.0)),
        "1B": DecoderShape(2048, 16, 32, 8, 8192, 128256, 500_000.0, RopeScaling(32.0), tie_embeddings=True),
        "3B": DecoderShape(3072, 28, 24, 8, 8192, 128256, 500_000.0, RopeScaling(32.0), tie_embeddings=True),
        "8B": DecoderShape(4096, 32, 32, 8, 14336, 128256, 500_000.0, RopeScaling(8.0)),
        "70B": DecoderShape(8192, 80, 64, 8, 28672, 128256, 500_000.0, RopeScaling(8.0)),
        "405B": DecoderShape(16384, 126, 128, 8, 53248, 128256, 500_000.0, RopeScaling(8.0)),
    },
}


def shape_overrides(model: Model) -> dict[str, int | float]:
    """The shape's fields that the config sets itself."""
    return {f.name: value for f in fields(DecoderShape) if (value := getattr(model, f.name, None)) is not None}


def flavor_shape(model: Model) -> DecoderShape:
    if model.name not in FLAVORS:
        raise ConfigError(f"model.name={model.name!r} is no Llama, and this needs one; use one of {list(FLAVORS)}")
    flavors = FLAVORS[model.name]
    if model.flavor not in flavors:
        raise ConfigError(f"model.flavor={model.flavor!r} is not a {model.name} flavor; use one of {list(flavors)}")
    return replace(flavors[model.flavor], **shape_overrides(model))  # type: ignore[arg-type]


def vocabulary_follows_data(config: JobConfig) -> bool:
    """That of a new debug or word model does. Any other model's size is part of what is measured."""
    model = config.model
    if config.checkpoint.initial_load_path:
        return False
    return model.name in WORD_SHAPES or (model.flavor == "debugmodel" and model.vocab_size is None)


def model_shape(model: Model) -> Shape:
    return word_shape(model) if model.name in WORD_SHAPES else flavor_shape(model)
