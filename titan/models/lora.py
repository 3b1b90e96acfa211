"""LoRA's linear layer, and the function that freezes a decoder and gives it adapters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titan.models.dropout import SeededDropout
from titan.models.moe import Experts
from titan.models.projection import Projection
from titan.spec.lora import Adapter, Lora
from titan.spec.shapes import DecoderShape


class LoraProjection(Projection):
    """A frozen projection plus `scale * lora_b @ lora_a`. The two are never added up, as bfloat16 would lose the
    adapter's small values.
    """

    def __init__(self, in_features: int, out_features: int, lora: Lora, name: str) -> None:
        super().__init__(in_features, out_features)
        self.weight.requires_grad_(False)
        self.lora_a = nn.Parameter(torch.empty(lora.rank, in_features))
        self.lora_b = nn.Parameter(torch.empty(out_features, lora.rank))
        self.scale = lora.scale
        self.dropout = SeededDropout(lora.dropout, name)

    def forward(self, input: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        kept = input if dropout_seeds is None else self.dropout(input, dropout_seeds)
        # The frozen matmul comes last, so that activation checkpointing can stop before that of a block's output.
        return F.linear(F.linear(kept, self.lora_a) * self.scale, self.lora_b) + super().forward(input)


def add_adapters(model: nn.Module, shape: DecoderShape, lora: Lora) -> None:
    """Freezes a decoder, or a stage of one, and adds the adapters of its layers. Their values are not yet set."""
    model.requires_grad_(False)
    blocks = dict(model.get_submodule("layers").named_children())
    for layer, matrix in lora.adapters(shape):
        if str(layer) not in blocks:
            continue
        owner_path, _, name = matrix.path.rpartition(".")
        owner = blocks[str(layer)].get_submodule(owner_path)
        if isinstance(owner, Experts):
            owner.add_adapter(name, matrix.rank, lora.scale)
        else:
            setattr(owner, name, LoraProjection(matrix.inputs, matrix.outputs, lora, matrix.path))


def initial_stds(adapters: list[Adapter]) -> dict[str, float]:
    """Returns the standard deviation of each factor's initial values.

    B is zero, so training starts from the base model. A has the variance of PEFT's uniform values.
    """
    stds: dict[str, float] = {}
    for adapter in adapters:
        a, b = adapter.factor_names
        stds |= {a: (3 * adapter.matrix.inputs) ** -0.5, b: 0.0}
    return stds
