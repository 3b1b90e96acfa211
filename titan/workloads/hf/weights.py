"""The decoder's weights from and to the safetensors files of `transformers`.

Both sides pair RoPE's channels the same way, so only the names differ.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from titan.checkpoint.tensors import Piece
from titan.spec.errors import InputError
from titan.spec.files import read_json_object
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.files import INDEX_FILE, SINGLE_FILE, required_file, weights_file
from titan.workloads.hf.names import EMBEDDING, HEAD, WEIGHT_NAMES, hf_names

FILE_BYTES = 5 * 10**9


def load_hf_weights(source: str, shape: DecoderShape, weights: Mapping[str, Piece]) -> None:
    """Fills this rank's pieces, and reads no more than those."""
    names, files = hf_names(shape), _files_by_tensor(source)
    embedding, head = names[EMBEDDING], WEIGHT_NAMES[shape.family][HEAD]
    if shape.tie_embeddings and head in files and embedding not in files:
        names[EMBEDDING] = head
    # Older files carry RoPE's frequencies, which follow from the config, and some repeat a tied head.
    stored = {name for name in files if not name.endswith("rotary_emb.inv_freq")}
    wanted = set(names.values())
    for odd, problem in ((wanted - stored, "lacks"), (stored - wanted - {head}, "also holds")):
        if odd:
            raise InputError(
                f"{source} {problem} {min(odd)}{f' and {len(odd) - 1} more' if len(odd) > 1 else ''}, so its weights "
                "are not those of the model in its config.json; download it again, or start from another model"
            )
    paths = {file: required_file(source, file) for file in sorted({files[names[name]] for name in weights})}
    for name, piece in weights.items():
        if not piece.values.numel():
            continue
        values = _read_box(paths[files[names[name]]], names[name], piece)
        repeated = names[name] == embedding and shape.tie_embeddings and head in files
        if repeated and not values.equal(_read_box(required_file(source, files[head]), head, piece)):
            raise InputError(
                f"{source} ties its embeddings, yet its {head} differs from them; "
                "set tie_word_embeddings to false in its config.json"
            )
        piece.values.copy_(values)


def _files_by_tensor(source: str) -> dict[str, str]:
    if (index := weights_file(source)).name == SINGLE_FILE:
        with _opened(index) as file:
            return dict.fromkeys(file.keys(), SINGLE_FILE)
    try:
        files = dict(read_json_object(index)["weight_map"])
        if any(Path(file).name != file for file in files.values()):
            raise ValueError("it names a file outside its folder")
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{index} is not an index of weights ({error}); download it again") from None
    return files


def _read_box(path: Path, name: str, piece: Piece) -> Tensor:
    with _opened(path) as file:
        stored = file.get_slice(name)
        if tuple(stored.get_shape()) != piece.whole or stored.get_dtype() not in ("F64", "F32", "BF16", "F16"):
            raise InputError(
                f"{path} holds {name} as {stored.get_dtype()} {stored.get_shape()}, but its config.json calls for "
                f"unquantized weights of shape {list(piece.whole)}; download both again"
            )
        return stored[tuple(slice(at, at + size) for at, size in zip(piece.corner, piece.values.shape, strict=True))]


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
    folder: Path, shape: DecoderShape, read: Callable[[str], Tensor], dtype: torch.dtype, file_bytes: int = FILE_BYTES
) -> None:
    """`read` gives a whole parameter by our name. One file's tensors are in memory at a time."""
    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        try:
            save_file(held, folder / f"part-{len(parts)}", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        parts.append(list(held))
        held.clear()

    for ours, theirs in hf_names(shape).items():
        tensor = read(ours).to(dtype)
        if not tensor.isfinite().all():
            raise InputError(f"{ours} has values beyond the range of {dtype}; use --dtype bfloat16 or float32")
        if held and tensor.nbytes + sum(each.nbytes for each in held.values()) > file_bytes:
            flush()
        held[theirs] = tensor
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
