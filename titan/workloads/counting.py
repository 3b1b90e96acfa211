"""Counts a module's parameters, and counts its FLOPs by intercepting the operators of one forward and backward pass."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from titan.spec.shapes import Counts, DecoderShape, WordShape
from titan.torch_private import TorchDispatchMode

log = logging.getLogger(__name__)

# For each matmul operator, the index of its first operand among its arguments.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "grouped_mm", "scaled_mm"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 1)


class PassCounter(TorchDispatchMode):
    """Counts FLOPs by the usual MFU convention: only matmuls, attention as if unmasked, and no recomputation."""

    supports_higher_order_operators = True

    def __init__(self, seq_len: int) -> None:
        super().__init__()
        self.seq_len, self.fixed, self.attention = seq_len, 0, 0
        self.draws_random = self.in_backward = False
        self.unknown: set[str] = set()  # other libraries' operators, which may contain matmuls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (self.in_backward and torch.is_grad_enabled()):  # skip the module's own activation checkpointing
            self._add(func, args, kwargs or {}, result)
        return result

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        packet = getattr(func, "overloadpacket", func)
        name = packet.__name__.strip("_")
        if name.startswith(("scaled_dot_product", "flex_attention")):
            backward = "backward" in name
            q, k, v = args[backward and "flex" not in name :][:3]
            self.attention += 2 * (1 + backward) * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
            # The only float among an attention kernel's positional arguments is the dropout probability.
            self.draws_random |= "flex" not in name and any(isinstance(one, float) and one > 0 for one in args)
        elif func.namespace not in ("aten", "prim", "prims", "profiler"):
            if formula := flop_registry.get(packet):
                self.fixed += formula(*args, **kwargs, out_val=result)
            else:
                self.unknown.add(func.name())
        elif name in _PRODUCTS:
            self._add_product(*args[_PRODUCTS[name] :][:2])
        elif name == "convolution":
            self.fixed += _convolution(args[0], args[1], result, transposed=args[6])
        elif name == "convolution_backward":
            self.fixed += _convolution(args[1], args[2], args[0], transposed=args[7]) * sum(args[-1][:2])
        elif torch.Tag.nondeterministic_seeded in func.tags:
            self.draws_random = True

    def _add_product(self, a: Tensor, b: Tensor) -> None:
        columns = b.shape[-1] if b.ndim > 1 else 1
        if a.ndim == 3 and (*a.shape[1:], columns).count(self.seq_len) > 1:  # it makes or reads attention's scores
            self.attention += 2 * a.numel() * columns
        else:
            self.fixed += 2 * a.numel() * columns

    def counts(self, module: nn.Module, source: str) -> Counts:
        tokens, total = self.seq_len, round((self.fixed + self.attention) / self.seq_len)
        return Counts(count_parameters(module), self.fixed / tokens, self.attention / tokens**2, source, total)


def _convolution(x: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> int:
    return 2 * (x if transposed else result).numel() * weight.shape[1:].numel()


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_pass(module: nn.Module, vocab_size: int, seq_len: int, device: torch.device) -> PassCounter:
    """Counts a pass over one sequence. On the meta device this takes no memory and does no arithmetic."""
    ids = torch.randint(vocab_size, (2, 1, seq_len), generator=torch.Generator().manual_seed(0)).to(device)
    with ExitStack() as undo:
        for library in (torch.backends.mkldnn, torch.backends.cudnn):  # their RNN kernels would hide the matmuls
            undo.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False  # type: ignore[attr-defined]
        with device, torch.compiler.set_stance("force_eager"), PassCounter(seq_len) as counter:
            loss = module(*ids)
            counter.in_backward = True
            loss.backward()
    return counter


def checked_counts(shape: DecoderShape | WordShape, model: Any, seq_len: int) -> Counts:
    """Returns the counts from the shape's formulas, unless a count of the meta-device `model` disagrees with them."""
    # An LSTM is traced token by token, so count a short sequence. Its first token has no earlier state to train.
    recurrent = isinstance(shape, WordShape) and shape.recurrent
    length, meta = min(seq_len, 16) if recurrent else seq_len, torch.device("meta")
    model.build_position_tables(range(length), meta)
    counted = count_pass(model, shape.vocab_size, length, meta).counts(model, "counted")
    fixed, expected, found = shape.flops_per_token(0), shape.flops_per_token(length), counted.flops_per_token(length)
    if counted.parameters == shape.parameters and abs(found - expected) <= recurrent * expected / length:
        return Counts(shape.parameters, fixed, shape.flops_per_token(1) - fixed, "formula", found)
    log.warning(
        f"the model has {counted.parameters:,} parameters and takes {found:,} FLOPs per token, but the formulas for "
        f"its shape give {shape.parameters:,} and {expected:,}; the record and MFU use the counted values"
    )
    return counted
