"""Reads and writes the decoder's weights as the safetensors files of `transformers`.

Both sides pair RoPE's channels the same way, so only the names differ, and how MoE experts are split into tensors.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from titan.checkpoint.tensors import Piece
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.files import INDEX_FILE, SINGLE_FILE, read_index, required_file
from titan.workloads.hf.names import EMBEDDING, HEAD, hf_names, is_of_experts

FILE_BYTES = 5 * 10**9
# What was read from a file counts as the process's memory until the file is closed.
_BYTES_PER_OPENING = 2**27


class _Read(NamedTuple):
    """A part of a stored tensor, and the tensor to copy it to."""

    name: str
    whole: tuple[int, ...]
    box: tuple[slice, ...]
    target: Tensor


def load_hf_weights(source: str, shape: DecoderShape, weights: Mapping[str, Piece]) -> None:
    """Loads this rank's shards, and reads only those parts of the files."""
    files = _files_by_tensor(source)
    stacked = any(name in files for ours, (name,) in hf_names(shape, stacked=True).items() if is_of_experts(ours))
    names = hf_names(shape, stacked)
    (embedding,), (head,) = names[EMBEDDING], hf_names(replace(shape, tie_embeddings=False))[HEAD]
    if shape.tie_embeddings and head in files and embedding not in files:
        names[EMBEDDING] = [head]
    # Older files carry RoPE's frequencies, which follow from the config, and some repeat a tied head.
    stored = {name for name in files if not name.endswith("rotary_emb.inv_freq")}
    wanted = {name for parts in names.values() for name in parts}
    for odd, problem in ((wanted - stored, "lacks"), (stored - wanted - {head}, "also holds")):
        if odd:
            raise InputError(
                f"{source} {problem} {min(odd)}{f' and {len(odd) - 1} more' if len(odd) > 1 else ''}, so its weights "
                "are not those of the model in its config.json; download it again, or start from another model"
            )
    reads: dict[str, list[_Read]] = {}
    for ours, piece in weights.items():
        for read in _reads_of(piece, names[ours], shape.n_experts if stacked and is_of_experts(ours) else 0):
            reads.setdefault(files[read.name], []).append(read)
    paths = {file: required_file(source, file) for file in sorted(reads)}
    for file, path in paths.items():
        for read, values in _values_of(path, reads[file]):
            if read.name == embedding and shape.tie_embeddings and head in files:
                copies = _values_of(required_file(source, files[head]), [read._replace(name=head)])
                if not all(values.equal(copy) for _, copy in copies):
                    raise InputError(
                        f"{source} ties its embeddings, yet its {head} differs from them; "
                        "set tie_word_embeddings to false in its config.json"
                    )
            read.target.copy_(values)
            note_progress()


def _reads_of(piece: Piece, names: list[str], stack: int) -> Iterator[_Read]:
    """Yields the reads that fill a shard. Its rows come from `names` in turn, or from the `stack` matrices of one
    tensor.
    """
    if not piece.values.numel():
        return
    height, first, stop = piece.whole[0] // (stack or len(names)), piece.corner[0], piece.corner[0] + len(piece.values)
    whole = (height, *piece.whole[1:])
    columns = [slice(at, at + size) for at, size in zip(piece.corner[1:], piece.values.shape[1:], strict=True)]
    for number in range(first // height, (stop - 1) // height + 1):
        top = number * height
        start, end = max(first, top), min(stop, top + height)
        box, target = (slice(start - top, end - top), *columns), piece.values[start - first : end - first]
        if stack:
            yield _Read(names[0], (stack, *whole), (slice(number, number + 1), *box), target[None])
        else:
            yield _Read(names[number], whole, box, target)


def _files_by_tensor(source: str) -> dict[str, str]:
    if (files := read_index(source)) is not None:
        return files
    with _opened(required_file(source, SINGLE_FILE)) as file:
        return dict.fromkeys(file.keys(), SINGLE_FILE)


def _values_of(path: Path, reads: list[_Read]) -> Iterator[tuple[_Read, Tensor]]:
    left = reads[::-1]
    while left:
        with _opened(path) as file:
            room = _BYTES_PER_OPENING
            while left and room > 0:
                read = left.pop()
                stored = file.get_slice(read.name)
                if tuple(stored.get_shape()) != read.whole or stored.get_dtype() not in ("F64", "F32", "BF16", "F16"):
                    raise InputError(
                        f"{path} holds {read.name} as {stored.get_dtype()} {stored.get_shape()}, but its config.json "
                        f"calls for unquantized weights of shape {list(read.whole)}; download both again"
                    )
                yield read, stored[read.box]
                room -= read.target.nbytes


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"cannot read {path} ({error}); it may be truncated or a Git LFS pointer, so download it again"
        ) from None


def write_hf_weights(
    folder: Path,
    shape: DecoderShape,
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    file_bytes: int = FILE_BYTES,
    stacked: bool = False,
) -> None:
    """`read` returns a whole parameter, given our name for it. Only one file's tensors are in memory at a time."""
    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        try:
            save_file(held, folder / f"part-{len(parts)}", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        parts.append(list(held))
        held.clear()

    room = file_bytes
    for ours, names in hf_names(shape, stacked).items():
        whole = read(ours).to(dtype)
        if not whole.isfinite().all():
            raise InputError(f"{ours} has values beyond the range of {dtype}; use --dtype bfloat16 or float32")
        if stacked and is_of_experts(ours):
            whole = whole.unflatten(0, (shape.n_experts, -1))
        for name, tensor in zip(names, whole.chunk(len(names)), strict=True):
            if held and tensor.nbytes > room:
                flush()
                room = file_bytes
            held[name] = tensor
            room -= tensor.nbytes
    flush()

    count = len(parts)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [SINGLE_FILE]
    for number, file in enumerate(files):
        # safetensors makes its files private, unlike everything else in the folder.
        (folder / f"part-{number}").rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        index = {
            "metadata": {"total_size": shape.parameters * dtype.itemsize},
            "weight_map": {name: file for file, part in zip(files, parts, strict=True) for name in part},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
