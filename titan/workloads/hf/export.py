"""Writes a checkpoint as a folder that `transformers` loads."""

import json
import logging
import shutil
import uuid
from pathlib import Path
from typing import Any

from titan.checkpoint.manifest import TOKENIZER_FOLDER, Checkpoint
from titan.checkpoint.store import find_checkpoint
from titan.spec.errors import InputError, TitanError
from titan.spec.families import FAMILIES
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.config import as_exported, hf_config
from titan.workloads.hf.dialects import DIALECTS
from titan.workloads.hf.generation import CONFIG, for_export

log = logging.getLogger(__name__)


def export(
    source: Path, target: Path, dtype: str | None, tokenizer: str | None, stacked: bool = False
) -> dict[str, Any]:
    """Returns what it wrote."""
    out = target.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; remove it or choose another")
    checkpoint = find_checkpoint(source.expanduser())
    if checkpoint is None:
        raise InputError(f"{source} holds no checkpoint; give the job.dump_folder of a run with checkpoint.enable=true")
    saved = checkpoint.manifest
    if not isinstance(saved.shape, DecoderShape):
        raise InputError(
            f"{checkpoint.folder} holds a {saved.shape.family} model, and only titan's decoders are "
            "exported. PyTorch's own tools read the checkpoint as it is (docs/checkpoints.md)"
        )
    shape = as_exported(saved.shape)
    architecture = FAMILIES[shape.family].architecture
    if stacked and not shape.n_experts:
        raise InputError(f"--stacked-experts is for a model with experts, and {checkpoint.folder} has none; remove it")
    if shape.family != saved.shape.family:
        log.warning(f"a {saved.shape.family} model cannot have this shape in transformers, so it is a {architecture}")
    if shape.n_experts and saved.config.get("debug", {}).get("moe_force_load_balance"):
        log.warning("the run had debug.moe_force_load_balance, so its router never chose; in the export it does")
    dtype = dtype or saved.config["checkpoint"]["export_dtype"]
    # An empty folder that exists may be a mount point or someone's working directory, so it is filled, not replaced.
    scratch = (out if out.exists() else out.parent) / f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        scratch.mkdir(parents=True)
        _write_model(checkpoint, shape, scratch, dtype, tokenizer, stacked)
        if scratch.parent == out:
            for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(out / file.name)
        else:
            scratch.rename(out)
    except OSError as error:
        raise TitanError(
            f"could not write {target}: {error.strerror or error}; choose a folder that you can write to, with room"
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

    written = {"checkpoint": str(checkpoint.folder), "step": saved.step, "out": str(out), "dtype": dtype}
    return written | {"parameters": shape.parameters, "architecture": architecture}


def _write_model(
    checkpoint: Checkpoint, shape: DecoderShape, folder: Path, dtype: str, tokenizer_source: str | None, stacked: bool
) -> None:
    from titan.checkpoint.tensors import DTYPES, TensorReader
    from titan.data.chat.templates import templates_in
    from titan.data.tokenizers.export import splits_as_qwen
    from titan.data.tokenizers.tokenizer import load_tokenizer
    from titan.workloads.hf.weights import write_hf_weights

    saved = checkpoint.manifest
    bos_id = eos_id = None
    if tokenizer_source or saved.tokenizer:
        tokenizer = load_tokenizer(tokenizer_source or checkpoint.folder / TOKENIZER_FOLDER, shape.vocab_size)
        if tokenizer.vocab_size > shape.vocab_size:
            sizes = (
                f"tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} ids, and the model only {shape.vocab_size:,}"
            )
            if tokenizer_source:
                raise InputError(f"{sizes}; give the one that made the training data")
            log.warning(f"{sizes}; before text with higher ids, call resize_token_embeddings in transformers")
        tokenizer.export_hf(folder)
        if saved.config["training"].get("dataset_format") == "chat" and (
            templates := templates_in(checkpoint.folder / TOKENIZER_FOLDER, "the checkpoint")
        ):
            templates.save(folder)
        if DIALECTS[shape.family].forces_qwens_tokenizer and not splits_as_qwen(folder / "tokenizer.json"):
            log.warning(
                f"beside a {shape.family} model, AutoTokenizer of transformers 5 splits text as Qwen does, which gives "
                f"other ids than tokenizer {tokenizer.name}; load it with PreTrainedTokenizerFast.from_pretrained"
            )
        bos_id, eos_id = tokenizer.bos_id, tokenizer.eos_id
    else:
        log.warning("the run read token ids and had no tokenizer, so the model gets none; --tokenizer adds one")
    reader = TensorReader(checkpoint)
    write_hf_weights(folder, shape, lambda name: reader.read(f"model.{name}"), DTYPES[dtype], stacked=stacked)
    files = for_export(saved.generation, bos_id, eos_id, saved.stop_ids)
    files[CONFIG] = hf_config(shape, saved.context_length) | {"dtype": dtype, "torch_dtype": dtype} | files[CONFIG]
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
