"""Activation checkpointing (AC, or gradient checkpointing): chooses what the backward pass recomputes."""

import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from titan import torch_private as private
from titan.parallel.replay import replayed
from titan.spec.config import ActivationCheckpoint

_MATMULS = {"aten::mm", "aten::mm.dtype", "aten::addmm", "aten::_scaled_mm", "titan::onednn_mm"}
_ATTENTION = (
    private.cpu_attention_op,
    private.cudnn_attention_op,
    private.efficient_attention_op,
    private.flash_attention_op,
)
_COLLECTIVES = (private.all_reduce_op, private.all_to_all_op, private.reduce_scatter_op)
# `max` computes a float8 scale, which is tiny to save and takes a whole pass over the tensor to recompute.
_ALWAYS_SAVED = {op.default for op in (*_ATTENTION, *_COLLECTIVES, torch.ops.aten.max)}
# Recomputed with slightly different rounding, a MoE router's top-k could choose other experts.
_ROUTING = {"aten::topk"}
_OTHER_ATTENTION = {"titan::document_attention", "titan::scaled_dot_product_in_blocks", "torch_attn::_varlen_attn"}
_SAVES_ONE_IN = {"op": 2, "pointwise": 1}  # matmuls, for each kind of selective checkpointing


class Region(NamedTuple):
    """The method of a block that activation checkpointing and torch.compile wrap."""

    block: nn.Module
    method: str = "forward"
    has_router: bool = False

    def wrap(self, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Replaces the method and not the module, so parameter names stay as they are."""
        setattr(self.block, self.method, wrapper(getattr(self.block, self.method)))


def _selective_contexts(every: int, lora_rank: int) -> Any:
    """Saves attention, communication and one in `every` matmuls, and recomputes the rest.

    LoRA's matmuls are cheap, and always recomputed. They are those with a side of `lora_rank`.
    """
    matmuls = {False: 0, True: 0}  # counted separately for the forward pass and the recomputation

    def policy(context: Any, op: Any, *args: Any, **_kwargs: Any) -> CheckpointPolicy:
        save = op in _ALWAYS_SAVED or op is torch.ops.higher_order.flex_attention
        save |= op.name() in _OTHER_ATTENTION | _ROUTING
        if op.name() in _MATMULS and not (lora_rank and lora_rank in args[1].shape):
            save = matmuls[context.is_recompute] % every == 0
            matmuls[context.is_recompute] += 1
        return CheckpointPolicy.MUST_SAVE if save else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@cache
def _selective_context_function(every: int, lora_rank: int) -> Callable[[], Any]:
    """All blocks get the same object, so that they share a compiled graph."""
    return partial(_selective_contexts, every, lora_rank)


def _routing_contexts() -> Any:
    """Saves only the router's choice of experts."""

    def policy(_context: Any, op: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if op.name() in _ROUTING else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _checkpointed(forward: Callable[..., Any], block: nn.Module, is_custom: bool, **options: Any) -> Callable[..., Any]:
    def checkpointed_forward(*args: Any, **kwargs: Any) -> Any:
        function = replayed(block, forward) if is_custom else forward
        return checkpoint(function, *args, use_reentrant=False, **options, **kwargs)

    return checkpointed_forward


def apply_activation_checkpointing(
    regions: Iterable[tuple[int, Region]],
    n_layers: int,
    settings: ActivationCheckpoint,
    is_custom: bool = False,
    lora_rank: int = 0,
) -> None:
    """`regions` are those of one pipeline stage, each with its layer's index among the whole model's `n_layers`."""
    budget = settings.memory_budget if settings.mode == "memory_budget" else 1.0
    private.functorch_config.activation_memory_budget = budget
    logging.getLogger(private.RECOMPUTE_LOGGER).setLevel(logging.ERROR)
    for index, region in regions:
        kind = settings.kind_of(index, n_layers)
        options: dict[str, Any] = {"early_stop": settings.early_stop}
        if kind in _SAVES_ONE_IN:
            options["context_fn"] = _selective_context_function(_SAVES_ONE_IN[kind], lora_rank)
        elif kind != "full":
            continue
        elif region.has_router:
            options["context_fn"] = _routing_contexts
        region.wrap(partial(_checkpointed, block=region.block, is_custom=is_custom, **options))
