"""Refuses a user's model that can see later tokens. Its loss would fall quickly, but it would learn nothing useful."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from titan.batch import Batch
from titan.parallel.model import ParallelModel
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.stand_in import is_stand_in
from titan.spec.token_counts import IGNORE_INDEX
from titan.workloads.custom.importing import explained
from titan.workloads.workload import seed_host_generators

log = logging.getLogger(__name__)

OPT_OUT = "sees_later_tokens"
_NEARLY_ZERO = 1e-2
_ROUNDING = {torch.float32: 2e-5, torch.bfloat16: 2e-4}  # nats


def check_causality(model: ParallelModel, config: JobConfig, dtype: torch.dtype) -> None:
    """Computes the loss of one label, and checks that changing the tokens after it does not change that loss.

    Changing another row of the batch instead shows how large a difference rounding alone can make.
    """
    name, seq_len, vocab_size = config.model.name, config.training.seq_len, config.model.vocab_size or 1
    if seq_len < 2 or getattr(model.parts[0], OPT_OUT, False):
        return
    world, generator = model.mesh.world, torch.Generator().manual_seed(0)
    tokens, others, targets = torch.randint(vocab_size, (3, 2, seq_len), generator=generator).to(world.device)

    def loss(position: int, row: int | None) -> float:
        labels, given = torch.full_like(targets, IGNORE_INDEX), tokens.clone()
        labels[0, position] = targets[0, position]
        if row is not None:
            given[row, position + 1 :] = others[row, position + 1 :]
        with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):  # the same draws each pass
            seed_host_generators(config.debug.seed, 0)
            return float(model.evaluate(Batch(given, labels)).total)

    trial = explained(name, "the check that it cannot see later tokens", "see docs/own-model.md")
    positions = sorted({0, seq_len // 2 - 1})
    with _without_zero_weights(model), model.evaluating(), torch.compiler.set_stance("force_eager"), trial:
        losses = [[loss(position, row) for row in (None, None, 0, 1)] for position in positions]
    losses = world.gather(losses)[0]
    if is_stand_in(world.device.type):
        return
    if any(abs(again - same) > _ROUNDING[dtype] for same, again, _, _ in losses):
        log.warning(f"{name} gives different losses for the same tokens, so titan cannot check that it is causal")
        return
    rounding = max(_ROUNDING[dtype], *(10 * abs(other_row - same) for same, _, _, other_row in losses))
    for position, (same, _, later, _) in zip(positions, losses, strict=True):
        if abs(later - same) > rounding:
            raise ConfigError(
                f"model.name={name!r}: its loss at position {position} depends on later tokens, so it can read its "
                f"labels; make attention and convolutions causal, or if this is intended, "
                f"set {OPT_OUT} = True on the module"
            )


@contextmanager
def _without_zero_weights(model: ParallelModel) -> Iterator[None]:
    """Temporarily randomizes weights that start near zero, because they would hide a leak at first."""
    weights = [shard.weight for shard in model.shards if shard.weight.numel()]
    small = [(weight, weight.to("cpu", copy=True)) for weight in weights if weight.abs().max() < _NEARLY_ZERO]
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight, _ in small:
            weight.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    model.weights_changed()
    try:
        yield
    finally:
        with torch.no_grad():
            for weight, values in small:
                weight.copy_(values)
        model.weights_changed()
