"""Shapes of models, and the parameter and FLOP counts that follow from them."""

import math
from dataclasses import dataclass

from titan.spec.errors import ConfigError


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
    family: str = "llama"  # also that of the records and checkpoints that name none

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


def divisors(n: int) -> list[int]:
    return sorted({d for k in range(1, math.isqrt(n) + 1) if n % k == 0 for d in (k, n // k)})


WIKITEXT_2_WORDS = 33_278


@dataclass(frozen=True)
class WordShape:
    name: str
    dim: int = 200
    n_layers: int = 2
    n_heads: int | None = None  # None for the LSTM, like ffn_dim
    ffn_dim: int | None = None
    vocab_size: int = WIKITEXT_2_WORDS  # until the text is read, the most that it may be
    tie_embeddings: bool = False
    dropout: float = 0.2

    def __post_init__(self) -> None:
        if self.n_heads and self.dim % self.n_heads:
            raise ConfigError(
                f"model.dim={self.dim} does not split into model.n_heads={self.n_heads} heads; "
                f"use a multiple of {self.n_heads}"
            )

    @property
    def family(self) -> str:
        return self.name

    @property
    def recurrent(self) -> bool:
        return self.name == "word_lstm"

    @property
    def matmul_weights(self) -> int:
        """N: the head counts, tied or not; the embedding lookup, the biases and the norms do not."""
        layer = 8 * self.dim**2 if self.ffn_dim is None else 4 * self.dim**2 + 2 * self.dim * self.ffn_dim
        return self.n_layers * layer + self.vocab_size * self.dim

    @property
    def parameters(self) -> int:
        biases_and_norms = 8 * self.dim if self.ffn_dim is None else 9 * self.dim + self.ffn_dim
        embedding = 0 if self.tie_embeddings else self.vocab_size * self.dim
        return self.matmul_weights + self.n_layers * biases_and_norms + embedding

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        """Forward and backward. `span` is the sequence length."""
        attention = 0 if self.recurrent else round((6 if causal else 12) * self.n_layers * self.dim * span)
        return 6 * self.matmul_weights + attention


@dataclass(frozen=True)
class CustomShape:
    """Of a user's module. All else that is known of it comes from the config and from the module itself."""

    vocab_size: int
    parameters: int = 0  # until it is built
    family: str = "custom"


Shape = DecoderShape | WordShape | CustomShape


@dataclass(frozen=True)
class Counts:
    """A module's parameters, and its FLOPs a token, forward and backward."""

    parameters: int
    fixed_flops: float
    flops_per_position: float  # attention's, for each position that a token could attend to
    source: str  # "formula", "counted", "counted_on_data" or "declared"
    counted_flops: int | None = None  # for whole sequences, whatever the source

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        return round(self.fixed_flops) + round(self.flops_per_position * span / (2 if causal else 1))
