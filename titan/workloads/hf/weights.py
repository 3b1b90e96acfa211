"""Reads and writes the decoder's weights as the safetensors files of `transformers`.

A weight differs from theirs only in its name, and in how experts are arranged (`arrangement.py`).
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from titan.checkpoint.tensors import Piece
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError
from titan.spec.files import read_json_object
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.arrangement import hf_tensors, parts_of
from titan.workloads.hf.feed_forward_config import aux_loss_notice
from titan.workloads.hf.files import INDEX_FILE, SINGLE_FILE, required_file
from titan.workloads.hf.generation import CONFIG
from titan.workloads.hf.names import EMBEDDING, HEAD, empty_tensors, hf_names, is_balancing_bias, is_of_experts
from titan.workloads.hf.quantization import read_quantization
from titan.workloads.hf.stored_weights import StoredWeights

log = logging.getLogger(__name__)

FILE_BYTES = 5 * 10**9

Fill = Callable[[Mapping[str, Piece]], None]  # fills pieces of weights, which it is given by our names


def load_hf_weights(source: str, shape: DecoderShape, weights: Mapping[str, Piece]) -> None:
    """Loads this rank's shards, and reads only those parts of the files. Quantized weights are dequantized."""
    with reading_hf_weights(source, shape) as fill:
        fill(weights)


@contextmanager
def reading_hf_weights(source: str, shape: DecoderShape) -> Iterator[Fill]:
    settings = read_json_object(required_file(source, CONFIG))
    quantization = read_quantization(settings, source)
    if quantization.name:
        log.info(f"dequantizing the {quantization.name} weights of {source}; training and export do not quantize them")
    if notice := aux_loss_notice(settings, shape, source):
        log.info(notice)
    with StoredWeights(source, quantization) as stored:
        stacked_names = hf_names(shape, stacked=True)
        stacked = any(name in stored.names for ours, (name,) in stacked_names.items() if is_of_experts(ours))
        names = hf_names(shape, stacked)
        (embedding,), (head,) = names[EMBEDDING], hf_names(replace(shape, tie_embeddings=False))[HEAD]
        has_tied_head = shape.tie_embeddings and head in stored.names
        if has_tied_head and embedding not in stored.names:
            names[EMBEDDING] = [head]
        wanted = {name for parts in names.values() for name in parts}
        _check_names(stored, shape, wanted, head)

        def fill(weights: Mapping[str, Piece]) -> None:
            reads = [
                read for ours, piece in weights.items() for read in parts_of(shape, ours, names[ours], piece, stacked)
            ]
            stored.fetch(part.name for part, _ in reads)
            for part, target in sorted(reads, key=lambda read: stored.file_of(read[0].name)):
                values = stored.read(part)
                if has_tied_head and part.name == embedding and not values.equal(stored.read(part._replace(name=head))):
                    raise InputError(
                        f"{source} ties its embeddings, yet its {head} differs from them; "
                        "set tie_word_embeddings to false in its config.json"
                    )
                target.copy_(values)
                note_progress()

        yield fill


def _check_names(stored: StoredWeights, shape: DecoderShape, wanted: set[str], head: str) -> None:
    """Refuses files that lack a weight of the model, or hold one that it does not have."""
    # Older files carry RoPE's frequencies, which follow from the config, and some repeat a tied head.
    others = {name for name in stored.names - wanted - {head} if not name.endswith("rotary_emb.inv_freq")}
    others -= empty_tensors(shape).keys()
    predicting = _multi_token_prediction(others, shape.n_layers)
    for odd, problem in ((wanted - stored.names, "lacks"), (others - predicting, "also holds")):
        if odd:
            raise InputError(
                f"{stored.source} {problem} {min(odd)}{f' and {len(odd) - 1} more' if len(odd) > 1 else ''}, so its "
                "weights are not those of the model in its config.json; download it again, or start from another model"
            )
    if predicting:
        log.info(
            f"leaving out the multi-token prediction weights of {stored.source} ({len(predicting):,} tensors from "
            f"model.layers.{shape.n_layers} on): titan trains only the main model, and an export will not have them"
        )


def _multi_token_prediction(names: Iterable[str], n_layers: int) -> set[str]:
    """Returns the names that belong to multi-token prediction modules.

    Those are stored as further layers. Their eh_proj tells them from layers that the config.json fails to count.
    """
    layers: dict[int, set[str]] = {}
    for name in names:
        if match := re.match(r"model\.layers\.(\d+)\.", name):
            layers.setdefault(int(match[1]), set()).add(name)
    modules = [held for n, held in layers.items() if n >= n_layers and f"model.layers.{n}.eh_proj.weight" in held]
    return set().union(*modules)


def write_hf_weights(
    folder: Path,
    shape: DecoderShape,
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    file_bytes: int = FILE_BYTES,
    stacked: bool = False,
) -> None:
    """`read` returns a whole parameter, given our name for it. Memory holds one of those, and one file's tensors."""
    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        try:
            save_file(held, folder / f"part-{len(parts)}", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        parts.append(list(held))
        held.clear()

    room, total_bytes = file_bytes, 0
    for name, tensor in _tensors_to_write(shape, read, dtype, stacked):
        if held and tensor.nbytes > room:
            flush()
            room = file_bytes
        held[name] = tensor
        room -= tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    count = len(parts)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [SINGLE_FILE]
    for number, file in enumerate(files):
        # safetensors makes its files private, unlike everything else in the folder.
        (folder / f"part-{number}").rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        index = {
            "metadata": {"total_size": total_bytes},
            "weight_map": {name: file for file, part in zip(files, parts, strict=True) for name in part},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _tensors_to_write(
    shape: DecoderShape, read: Callable[[str], Tensor], dtype: torch.dtype, stacked: bool
) -> Iterator[tuple[str, Tensor]]:
    for ours, names in hf_names(shape, stacked).items():
        # The bias moves in steps that bfloat16 would round away, and it decides between nearly equal scores.
        own_dtype = torch.float32 if is_balancing_bias(ours) else dtype
        # A weight that is split is converted a part at a time. Each part is a copy, because a view would keep the
        # whole in memory until its file is written.
        is_split = len(names) > 1
        tensors = hf_tensors(shape, ours, names, read(ours) if is_split else read(ours).to(own_dtype), stacked)
        for name in names:
            tensor = tensors.pop(name).to(own_dtype, copy=is_split).contiguous()
            if not tensor.isfinite().all():
                raise InputError(f"{ours} has values beyond the range of {dtype}; use --dtype bfloat16 or float32")
            yield name, tensor
    for name, sizes in empty_tensors(shape).items():
        yield name, torch.empty(sizes, dtype=dtype)
