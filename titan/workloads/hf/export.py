"""`titan export`: writes a checkpoint as a Hugging Face model folder."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from titan.checkpoint.manifest import Checkpoint
from titan.checkpoint.object_store import find_checkpoint_at
from titan.runtime.remote import Url, location
from titan.spec.errors import InputError, TitanError
from titan.spec.families import FAMILIES
from titan.spec.files import read_json_object
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.config import as_exported, hf_config
from titan.workloads.hf.dialects import DIALECTS
from titan.workloads.hf.generation import CONFIG, for_export, suppressing
from titan.workloads.hf.staging import check_empty, staged

log = logging.getLogger(__name__)


def export(
    source: str | Path, target: str | Path, dtype: str | None, tokenizer: str | None, stacked: bool = False
) -> dict[str, Any]:
    """Exports the checkpoint at `source`, and returns a description of what it wrote."""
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
        shape = _write_model(checkpoint, shape, out, dtype, tokenizer, stacked)
    except OSError as error:
        raise TitanError(
            f"could not write {target}: {error.strerror or error}; choose a folder that you can write to, with room"
        ) from None
    architecture = FAMILIES[shape.family].architecture
    if shape.family != saved.shape.family:
        log.info(
            f"transformers' {saved.shape.family} cannot describe this model, so it is an equivalent {architecture}"
        )
    written = {"checkpoint": str(checkpoint.folder), "step": saved.step, "out": str(out), "dtype": dtype}
    return written | {"parameters": shape.parameters, "architecture": architecture}


def _write_model(
    checkpoint: Checkpoint,
    shape: DecoderShape,
    out: Path | Url,
    dtype: str,
    tokenizer_source: str | None,
    stacked: bool,
) -> DecoderShape:
    """Returns the shape as it was written."""
    from titan.data.tokenizers.export import splits_as_qwen
    from titan.workloads.hf.exported_tokenizer import choose_tokenizer, write_tokenizer

    saved, tokenizer = checkpoint.manifest, choose_tokenizer(checkpoint, tokenizer_source, shape.vocab_size)
    bos_id, eos_id = tokenizer.markers if tokenizer else (None, None)
    untrained_ids = range(shape.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    with staged(out) as folder:
        if tokenizer:
            write_tokenizer(tokenizer, checkpoint, folder)
        else:
            log.warning("the run read token ids and had no tokenizer, so the model gets none; --tokenizer adds one")
        has_qwens_class = tokenizer and DIALECTS[shape.family].forces_qwens_tokenizer
        if has_qwens_class and not splits_as_qwen(read_json_object(folder / "tokenizer.json")):
            shape = _as_llama(shape)
        stop_ids = saved.stop_ids
        if stop_ids and eos_id is not None and saved.config["training"]["dataset_format"] != "chat":
            stop_ids = [*stop_ids, eos_id]  # those of the initial weights, and the end of this run's documents
        files = for_export(saved.generation, bos_id, eos_id, stop_ids)
        if untrained_ids:
            log.info(f"adding embeddings for the tokenizer's last {len(untrained_ids):,} ids, which the model lacks")
            shape, files = replace(shape, vocab_size=untrained_ids.stop), suppressing(files, untrained_ids)
        _write_weights(checkpoint, shape, folder, dtype, stacked)
        files[CONFIG] = hf_config(shape, saved.context_length) | {"dtype": dtype, "torch_dtype": dtype} | files[CONFIG]
        for name, settings in files.items():
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
    return shape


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


def _write_weights(checkpoint: Checkpoint, shape: DecoderShape, folder: Path, dtype: str, stacked: bool) -> None:
    """Writes the weights.

    `shape` may have output biases and token ids that the checkpoint lacks; they are filled in.
    """
    import torch

    from titan.checkpoint.tensors import DTYPES, TensorReader
    from titan.workloads.hf.names import EMBEDDING, HEAD, hf_names
    from titan.workloads.hf.weights import write_hf_weights

    trained, reader = checkpoint.manifest.shape, TensorReader(checkpoint)
    assert isinstance(trained, DecoderShape)
    trained_names = hf_names(replace(shape, attention_output_bias=trained.attention_output_bias))

    def read(name: str) -> torch.Tensor:
        if name not in trained_names:
            return torch.zeros(shape.dim)
        weight = reader.read(f"model.{name}")
        if name in (EMBEDDING, HEAD) and len(weight) < shape.vocab_size:
            # The mean row gives a new id the mean logit, which is far below those of likely tokens.
            mean = weight.mean(0, dtype=torch.float32).to(weight.dtype)
            return torch.cat([weight, mean.expand(shape.vocab_size - len(weight), -1)])
        return weight

    write_hf_weights(folder, shape, read, DTYPES[dtype], stacked=stacked)
