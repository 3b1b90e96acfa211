"""Checks a user's module before it trains: counts its FLOPs, and tests that it follows `docs/own-model.md`."""

import copy
import logging
import math
from typing import Any

import torch
from torch import nn

from titan.batch import Batch
from titan.parallel.model import ParallelModel
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.shapes import Counts
from titan.spec.stand_in import is_stand_in
from titan.spec.token_counts import IGNORE_INDEX
from titan.torch_private import FakeTensorMode
from titan.workloads.counting import PassCounter, count_parameters, count_pass
from titan.workloads.custom.importing import explained
from titan.workloads.custom.module import adapt, build_module, layers_of, replace_parameters

log = logging.getLogger(__name__)

_DECLARE = "give the module a method flops_per_token(seq_len)"


def examine(
    module: Any, config: JobConfig, device: torch.device, dtype: torch.dtype, has_values: bool
) -> tuple[Counts, bool]:
    """Returns the counts of `module`, and whether it has dropout.

    The module is on the meta device and is not changed.
    """
    name, seq_len, counter, source = config.model.name, config.training.seq_len, None, "counted"
    declares = hasattr(module, "flops_per_token")
    remedy = f"without values it is counted on fake tensors; if it cannot run on those, {_DECLARE}"
    with explained(name, "its first pass", remedy):
        try:
            counter = _watch(_with_fake_weights(module), config, torch.device("cpu"), torch.float32)
        except Exception as error:
            if isinstance(error, ConfigError) or not (has_values or declares):
                raise
    if counter is None and not declares:
        with explained(name, "its first pass", if_out_of_memory=f"this pass counts FLOPs, unsharded, so {_DECLARE}"):
            narrow = dtype if device.type == "cuda" else torch.float32  # some GPU kernels accept only 16-bit floats
            counter, source = _watch(build_module(config).to(device), config, device, narrow), "counted_on_data"
        log.info("the model does not run without values, so its FLOPs were counted on a sequence of random ids")
    dropout = counter.draws_random if counter else any(isinstance(m, nn.Dropout) and m.p for m in module.modules())
    if declares:
        with explained(name, "its flops_per_token"):
            fixed, whole = (float(module.flops_per_token(length)) for length in (0, seq_len))
        counted = counter and counter.counts(module, source).counted_flops
        return Counts(count_parameters(module), fixed, (whole - fixed) / seq_len, "declared", counted), dropout
    assert counter is not None
    if counter.unknown:
        log.warning(f"MFU leaves out the FLOPs of {', '.join(sorted(counter.unknown))}; to add them, {_DECLARE}")
    return counter.counts(module, source), dropout


def _with_fake_weights(module: nn.Module) -> nn.Module:
    """Returns a copy with fake weights. Other tensors stay real, so the module's code never caches a fake table."""
    twin = copy.deepcopy(module)
    with FakeTensorMode(allow_non_fake_inputs=True):
        replace_parameters(twin, lambda p: torch.empty(p.shape, dtype=p.dtype, device="cpu"))
    return twin


def _watch(module: nn.Module, config: JobConfig, device: torch.device, dtype: torch.dtype) -> PassCounter:
    name, called = config.model.name, set()
    for layer in layers_of(module):
        layer.register_forward_pre_hook(lambda layer, _: called.add(layer))
    adapt(module, name, device.type, dtype)
    counter = count_pass(module, config.model.vocab_size or 1, config.training.seq_len, device)
    if idle := [key for key, layer in module.layers.named_children() if layer not in called]:  # type: ignore[union-attr]
        raise ConfigError(
            f"model.name={name!r}: its forward never calls layers[{idle[0]}] itself, so that could not be sharded or "
            "checkpointed; make each layer a module with a forward of its own, and call it as layer(...)"
        )
    return counter


def check_loss(model: ParallelModel, config: JobConfig, dtype: torch.dtype) -> None:
    """Checks that the loss is a sum over the labels. A mean, or labels shifted twice, would train without any error."""
    name, world, seq_len, vocab_size = (
        config.model.name,
        model.mesh.world,
        config.training.seq_len,
        config.model.vocab_size or 1,
    )
    ids = torch.randint(vocab_size, (2, 1, seq_len), generator=torch.Generator().manual_seed(0))
    tokens, labels = ids.to(world.device)
    is_first = torch.arange(seq_len, device=world.device) == 0
    batches = [Batch(tokens, labels.masked_fill(left_out, IGNORE_INDEX)) for left_out in (~is_first, is_first)]
    batches += [Batch(tokens, labels), Batch(tokens.repeat(2, 1), labels.repeat(2, 1))]
    remedy = "see docs/own-model.md"
    if dtype != torch.float32:
        remedy += '; if it cannot run with weights in bfloat16, set training.mixed_precision_param="float32"'
    trial = explained(name, f"a trial with ids below model.vocab_size={vocab_size} and labels of -100", remedy)
    with model.evaluating(), torch.compiler.set_stance("force_eager"), trial:
        losses = [float(model.evaluate(batch).total) for batch in batches]
    first, rest, whole, doubled = world.gather(losses)[0]
    if is_stand_in(world.device.type):
        return
    summing = 'use reduction="sum", and titan divides by the tokens of all ranks'
    if whole > 0 and not first > 0:
        raise ConfigError(
            f"model.name={name!r}: its forward ignores a sequence's first label; they are already shifted, so do not "
            "shift them again"
        )
    if whole > 0 and (first + rest > 1.5 * whole or doubled < 1.5 * whole):
        raise ConfigError(f"model.name={name!r}: its forward does not sum the loss over the labels; {summing}")
    least = math.log(vocab_size) / 2  # no model can predict random labels
    if whole / seq_len < least:
        finding = f"has a loss of {whole / seq_len:.3g} a random token, too low for a summed cross-entropy"
        if least < whole < 4 * least:  # the cross-entropy of one token
            raise ConfigError(f"model.name={name!r} {finding}, and just that of a mean over the positions; {summing}")
        log.warning(f"{name} {finding}; {summing}")
