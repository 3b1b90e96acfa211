"""Reads and writes an adapter's factors as PEFT stores them, and merges them into the weights that they adapt."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from titan.checkpoint.tensors import Piece
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError
from titan.spec.lora import EXPERTS_UP, Adapter, Lora, Matrix
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.files import explaining_read_errors
from titan.workloads.hf.names import has_interleaved_experts
from titan.workloads.hf.peft_config import ADAPTER_WEIGHTS, PeftAdapter, peft_names

ReadFactor = Callable[[str], Tensor]  # takes our name for a factor, and returns all of it


def _interleaved(shape: DecoderShape, matrix: Matrix) -> int:
    """Returns how many projections take turns in the outputs, as transformers has them."""
    return 2 if matrix.peft_name == EXPERTS_UP and has_interleaved_experts(shape) else 1


def _b_as_ours(b: Tensor, shape: DecoderShape, matrix: Matrix) -> Tensor:
    """PEFT's B is [outputs, rank x experts], and ours is [experts x outputs, rank]. A is the same in both."""
    by_axis = b.reshape(-1, _interleaved(shape, matrix), matrix.rank, matrix.experts or 1)
    return by_axis.permute(3, 1, 0, 2).reshape(-1, matrix.rank)


def _b_as_pefts(b: Tensor, shape: DecoderShape, matrix: Matrix) -> Tensor:
    by_axis = b.reshape(matrix.experts or 1, _interleaved(shape, matrix), -1, matrix.rank)
    return by_axis.permute(2, 1, 3, 0).reshape(matrix.outputs, -1)


def load_adapter(source: PeftAdapter, shape: DecoderShape, pieces: Mapping[str, Piece]) -> None:
    """Fills those of `pieces` that are factors."""
    with explaining_read_errors(source.weights), safe_open(source.weights, "pt") as file:
        for adapter in source.lora.adapters(shape):
            if adapter.factor_names[0] not in pieces:  # of another pipeline stage
                continue
            a, b = map(file.get_tensor, peft_names(adapter, source.lora))
            for name, whole in zip(adapter.factor_names, (a, _b_as_ours(b, shape, adapter.matrix)), strict=True):
                pieces[name].values.copy_(whole[pieces[name].box])
            note_progress()


def peft_state_dict(lora: Lora, shape: DecoderShape, read: ReadFactor) -> dict[str, Tensor]:
    """Returns the factors, or their gradients, with PEFT's names and shapes."""
    tensors: dict[str, Tensor] = {}
    for adapter in lora.adapters(shape):
        a, b = map(read, adapter.factor_names)
        tensors |= dict(zip(peft_names(adapter, lora), (a, _b_as_pefts(b, shape, adapter.matrix)), strict=True))
    return tensors


def write_adapter(folder: Path, lora: Lora, shape: DecoderShape, read: ReadFactor, dtype: torch.dtype) -> None:
    tensors = {name: one.to(dtype).contiguous() for name, one in peft_state_dict(lora, shape, read).items()}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{name} has values beyond the range of {dtype}; use --dtype bfloat16 or float32")
    try:
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    (folder / ADAPTER_WEIGHTS).chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private


def merge_adapters(lora: Lora, shape: DecoderShape, read: ReadFactor, weights: Mapping[str, Piece]) -> None:
    """Adds each adapter to its weight, if that is among `weights`. The sum is computed in float32."""
    for adapter in lora.adapters(shape):
        if adapter.weight_name in weights:
            _merge(adapter, lora.scale, read, weights[adapter.weight_name])
            note_progress()


def _merge(adapter: Adapter, scale: float, read: ReadFactor, weight: Piece) -> None:
    a, b = (read(name).to(weight.values.device, torch.float32) for name in adapter.factor_names)
    height, (rows, columns) = adapter.matrix.outputs, weight.box
    for expert, own_a in enumerate(a.split(adapter.matrix.rank)):
        start, stop = max(rows.start, expert * height), min(rows.stop, (expert + 1) * height)
        if start < stop:
            target = weight.values[start - rows.start : stop - rows.start]
            target.copy_(torch.addmm(target.float(), b[start:stop], own_a[:, columns], alpha=scale))
