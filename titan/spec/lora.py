"""LoRA (Hu et al., arXiv:2106.09685): which matrices get an adapter, and the parameter and FLOP counts that follow.

An adapter adds `scale * B @ A` to a frozen matrix of [outputs, inputs]. A is [rank, inputs], and B is [outputs, rank].
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from titan.spec.config import LoraSettings
from titan.spec.errors import ConfigError
from titan.spec.layers import LayerSpec
from titan.spec.shapes import Counts, DecoderShape, Shape, attended_keys

EXPERTS_UP, EXPERTS_DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
# transformers holds these two as one matrix. As in PEFT, naming both gives that matrix an adapter of twice the rank.
EXPERTS_GATE_AND_UP = ("mlp.experts.gate_proj", "mlp.experts.up_proj")

# For each matrix of a block: PEFT's name for it, and its depth. A matrix reads only what those of lower depth wrote.
_ATTENTION_DEPTH, _ROUTER_DEPTH = 2, 4
_MATRICES = {
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wq_a": ("self_attn.q_a_proj", 0),
    "attention.wq_b": ("self_attn.q_b_proj", 1),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wkv_a": ("self_attn.kv_a_proj_with_mqa", 0),
    "attention.wkv_b": ("self_attn.kv_b_proj", 1),
    "attention.wo": ("self_attn.o_proj", 3),
    "feed_forward.w1": ("mlp.gate_proj", 4),
    "feed_forward.w3": ("mlp.up_proj", 4),
    "feed_forward.w2": ("mlp.down_proj", 5),
    "feed_forward.shared_experts.w1": ("mlp.shared_experts.gate_proj", 4),
    "feed_forward.shared_experts.w3": ("mlp.shared_experts.up_proj", 4),
    "feed_forward.shared_experts.w2": ("mlp.shared_experts.down_proj", 5),
    "feed_forward.experts.w13": (EXPERTS_UP, 4),
    "feed_forward.experts.w2": (EXPERTS_DOWN, 5),
}
_NOT_SERVED = {
    "lm_head": "the output layer",
    "embed_tokens": "the embedding",
    "gate": "the MoE router",
    "router": "the MoE router",
}


class Matrix(NamedTuple):
    """A weight matrix of a block. For routed experts, the sizes are those of one expert's."""

    path: str  # within a block of ours
    outputs: int
    inputs: int
    experts: int = 0  # how many are stacked, or 0 for a plain linear layer
    rank: int = 0  # of its adapter, or 0 if it has none

    @property
    def peft_name(self) -> str:
        return _MATRICES[self.path][0]

    @property
    def adapter_weights(self) -> int:
        """The size of A and B together; for routed experts, of one expert's."""
        return self.rank * (self.outputs + self.inputs)


class Adapter(NamedTuple):
    """The adapter of one matrix in one layer. Routed experts' factors are stacked along dimension 0."""

    layer: int
    matrix: Matrix

    @property
    def weight_name(self) -> str:
        return f"layers.{self.layer}.{self.matrix.path}" + ("" if self.matrix.experts else ".weight")

    @property
    def factor_names(self) -> tuple[str, str]:
        """The parameter names of A and B."""
        prefix = f"layers.{self.layer}.{self.matrix.path}" + ("_" if self.matrix.experts else ".")
        return f"{prefix}lora_a", f"{prefix}lora_b"


def is_factor(name: str) -> bool:
    """Whether a parameter is an adapter's A or B."""
    return name.endswith(("lora_a", "lora_b"))


@dataclass(frozen=True)
class Lora:
    """The `lora` settings, resolved for one model."""

    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]  # PEFT's whole names within a block, such as "self_attn.q_proj"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def short_targets(self) -> list[str]:
        """The targets as users write them."""
        return [target.partition(".")[2] for target in self.targets]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"targets": list(self.targets)}

    def matrices(self, layer: LayerSpec) -> list[Matrix]:
        """Returns all matrices of a layer but the router's, each with the rank of its adapter."""
        ranks = dict.fromkeys(self.targets, self.rank)
        if EXPERTS_GATE_AND_UP[0] in self.targets:
            ranks[EXPERTS_UP] = 2 * self.rank
        return [matrix._replace(rank=ranks.get(matrix.peft_name, 0)) for matrix in _matrices(layer)]

    def adapters(self, shape: DecoderShape) -> list[Adapter]:
        layers = enumerate(shape.layers)
        return [Adapter(index, matrix) for index, layer in layers for matrix in self.matrices(layer) if matrix.rank]

    def parameters(self, shape: DecoderShape) -> int:
        return sum((one.matrix.experts or 1) * one.matrix.adapter_weights for one in self.adapters(shape))

    def active_parameters(self, shape: DecoderShape) -> int:
        """Returns how many of the adapters' parameters one token uses."""
        return sum(_uses(shape, one.matrix) * one.matrix.adapter_weights for one in self.adapters(shape))

    def flops_per_token(self, shape: DecoderShape, span: float, causal: bool = False) -> int:
        """Returns the FLOPs that LoRA needs; compare `DecoderShape.flops_per_token`.

        A frozen matrix has no weight gradient, and the backward pass ends at the model's first adapter.
        """
        first = min((one.layer, _MATRICES[one.matrix.path][1]) for one in self.adapters(shape))
        flops: float = 4 * shape.head_weights
        for index, layer in enumerate(shape.layers):
            for matrix in self.matrices(layer):
                frozen, input_gradient = matrix.outputs * matrix.inputs, 0
                if (index, _MATRICES[matrix.path][1]) > first:
                    input_gradient = frozen + matrix.rank * matrix.inputs
                # Both factors have a forward pass and a weight gradient, and B also has an input gradient.
                products = frozen + input_gradient + 2 * matrix.adapter_weights + matrix.rank * matrix.outputs
                flops += 2 * _uses(shape, matrix) * products
            flops += layer.n_experts * layer.dim * (4 if (index, _ROUTER_DEPTH) > first else 2)
            attention = layer.flops_per_key * attended_keys(span, layer.sliding_window, causal)
            flops += attention if (index, _ATTENTION_DEPTH) > first else attention / 3
        return round(flops)

    def counts(self, shape: DecoderShape, of_base: Counts) -> Counts:
        """Returns the counts of the model with its adapters, given those of training all of the base model."""
        (parameters, active), fixed = parameter_counts(shape, self), self.flops_per_token(shape, 0)
        return replace(
            of_base,
            parameters=parameters,
            idle_parameters=parameters - active,
            frozen_parameters=shape.parameters,
            fixed_flops=fixed,
            flops_per_position=self.flops_per_token(shape, 1) - fixed,
            source="formula",
            counted_flops=None,
        )


