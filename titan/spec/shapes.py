"""Model shapes, the spec of each layer, and the parameter and FLOP counts that follow from them."""

import math
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeGuard

from titan.spec.errors import ConfigError


@dataclass(frozen=True)
class RopeScaling:
    """Stretches the RoPE frequencies for longer contexts: all of them if "linear", and otherwise the slow ones.

    A channel pair that turns fewer than `low_freq_factor` times within the original context is stretched. One that
    turns more than `high_freq_factor` times is unchanged. YaRN calls these two beta_slow and beta_fast.
    """

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    rope_type: Literal["llama3", "linear", "yarn"] = "llama3"
    attention_factor: float = 1.0  # multiplies the cosines and sines
    truncate: bool = True  # YaRN's blend begins and ends at whole pairs


class _AttentionWidths:
    """The widths that follow from the heads, for one layer and for a whole model."""

    n_heads: int
    n_kv_heads: int
    head_dim: int

    @property
    def attention_dim(self) -> int:
        """The width of all query heads together."""
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim


@dataclass(frozen=True)
class LayerSpec(_AttentionWidths):
    """All that one decoder layer is built from. The fields mean what they do in `DecoderShape`."""

    dim: int
    norm_eps: float
    n_heads: int
    n_kv_heads: int
    head_dim: int
    qkv_bias: bool
    attention_output_bias: bool
    qk_norm: bool
    sliding_window: int
    ffn_dim: int
    n_experts: int
    n_active_experts: int
    moe_renormalize: bool

    @property
    def is_moe(self) -> bool:
        return self.n_experts > 0

    @property
    def ffn_weights(self) -> int:
        """The weights of the dense feed-forward network, or of one expert."""
        return 3 * self.dim * self.ffn_dim

    @property
    def matmul_weights(self) -> int:
        """The weights that each token is multiplied with: attention, the router, and the token's active experts."""
        attention = 2 * self.dim * (self.attention_dim + self.kv_dim)
        return attention + self.n_experts * self.dim + max(self.n_active_experts, 1) * self.ffn_weights

    @property
    def vector_weights(self) -> int:
        """The weights of norms and biases."""
        count = 2 * self.dim
        if self.qk_norm:
            count += 2 * self.head_dim
        if self.qkv_bias:
            count += self.attention_dim + 2 * self.kv_dim
        if self.attention_output_bias:
            count += self.dim
        return count

    @property
    def inactive_weights(self) -> int:
        """The weights of the experts that a token is not routed to."""
        return (self.n_experts - self.n_active_experts) * self.ffn_weights


@dataclass(frozen=True)
class DecoderShape(_AttentionWidths):
    """The architecture of a decoder. A record or checkpoint that lacks a field means that field's default."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    ffn_dim: int  # in a MoE model, the width of one expert
    vocab_size: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    family: str = "llama"
    head_dim: int = 0  # 0 means dim / n_heads
    qkv_bias: bool = False
    attention_output_bias: bool = False
    qk_norm: bool = False
    sliding_window: int = 0  # how many keys a query sees, including its own; 0 means all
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
            raise ConfigError(
                f"model.head_dim={self.head_dim} is odd, but RoPE rotates pairs of channels; use an even width"
            )
        if self.n_heads % self.n_kv_heads:
            raise ConfigError(
                f"model.n_kv_heads={self.n_kv_heads} does not divide model.n_heads={self.n_heads}; "
                f"use one of {divisors(self.n_heads)}"
            )
        self._check_experts()

    def _check_experts(self) -> None:
        experts, active = self.n_experts, self.n_active_experts
        remedy = f"set it to the number of experts for each token, from 1 to {experts}"
        if experts and not active:
            raise ConfigError(f"model.n_active_experts is needed with model.n_experts={experts}; {remedy}")
        if experts and not 0 < active <= experts:
            raise ConfigError(f"model.n_active_experts={active} is more than model.n_experts={experts}; {remedy}")
        for key in ("n_active_experts", "moe_aux_loss_weight"):
            if not experts and (value := getattr(self, key)):
                raise ConfigError(f"model.{key}={value} is for a MoE model; set model.n_experts, or remove it")

    def layer_spec(self, index: int) -> LayerSpec:
        """Returns the spec of one layer. This is the only place that may make layers differ from each other."""
        return LayerSpec(**{field.name: getattr(self, field.name) for field in fields(LayerSpec)})

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(self.layer_spec(index) for index in range(self.n_layers))

    @cached_property
    def layer_counts(self) -> Counter[LayerSpec]:
        """How many layers have each spec."""
        return Counter(self.layers)

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        """The indices of the layers that have experts."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.is_moe)

    def resized(self, **changes: Any) -> Self:
        """Returns a shape with other sizes. A head_dim that was dim / n_heads stays so, and n_experts=0 resets the MoE
        settings.
        """
        follows: dict[str, Any] = {"head_dim": 0} if self.attention_dim == self.dim else {}
        if changes.get("n_experts") == 0:
            changes |= {"n_active_experts": 0, "moe_aux_loss_weight": 0.0}
        return replace(self, **follows | changes)

    def window_within(self, seq_len: int) -> int:
        """Returns the sliding window, or 0 if it is too long to hide any key at this sequence length."""
        return self.sliding_window if self.sliding_window < seq_len else 0

    @property
    def head_weights(self) -> int:
        """The weights of the output projection."""
        return self.vocab_size * self.dim

    @cached_property
    def matmul_weights(self) -> int:
        """The N of the 6N FLOPs formula. It includes the output projection, even if that is tied.

        It leaves out the embedding lookup, norms, biases and inactive experts.
        """
        return sum(count * layer.matmul_weights for layer, count in self.layer_counts.items()) + self.head_weights

    @cached_property
    def active_parameters(self) -> int:
        vectors = sum(count * layer.vector_weights for layer, count in self.layer_counts.items()) + self.dim
        return self.matmul_weights + vectors + (0 if self.tie_embeddings else self.head_weights)

    @cached_property
    def parameters(self) -> int:
        inactive = sum(count * layer.inactive_weights for layer, count in self.layer_counts.items())
        return self.active_parameters + inactive

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        """Returns the FLOPs of the forward and backward pass.

        `span` is the sequence length. With document masking it is the length of a token's document, averaged over
        the tokens.
        """
        attention = sum(
            12 * count * layer.attention_dim * attended_keys(span, layer.sliding_window, causal)
            for layer, count in self.layer_counts.items()
        )
        return 6 * self.matmul_weights + round(attention)


