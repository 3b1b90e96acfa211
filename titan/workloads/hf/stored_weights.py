"""Reads parts of the weights in a Hugging Face model's safetensors files, whether they are quantized or not."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from titan.spec.errors import InputError
from titan.workloads.hf.arrangement import Part
from titan.workloads.hf.dequantize import MXFP4_BLOCK, blocks_of, from_block_float8, from_mxfp4
from titan.workloads.hf.files import SINGLE_FILE, explaining_read_errors, read_index, required_file
from titan.workloads.hf.quantization import Quantization

# What was read from a file counts as the process's memory until the file is closed.
_BYTES_PER_OPENING = 2**27
_FLOATS = ("F64", "F32", "BF16", "F16")
_SCALES = (*_FLOATS, "F8_E8M0", "U8")


class StoredWeights:
    """The weights of the model `source`. A quantized weight is two tensors, which may lie in different files."""

    def __init__(self, source: str, quantization: Quantization) -> None:
        self.source, self._quantization = source, quantization
        self._files = _files_by_tensor(source)
        self._tensors = self._tensors_by_weight()
        self.names = set(self._tensors)
        self._paths: dict[str, Path] = {}
        self._open: dict[str, Any] = {}
        self._closing, self._bytes_read = ExitStack(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _tensors_by_weight(self) -> dict[str, tuple[str, ...]]:
        """Returns for each weight the tensor of its values, and if it is quantized, that of its scales."""
        tensors: dict[str, tuple[str, ...]] = {name: (name,) for name in self._files}
        for values in self._files:
            if self._quantization.name == "MXFP4" and values.endswith("_blocks"):
                weight = values.removesuffix("_blocks")
                scales = f"{weight}_scales"
            elif self._quantization.float8_block:
                weight, scales = values, f"{values}_scale_inv"
            else:
                continue
            if scales in self._files:
                del tensors[values], tensors[scales]
                tensors[weight] = (values, scales)
        return tensors

    def file_of(self, weight: str) -> str:
        return self._files[self._tensors[weight][0]]

    def fetch(self, weights: Iterable[str]) -> None:
        """Downloads the files of these weights if they are remote, and no others."""
        for file in sorted({self._files[tensor] for weight in weights for tensor in self._tensors[weight]}):
            self._path(file)

    def read(self, part: Part) -> Tensor:
        if self._bytes_read >= _BYTES_PER_OPENING:
            self._close()
        if len(self._tensors[part.name]) == 1:
            return self._values(part, _FLOATS, "unquantized weights")
        if block := self._quantization.float8_block:
            return self._read_float8(part, block)
        return self._read_mxfp4(part)

    def _read_float8(self, part: Part, block: tuple[int, int]) -> Tensor:
        name = self._tensors[part.name][1]
        if len(part.whole) < 2:
            raise InputError(f"{self.source} holds {name}, but only a matrix has blocks; download it again")
        values = self._values(part, ("F8_E4M3",), "float8 weights")
        if part.transposed:
            block = block[::-1]
        (*stack, height, width), (*experts, rows, columns) = part.whole, part.box
        grid = (*stack, -(-height // block[0]), -(-width // block[1]))
        box = (*experts, blocks_of(rows, block[0]), blocks_of(columns, block[1]))
        scales = self._values(Part(name, grid, box, part.transposed), _SCALES, "scales")
        return from_block_float8(values, scales, rows, columns, block)

    def _read_mxfp4(self, part: Part) -> Tensor:
        blocks_name, scales_name = self._tensors[part.name]
        grid = (*part.whole[:-1], -(-part.whole[-1] // MXFP4_BLOCK))
        box = (*part.box[:-1], blocks_of(part.box[-1], MXFP4_BLOCK))
        blocks = self._values(Part(blocks_name, (*grid, MXFP4_BLOCK // 2), box), ("U8",), "MXFP4 blocks")
        scales = self._values(Part(scales_name, grid, box), ("U8", "F8_E8M0"), "MXFP4 scales")
        return from_mxfp4(blocks, scales, part.box[-1])

    def _values(self, part: Part, dtypes: tuple[str, ...], kind: str) -> Tensor:
        """Returns a part of one tensor as it is stored, after checking the tensor's dtype and shape."""
        file = self._files[part.name]
        path, whole, box = self._path(file), list(part.whole), list(part.box)
        if part.transposed:
            whole[-2:], box[-2:] = whole[:-3:-1], box[:-3:-1]
        with explaining_read_errors(path):
            if file not in self._open:
                self._open[file] = self._closing.enter_context(safe_open(path, "pt"))
            stored = self._open[file].get_slice(part.name)
            if stored.get_shape() != whole or stored.get_dtype() not in dtypes:
                raise InputError(
                    f"{path} holds {part.name} as {stored.get_dtype()} {stored.get_shape()}, but its config.json "
                    f"calls for {kind} of shape {whole}; download both again"
                )
            values = stored[tuple(slice(span.start, span.stop) for span in box)]
        self._bytes_read += values.nbytes
        values = values[tuple(slice(None, None, span.step) for span in box)]
        return values.mT if part.transposed else values

    def _path(self, file: str) -> Path:
        if file not in self._paths:
            self._paths[file] = required_file(self.source, file)
        return self._paths[file]

    def _close(self) -> None:
        self._closing.close()
        self._open.clear()
        self._bytes_read = 0


def _files_by_tensor(source: str) -> dict[str, str]:
    if (files := read_index(source)) is not None:
        return files
    path = required_file(source, SINGLE_FILE)
    with explaining_read_errors(path), safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys(), SINGLE_FILE)
