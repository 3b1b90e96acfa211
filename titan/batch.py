"""`Batch`: what the data loader gives the trainer, for pre-training and for fine-tuning (SFT) alike.

The loader turns conversations and document markers into masks and positions here. So neither the trainer nor the model
needs to know what kind of data it trains on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from titan.spec.token_counts import TokenCounts

_TENSOR_FIELDS = ("tokens", "labels", "document_ids", "positions", "padding_mask", "dropout_seeds")


@dataclass(frozen=True)
class Batch:
    """One rank's rows. Every tensor is [rows, seq_len], and a label is the token that comes next."""

    tokens: Tensor
    labels: Tensor
    # If set, a token attends only to tokens with the same id. Each document is one unbroken run of an id.
    document_ids: Tensor | None = None
    # If set, each token's position for RoPE. Otherwise it is the token's index in the row.
    positions: Tensor | None = None
    # If set, True marks padding. MoE routers leave padding out of their load balancing.
    padding_mask: Tensor | None = None
    # Of the step's global batch, over all ranks. None means that there is no padding and no loss mask.
    counts: TokenCounts | None = None
    # The data source of each of this rank's rows in the step, except rows of padding. None if the run has only one.
    sources: tuple[str, ...] | None = None
    # If set, each token's seed for LoRA's dropout. The trainer adds them, and validation has none.
    dropout_seeds: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are set, by field name."""
        fields = {name: getattr(self, name) for name in _TENSOR_FIELDS}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns a batch with `function` applied to each tensor."""
        changes: dict = {name: function(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changes)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def rows(self, start: int, stop: int) -> "Batch":
        return self.map(lambda tensor: tensor[start:stop])

    def split(self, size: int) -> list["Batch"]:
        """Splits the rows into batches of `size`, for gradient accumulation."""
        return [self.rows(start, start + size) for start in range(0, len(self.tokens), size)]


@dataclass(frozen=True)
class BatchInfo:
    """The numbers that the decoder needs about a batch. They are the same for all its pipeline micro-batches.

    The host computes the two upper bounds from its own copy of the batch, so it never waits for the device.
    """

    # The gradient that the summed loss will get. MoE layers need it for their auxiliary loss.
    loss_scale: Tensor | float = 1.0
    # Loss tokens over non-padding tokens. The loss is averaged over the former, and the auxiliary loss over the latter.
    loss_token_share: float = 1.0
    max_documents: int | None = None  # in one micro-batch
    max_loss_tokens: int | None = None  # that one rank's output layer gets in one micro-batch


def loss_token_share(batch: Batch) -> float:
    """Returns the value for `BatchInfo.loss_token_share`."""
    return 1.0 if batch.counts is None else batch.counts.loss_tokens / batch.counts.non_padding_tokens


def positions_in_documents(document_ids: Tensor) -> Tensor:
    """Returns each token's distance from the start of its document."""
    indices = torch.arange(document_ids.shape[1], device=document_ids.device)
    is_start = document_ids != document_ids.roll(1, 1)
    return indices - (indices * is_start).cummax(1).values