def attended_keys(span: float, window: int, causal: bool) -> float:
    """Returns how many keys the average query sees. With `causal`, later keys do not count."""
    reach = min(span, window or span)
    return reach * (1 - reach / (2 * span)) if causal and span else reach


def divisors(n: int) -> list[int]:
    return sorted({d for k in range(1, math.isqrt(n) + 1) if n % k == 0 for d in (k, n // k)})


WIKITEXT_2_WORDS = 33_278


@dataclass(frozen=True)
class WordShape:
    """The architecture of a word-level Transformer or LSTM."""

    name: str
    dim: int = 200
    n_layers: int = 2
    n_heads: int | None = None  # None for the LSTM, like ffn_dim
    ffn_dim: int | None = None
    vocab_size: int = WIKITEXT_2_WORDS  # an upper limit, until the text has been read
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
        """The N of the 6N FLOPs formula: with the output projection, and without embedding lookup, biases and norms."""
        layer = 8 * self.dim**2 if self.ffn_dim is None else 4 * self.dim**2 + 2 * self.dim * self.ffn_dim
        return self.n_layers * layer + self.vocab_size * self.dim

    @property
    def parameters(self) -> int:
        biases_and_norms = 8 * self.dim if self.ffn_dim is None else 9 * self.dim + self.ffn_dim
        embedding = 0 if self.tie_embeddings else self.vocab_size * self.dim
        return self.matmul_weights + self.n_layers * biases_and_norms + embedding

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        """Returns the FLOPs of the forward and backward pass. `span` is the sequence length."""
        attention = 0 if self.recurrent else round((6 if causal else 12) * self.n_layers * self.dim * span)
        return 6 * self.matmul_weights + attention


@dataclass(frozen=True)
class CustomShape:
    """What titan knows about a user's model apart from the config and the module itself."""

    vocab_size: int
    parameters: int = 0  # until it is built
    family: str = "custom"


Shape = DecoderShape | WordShape | CustomShape


def has_experts(shape: Shape) -> TypeGuard[DecoderShape]:
    return isinstance(shape, DecoderShape) and shape.n_experts > 0


@dataclass(frozen=True)
class Counts:
    """A model's parameter count, and its FLOPs per token for the forward and backward pass."""

    parameters: int
    fixed_flops: float
    flops_per_position: float  # attention's FLOPs for each key that a token can attend to
    source: str  # "formula", "counted", "counted_on_data" or "declared"
    counted_flops: int | None = None  # as counted in a real pass over a whole sequence, whatever `source` is
    idle_parameters: int = 0  # those of the experts that a token is not routed to
    sliding_window: int = 0

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.idle_parameters

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        keys = attended_keys(span, self.sliding_window, causal)
        return round(self.fixed_flops) + round(self.flops_per_position * keys)