def parameter_counts(shape: DecoderShape, lora: Lora | None) -> tuple[int, int]:
    """Returns all parameters of a model with any adapters, and those that one token uses."""
    if lora is None:
        return shape.parameters, shape.active_parameters
    return shape.parameters + lora.parameters(shape), shape.active_parameters + lora.active_parameters(shape)


def _uses(shape: DecoderShape, matrix: Matrix) -> int:
    return shape.n_active_experts if matrix.experts else 1


def _matrices(layer: LayerSpec) -> Iterator[Matrix]:
    for name, sizes in layer.attention_matrices.items():
        yield Matrix(f"attention.{name}", *sizes)
    prefix = "feed_forward.shared_experts" if layer.is_moe else "feed_forward"
    if width := layer.ffn_dim * (layer.n_shared_experts if layer.is_moe else 1):
        yield Matrix(f"{prefix}.w1", width, layer.dim)
        yield Matrix(f"{prefix}.w3", width, layer.dim)
        yield Matrix(f"{prefix}.w2", layer.dim, width)
    if layer.is_moe:
        yield Matrix("feed_forward.experts.w13", 2 * layer.ffn_dim, layer.dim, layer.n_experts)
        yield Matrix("feed_forward.experts.w2", layer.dim, layer.ffn_dim, layer.n_experts)


def resolve_lora(settings: LoraSettings, shape: Shape) -> Lora | None:
    """Returns the adapters that the settings give this model, or None for full training."""
    if not settings.rank:
        return None
    if not isinstance(shape, DecoderShape):
        raise ConfigError(
            f"lora.rank={settings.rank} is for titan's decoders, not for this {shape.family} model; set it to 0"
        )
    alpha = settings.alpha or 2.0 * settings.rank
    return Lora(settings.rank, alpha, settings.dropout, resolve_targets(settings.targets, shape))


def resolve_targets(targets: Sequence[str], shape: DecoderShape) -> tuple[str, ...]:
    """Returns the whole names that `targets` match. As in PEFT, a target matches the last parts of a name."""
    matrices = dict.fromkeys(matrix for layer in shape.layer_counts for matrix in _matrices(layer))
    linear = list(dict.fromkeys(matrix.peft_name for matrix in matrices if not matrix.experts))
    names = [*linear, EXPERTS_UP, *EXPERTS_GATE_AND_UP, EXPERTS_DOWN] if shape.n_experts else linear
    matched = set() if targets else set(linear)
    for target in targets:
        found = linear if target == "all-linear" else [name for name in names if f".{name}".endswith(f".{target}")]
        if not found:
            raise _unmatched(target, linear, shape)
        matched.update(found)
    halves = matched.intersection(EXPERTS_GATE_AND_UP)
    if len(halves) + (EXPERTS_UP in matched) > 2 or len(halves) == 1:
        raise ConfigError(
            f"lora.targets matches {min(halves)}, but the routed experts' gate and up projections are one matrix with "
            "one adapter; name either both gate_proj and up_proj, or gate_up_proj alone"
        )
    return tuple(name for name in names if name in matched)


def _unmatched(target: str, linear: Sequence[str], shape: DecoderShape) -> ConfigError:
    parts = target.split(".")
    if parts[-1] in _NOT_SERVED:
        problem = f"names {_NOT_SERVED[parts[-1]]}, which cannot have an adapter"
    elif not all(part.replace("-", "_").isidentifier() or part.isdigit() for part in parts):
        problem = "is no name, and titan reads no regular expressions"
    elif any(part.isdigit() for part in parts):
        problem = "names a single layer or expert, but all of a kind get the same adapters"
    else:
        problem = f"matches no linear layer in the blocks of this {shape.family} model"
    choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
    of_experts = ", and for the routed experts from experts.gate_up_proj, experts.down_proj" if shape.n_experts else ""
    return ConfigError(f"lora.targets has {target!r}, which {problem}; choose from {choices}{of_experts}")
