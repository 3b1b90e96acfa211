"""Model shapes, and the parameter and FLOP counts that follow from them."""

import math
from collections import Counter
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeGuard

from titan.spec.errors import ConfigError
from titan.spec.layers import AttentionWidths, LayerSpec, ScoreFunction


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
    softmax_mscale: float = 0.0  # DeepSeek's `mscale_all_dim`, with which YaRN also sharpens the softmax

    @property
    def softmax_gain(self) -> float:
        """What attention's logits are multiplied by, besides 1 / sqrt(head_dim)."""
        return (1 + 0.1 * self.softmax_mscale * math.log(max(self.factor, 1))) ** 2


# The values that these fields have in a model, or a layer, without experts.
_WITHOUT_EXPERTS: dict[str, Any] = {
    "n_experts": 0,
    "n_active_experts": 0,
    "moe_aux_loss_weight": 0.0,
    "n_dense_layers": 0,
    "dense_ffn_dim": 0,
    "n_shared_experts": 0,
    "moe_bias": False,
    "moe_score_function": "softmax",
    "moe_bias_update_rate": 0.0,
    "moe_route_scale": 1.0,
    "n_expert_groups": 1,
    "n_active_groups": 1,
    "swiglu_limit": 0.0,
}


@dataclass(frozen=True)
class DecoderShape(AttentionWidths):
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
    window_pattern: str = "S"  # repeats over the layers: "S" has the sliding window, and "F" full attention
    attention_sinks: bool = False  # each head has a learnt logit that takes part in its softmax
    # Multi-head latent attention (MLA). `head_dim` is then the width of a query or key, with its rotated part.
    q_lora_rank: int = 0  # the width of the queries' latent; 0 projects them directly
    kv_lora_rank: int = 0  # the width of the latent of keys and values; 0 means grouped-query attention
    rope_head_dim: int = 0  # RoPE rotates only these last channels of a head
    v_head_dim: int = 0
    rope_interleaved: bool = False  # RoPE pairs neighbouring channels
    n_dense_layers: int = 0  # this many first layers of a MoE model have no experts
    dense_ffn_dim: int = 0  # the feed-forward width of those layers
    n_shared_experts: int = 0  # every token goes through these, besides its routed experts
    moe_bias: bool = False  # the router and the experts' projections have biases
    moe_score_function: ScoreFunction = "softmax"  # "sigmoid" is DeepSeek-V3's routing, with a balancing bias
    moe_bias_update_rate: float = 0.0  # how far a step moves the balancing bias
    moe_route_scale: float = 1.0  # multiplies the chosen experts' scores
    n_expert_groups: int = 1
    n_active_groups: int = 1  # a token's experts come from this many groups
    swiglu_limit: float = 0.0  # above 0, the experts use GPT-OSS's clamped SwiGLU
    swiglu_alpha: float = 1.702  # the gain inside the clamped SwiGLU's sigmoid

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
        if not self.window_pattern or set(self.window_pattern) - {"S", "F"}:
            raise ConfigError(
                f"model.window_pattern={self.window_pattern!r} is not a pattern; write S for a layer with the sliding "
                'window and F for one with full attention, such as "SF"'
            )
        self._check_latent_attention()
        self._check_experts()
        if self.n_experts:
            self._check_dense_layers()
            self._check_routing()

    def _check_latent_attention(self) -> None:
        if not self.is_latent:
            for key in ("q_lora_rank", "rope_head_dim", "v_head_dim", "rope_interleaved"):
                if value := getattr(self, key):
                    raise ConfigError(
                        f'model.{key}={value} is for latent attention; use model.name="deepseek_v3", or remove it'
                    )
            return
        plain_heads = not (self.qkv_bias or self.attention_output_bias or self.qk_norm or self.attention_sinks)
        if not (self.rope_head_dim and self.v_head_dim and plain_heads):
            raise ConfigError(
                f"model.kv_lora_rank={self.kv_lora_rank} is for latent attention, which this {self.family} model does "
                'not have; use model.name="deepseek_v3", or remove it'
            )
        if self.n_kv_heads != self.n_heads:
            raise ConfigError(
                f"model.n_kv_heads={self.n_kv_heads} differs from model.n_heads={self.n_heads}, but latent attention "
                "gives every head its own keys; leave model.n_kv_heads unset"
            )
        if self.rope_head_dim % 2 or self.rope_head_dim >= self.head_dim:
            raise ConfigError(
                f"model.rope_head_dim={self.rope_head_dim} is not a part of model.head_dim={self.head_dim} that RoPE "
                "can rotate; use an even width below the head's"
            )

    def _check_experts(self) -> None:
        experts, active = self.n_experts, self.n_active_experts
        remedy = f"set it to the number of experts for each token, from 1 to {experts}"
        if experts and not active:
            raise ConfigError(f"model.n_active_experts is needed with model.n_experts={experts}; {remedy}")
        if experts and not 0 < active <= experts:
            raise ConfigError(f"model.n_active_experts={active} is more than model.n_experts={experts}; {remedy}")
        for key, usual in _WITHOUT_EXPERTS.items():
            if not experts and (value := getattr(self, key)) != usual:
                raise ConfigError(f"model.{key}={value} is for a MoE model; set model.n_experts, or remove it")

    def _check_dense_layers(self) -> None:
        dense = self.n_dense_layers
        if dense >= self.n_layers:
            raise ConfigError(
                f"model.n_dense_layers={dense} leaves none of model.n_layers={self.n_layers} with experts; lower it, "
                "or set model.n_experts=0"
            )
        if dense and not self.dense_ffn_dim:
            raise ConfigError(f"model.n_dense_layers={dense} needs the width of those layers; set model.dense_ffn_dim")
        if self.dense_ffn_dim and not dense:
            raise ConfigError(
                f"model.dense_ffn_dim={self.dense_ffn_dim} is the width of a MoE model's first, dense layers; set "
                "model.n_dense_layers, or remove it"
            )

    def _check_routing(self) -> None:
        groups, active = self.n_expert_groups, self.n_active_groups
        if self.moe_score_function != "sigmoid":
            for key in ("moe_bias_update_rate", "n_expert_groups", "n_active_groups"):
                if (value := getattr(self, key)) != _WITHOUT_EXPERTS[key]:
                    raise ConfigError(
                        f'model.{key}={value} is for DeepSeek-V3\'s routing; use model.name="deepseek_v3", or remove it'
                    )
        # A group is scored by its two best experts.
        usable = [count for count in divisors(self.n_experts) if count == 1 or 2 * count <= self.n_experts]
        if groups not in usable:
            raise ConfigError(
                f"model.n_expert_groups={groups} does not split model.n_experts={self.n_experts} into equal groups of "
                f"two or more; use one of {usable}"
            )
        fewest = -(-self.n_active_experts * groups // self.n_experts)
        if not fewest <= active <= groups:
            raise ConfigError(
                f"model.n_active_groups={active} does not fit model.n_expert_groups={groups} and "
                f"model.n_active_experts={self.n_active_experts}; use a number from {fewest} to {groups}"
            )

    @property
    def softmax_gain(self) -> float:
        return self.rope_scaling.softmax_gain if self.rope_scaling else 1.0

    def layer_spec(self, index: int) -> LayerSpec:
        """Returns the spec of one layer. This is the only place that may make layers differ from each other."""
        changes: dict[str, Any] = {}
        if self.window_pattern[index % len(self.window_pattern)] == "F":
            changes["sliding_window"] = 0
        if index < self.n_dense_layers:
            changes |= _WITHOUT_EXPERTS | {"ffn_dim": self.dense_ffn_dim}
        return LayerSpec(**{f.name: changes.get(f.name, getattr(self, f.name)) for f in fields(LayerSpec)})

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
        """Returns a shape with other sizes, in which the sizes that depend on those follow them.

        A head_dim that was dim / n_heads stays so, and n_experts=0 resets the MoE settings.
        """
        follows: dict[str, Any] = {}
        if self.is_latent:
            follows["n_kv_heads"] = changes.get("n_heads", self.n_heads)
        elif self.attention_dim == self.dim:
            follows["head_dim"] = 0
        if changes.get("n_dense_layers") == 0:
            follows["dense_ffn_dim"] = 0
        if changes.get("n_expert_groups") == 1:
            follows["n_active_groups"] = 1
        if changes.get("n_experts") == 0:
            follows["ffn_dim"] = self.dense_ffn_dim or self.ffn_dim
            changes |= _WITHOUT_EXPERTS
        return replace(self, **follows | changes)

    def window_within(self, seq_len: int) -> int:
        """Returns the sliding window, or 0 if no layer has it or it hides no key at this sequence length."""
        window = max(layer.sliding_window for layer in self.layer_counts)
        return window if window < seq_len else 0

    @property
    def windowed_share(self) -> float:
        """The share of the layers that have the sliding window."""
        return sum(count for layer, count in self.layer_counts.items() if layer.sliding_window) / self.n_layers

    def equivalent_span(self, span: float, within_window: float) -> float:
        """Returns the length at which equal documents would cost what documents of mixed lengths do.

        `span` is the mean length of a token's document, and `within_window` the mean of that capped at the window.
        """
        share, window = self.windowed_share, self.sliding_window
        keys = (1 - share) * span + share * within_window
        return keys if keys <= window else (keys - share * window) / (1 - share)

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
            count * layer.flops_per_key * attended_keys(span, layer.sliding_window, causal)
            for layer, count in self.layer_counts.items()
        )
        return 6 * self.matmul_weights + round(attention)


def complete_stored_shape(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the `DecoderShape` of a record with the fields that were added after the release that wrote it."""
    shape = _field_defaults(DecoderShape) | stored
    if isinstance(scaling := shape["rope_scaling"], dict) and "factor" in scaling:
        shape["rope_scaling"] = _field_defaults(RopeScaling) | scaling
    dim, heads = shape.get("dim"), shape.get("n_heads")
    if shape["head_dim"] == 0 and isinstance(dim, int) and isinstance(heads, int) and heads:
        shape["head_dim"] = dim // heads
    return shape


def _field_defaults(dataclass: type) -> dict[str, Any]:
    return {field.name: field.default for field in fields(dataclass) if field.default is not MISSING}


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
    windowed_share: float = 1.0  # of the layers
    frozen_parameters: int = 0  # those of LoRA's base model

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.idle_parameters

    def flops_per_token(self, span: float, causal: bool = False) -> int:
        windowed, full = (attended_keys(span, window, causal) for window in (self.sliding_window, 0))
        keys = self.windowed_share * windowed + (1 - self.windowed_share) * full
        return round(self.fixed_flops) + round(self.flops_per_position * keys)
