"""`titan export`: writes a checkpoint as a Hugging Face model folder, or its LoRA adapters as a PEFT adapter."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from titan.checkpoint.manifest import Checkpoint
from titan.checkpoint.object_store import find_checkpoint_at
from titan.runtime.remote import Url, location
from titan.spec.errors import InputError, TitanError
from titan.spec.families import FAMILIES
from titan.spec.files import read_json_object
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.adapter_base import base_for_peft
from titan.workloads.hf.base_model import BaseWeights, find_base
from titan.workloads.hf.config import as_exported, hf_config
from titan.workloads.hf.dialects import DIALECTS
from titan.workloads.hf.files import ADAPTER_CONFIG
from titan.workloads.hf.generation import CONFIG, GENERATION, Generation, for_export, suppressing
from titan.workloads.hf.peft_config import adapter_config
from titan.workloads.hf.staging import check_empty, staged

if TYPE_CHECKING:
    from torch import Tensor

    from titan.data.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

ReadWeight = Callable[[str], "Tensor"]  # takes our name for a weight, and returns all of it


def export(
    source: str | Path,
    target: str | Path,
    dtype: str | None,
    tokenizer: str | None,
    stacked: bool = False,
    adapter: bool = False,
    base: str | None = None,
) -> dict[str, Any]:
    """Exports the checkpoint at `source`, and returns a description of what it wrote.

    LoRA adapters are merged into their base model, unless `adapter` is set. `base` is its place, if it has moved.
    """
    place, out = location(source), location(target).resolve()
    check_empty(out, target)
    if isinstance(place, Path) and not place.exists():
        raise InputError(f"{source} does not exist; give the job.dump_folder of a run, or one of its checkpoints")
    checkpoint = find_checkpoint_at(place)
    if checkpoint is None:
        raise InputError(
            f"{source} holds no checkpoint; give the job.dump_folder of a run with checkpoint.enable=true, or its "
            "checkpoint.folder if that is elsewhere"
        )
    saved = checkpoint.manifest
    if not isinstance(saved.shape, DecoderShape):
        raise InputError(
            f"{checkpoint.folder} holds a {saved.shape.family} model, and only titan's decoders are "
            "exported. PyTorch's own tools read the checkpoint as it is (docs/records.md)"
        )
    shape = as_exported(saved.shape)
    if saved.lora is None and (adapter or base):
        option = "--adapter" if adapter else "--base"
        raise InputError(f"{option} is for a LoRA run, and {checkpoint.folder} holds a whole model; remove it")
    if stacked and adapter:
        raise InputError("--stacked-experts is for a whole model, and --adapter writes none; remove one of them")
    if stacked and not shape.n_experts:
        raise InputError(f"--stacked-experts is for a MoE model, and {checkpoint.folder} has no experts; remove it")
    if shape.n_experts and saved.config["debug"]["moe_force_load_balance"]:
        raise InputError(
            f"{checkpoint.folder} was trained with debug.moe_force_load_balance, so its router never chose an expert, "
            "and in transformers it would; give it as checkpoint.initial_load_path to a run without that key, and "
            "export that"
        )
    dtype = dtype or saved.config["checkpoint"]["export_dtype"]
    try:
        if adapter:
            _write_adapter(checkpoint, out, dtype, tokenizer, base)
        else:
            base_weights = find_base(checkpoint, base) if saved.lora else None
            shape = _write_model(checkpoint, shape, out, dtype, tokenizer, stacked, base_weights)
    except OSError as error:
        raise TitanError(
            f"could not write {target}: {error.strerror or error}; choose a folder that you can write to, with room"
        ) from None
    architecture = FAMILIES[shape.family].architecture
    if shape.family != saved.shape.family and not adapter:
        log.info(
            f"transformers' {saved.shape.family} cannot describe this model, so it is an equivalent {architecture}"
        )
    written = {"checkpoint": str(checkpoint.folder), "step": saved.step, "out": str(out), "dtype": dtype}
    parameters = saved.lora.parameters(saved.shape) if saved.lora and adapter else shape.parameters
    return written | {"parameters": parameters, "architecture": architecture, "adapter": adapter}


def _write_model(
    checkpoint: Checkpoint,
    shape: DecoderShape,
    out: Path | Url,
    dtype: str,
    tokenizer_source: str | None,
    stacked: bool,
    base: BaseWeights | None,
) -> DecoderShape:
    """Returns the shape as it was written."""
    from titan.data.tokenizers.export import splits_as_qwen
    from titan.workloads.hf.exported_tokenizer import choose_tokenizer, write_tokenizer

    saved, tokenizer = checkpoint.manifest, choose_tokenizer(checkpoint, tokenizer_source, shape.vocab_size)
    untrained_ids = range(shape.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    with staged(out) as folder:
        if tokenizer:
            write_tokenizer(tokenizer, checkpoint, folder)
        else:
            log.warning("the run read token ids and had no tokenizer, so the model gets none; --tokenizer adds one")
        has_qwens_class = tokenizer and DIALECTS[shape.family].forces_qwens_tokenizer
        if has_qwens_class and not splits_as_qwen(read_json_object(folder / "tokenizer.json")):
            shape = _as_llama(shape)
        files = _generation(checkpoint, tokenizer)
        if untrained_ids:
            log.info(f"adding embeddings for the tokenizer's last {len(untrained_ids):,} ids, which the model lacks")
            shape, files = replace(shape, vocab_size=untrained_ids.stop), suppressing(files, untrained_ids)
        with _reading_weights(checkpoint, base) as read_weight:
            _write_weights(checkpoint, read_weight, shape, folder, dtype, stacked)
        files[CONFIG] = hf_config(shape, saved.context_length) | {"dtype": dtype, "torch_dtype": dtype} | files[CONFIG]
        _write_settings(folder, files)
    return shape


def _write_adapter(
    checkpoint: Checkpoint, out: Path | Url, dtype: str, tokenizer_source: str | None, moved_to: str | None
) -> None:
    from titan.checkpoint.tensors import DTYPES, TensorReader
    from titan.workloads.hf.exported_tokenizer import choose_tokenizer, write_tokenizer
    from titan.workloads.hf.peft_weights import write_adapter

    lora, shape, reader = checkpoint.manifest.lora, checkpoint.manifest.shape, TensorReader(checkpoint)
    assert lora is not None and isinstance(shape, DecoderShape)
    files = {ADAPTER_CONFIG: adapter_config(lora, shape, base_for_peft(checkpoint, moved_to))}
    tokenizer = choose_tokenizer(checkpoint, tokenizer_source, shape.vocab_size)
    if generation := _generation(checkpoint, tokenizer).get(GENERATION):
        files[GENERATION] = generation
    with staged(out) as folder:
        if tokenizer:
            write_tokenizer(tokenizer, checkpoint, folder)
        write_adapter(folder, lora, shape, lambda name: reader.read(f"model.{name}"), DTYPES[dtype])
        _write_settings(folder, files)


def _generation(checkpoint: Checkpoint, tokenizer: "Tokenizer | None") -> Generation:
    saved, (bos_id, eos_id) = checkpoint.manifest, tokenizer.markers if tokenizer else (None, None)
    stop_ids = saved.stop_ids
    if stop_ids and eos_id is not None and saved.config["training"]["dataset_format"] != "chat":
        stop_ids = [*stop_ids, eos_id]  # those of the initial weights, and the end of this run's documents
    return for_export(saved.generation, bos_id, eos_id, stop_ids)


def _write_settings(folder: Path, files: dict[str, dict[str, Any]]) -> None:
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n")


def _reading_weights(checkpoint: Checkpoint, base: BaseWeights | None) -> AbstractContextManager[ReadWeight]:
    from titan.checkpoint.tensors import TensorReader

    if base is not None:
        from titan.workloads.hf.base_weights import reading_merged

        return reading_merged(checkpoint, base)
    reader = TensorReader(checkpoint)
    return nullcontext(lambda name: reader.read(f"model.{name}"))


def _as_llama(shape: DecoderShape) -> DecoderShape:
    """Returns an equivalent Llama with biases. With a Qwen2 model, AutoTokenizer would pre-tokenize any vocabulary as
    Qwen's.
    """
    try:
        return as_exported(replace(shape, family="llama", attention_output_bias=True))
    except InputError:
        raise InputError(
            f"beside a {shape.family} model, AutoTokenizer splits text as Qwen does, which gives other ids than this "
            "run's tokenizer, and no other architecture has this model's biases with its sliding window or its heads; "
            "train with Qwen's tokenizer, or with model.sliding_window=0 and heads that divide model.dim"
        ) from None


def _write_weights(
    checkpoint: Checkpoint, read_weight: ReadWeight, shape: DecoderShape, folder: Path, dtype: str, stacked: bool
) -> None:
    """Writes the weights.

    `shape` may have output biases and token ids that the checkpoint lacks; they are filled in.
    """
    import torch

    from titan.checkpoint.tensors import DTYPES
    from titan.workloads.hf.names import EMBEDDING, HEAD, hf_names
    from titan.workloads.hf.weights import write_hf_weights

    trained = checkpoint.manifest.shape
    assert isinstance(trained, DecoderShape)
    trained_names = hf_names(replace(shape, attention_output_bias=trained.attention_output_bias))

    def read(name: str) -> torch.Tensor:
        if name not in trained_names:
            return torch.zeros(shape.dim)
        weight = read_weight(name)
        if name in (EMBEDDING, HEAD) and len(weight) < shape.vocab_size:
            # The mean row gives a new id the mean logit, which is far below those of likely tokens.
            mean = weight.mean(0, dtype=torch.float32).to(weight.dtype)
            return torch.cat([weight, mean.expand(shape.vocab_size - len(weight), -1)])
        return weight

    write_hf_weights(folder, shape, read, DTYPES[dtype], stacked=stacked)
