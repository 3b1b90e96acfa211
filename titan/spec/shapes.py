"""Shapes of models, and the parameter and FLOP counts that follow from them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeGuard

from titan.spec.errors import ConfigError


@dataclass(frozen=True)
class RopeScaling:
    """A stretch of the rotary frequencies: of all of them if "linear", and otherwise of the slow ones.

    A pair that turns fewer than `low_freq_factor` times within the original context is stretched, and one that turns
    more than `high_freq_factor` times stays. YaRN calls these two beta_slow and beta_fast.
    """

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    rope_type: Literal["llama3", "linear", "yarn"] = "llama3"
    attention_factor: float = 1.0  # of the cosines and sines
    truncate: bool = True  # YaRN's blend begins and ends at whole pairs


@dataclass(frozen=True)
class DecoderShape:
    """Every default is also the value of the records and checkpoints that lack the field."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    ffn_dim: int  # of one expert, if there are any
    vocab_size: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    family: str = "llama"
    head_dim: int = 0  # 0 becomes dim / n_heads
    qkv_bias: bool = False
    attention_output_bias: bool = False
    qk_norm: bool = False
    sliding_window: int = 0  # the keys that a query sees, its own included; 0 is all
    n_experts: int = 0
    n_active_experts: int = 0
    moe_aux_loss_weight: float = 0.0
    moe_renormalize: bool = True  # the chosen experts' probabilities are scaled to sum to one

    def __post_init__(self) -> None:
        if not self.head_dim:
            if self.dim % (2 * self.n_heads):
                raise ConfigError(
                    f"model.dim={self.dim} does not split into model.n_heads={self.n_heads} heads of even width; "
                    f"use a multiple of {2 * self.n_heads}, or set model.head_dim"
                )
            object.__setattr__(self, "head_dim", self.dim // self.n_heads)
        if self.head_dim % 2:
            raise ConfigError(f"model.head_dim={self.head_dim} is odd, and RoPE turns pairs; use an even width")
        if self.n_heads % self.n_kv_heads:
            raise ConfigError(
                f"model.n_kv_heads={self.n_kv_heads} does not divide model.n_heads={self.n_heads}; "
                f"use one of {divisors(self.n_heads)}"
            )
        self._check_experts()

    def _check_experts(self) -> None:
        experts, active = self.n_experts, self.n_active_experts
        if experts and not 0 < active <= experts:
            fault = f"={active} is more than" if active else " is needed with"
            raise ConfigError(
                f"model.n_active_experts{fault} model.n_experts={experts}; "
                f"set it to the experts that a token goes to, from 1 to {experts}"
            )
        for key in ("n_active_experts", "moe_aux_loss_weight"):
            if not experts and (value := getattr(self, key)):
                raise ConfigError(f"model.{key}={value} is for a model with experts; set model.n_experts, or remove it")

    def resized(self, **changes: Any) -> Self:
        """Heads that shared out the width still do, and a model that loses its experts loses their settings."""
        follows: dict[str, Any] = {"head_dim": 0} if self.attention_dim == self.dim else {}
        if changes.get("n_experts") == 0:
            changes |= {"n_active_experts": 0, "moe_aux_loss_weight": 0.0}
        return replace(self, **follows | changes)

    def window_within(self, seq_len: int) -> int:
        """The sliding window, or 0 if it hides no key of so long a sequence."""
        return self.sliding_window if self.sliding_window < seq_len else 0

    @property
    def attention_dim(self) -> int:
        """Of all query heads."""
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def ffn_weights(self) -> int:
        """Of a dense feed-forward part, or of one expert."""
        return 3 * self.dim * self.ffn_dim

    @property
    def layer_matmul_weights(self) -> int:
        """Those that a token meets: attention, the router, and the experts that it goes to."""
        attention = 2 * self.dim * (self.attention_dim + self.kv_dim)
        return attention + self.n_experts * self.dim + max(self.n_active_experts, 1) * self.ffn_weights

    @property
    def layer_vector_weights(self) -> int:
        """Norms and biases."""
        biases = self.qkv_bias * (self.attention_dim + 2 * self.kv_dim) + self.attention_output_bias * self.dim
        return 2 * self.dim + self.qk_norm * 2 * self.head_dim + biases

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.dim

    @property
    def matmul_weights(self) -> int:
        """N: the head counts, tied or not; the embedding lookup, norms, biases and unchosen experts do not."""
        return self.n_layers * self.layer_matmul_weights + self.head_weights

    @property
    def active_parameters(self) -> int:
        vectors = self.n_layers * self.layer_vector_weights + self.dim
        return self.matmul_weights + vectors + (0 if self.tie_embeddings else self.head_weights)

    @property
    def parameters(self) -> int:
        return self.active_parameters + self.n_layers * (self.n_experts - self.n_active_experts) * self.ffn_weights

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        """Forward and backward. `span` is the sequence length, or with document masking the mean
        length of the document that a token lies in."""
        keys = attended_keys(span, self.sliding_window, causal)
        return 6 * self.matmul_weights + round(12 * self.n_layers * self.attention_dim * keys)


def attended_keys(span: float, window: int, causal: bool) -> float:
    """For the mean query: all within reach, or if `causal` only those that come before it."""
    reach = min(span, window or span)
    return reach * (1 - reach / (2 * span)) if causal and span else reach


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


def has_experts(shape: Shape) -> TypeGuard[DecoderShape]:
    return isinstance(shape, DecoderShape) and shape.n_experts > 0


@dataclass(frozen=True)
class Counts:
    """A module's parameters, and its FLOPs a token, forward and backward."""

    parameters: int
    fixed_flops: float
    flops_per_position: float  # attention's, for each position that a token could attend to
    source: str  # "formula", "counted", "counted_on_data" or "declared"
    counted_flops: int | None = None  # for whole sequences, whatever the source
    idle_parameters: int = 0  # of the experts that a token does not go to
    sliding_window: int = 0

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.idle_parameters

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        keys = attended_keys(span, self.sliding_window, causal)
        return round(self.fixed_flops) + round(self.flops_per_position * keys)
