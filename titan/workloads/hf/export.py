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
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.config import hf_config
from titan.workloads.hf.generation import CONFIG, for_export

log = logging.getLogger(__name__)


def export(source: Path, target: Path, dtype: str | None, tokenizer: str | None) -> dict[str, Any]:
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
    dtype = dtype or saved.config["checkpoint"]["export_dtype"]
    # An empty folder that exists may be a mount point or someone's working directory, so it is filled, not replaced.
    scratch = (out if out.exists() else out.parent) / f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        scratch.mkdir(parents=True)
        _write_model(checkpoint, saved.shape, scratch, dtype, tokenizer)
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
    return written | {"parameters": saved.shape.parameters}


def _write_model(
    checkpoint: Checkpoint, shape: DecoderShape, folder: Path, dtype: str, tokenizer_source: str | None
) -> None:
    from titan.checkpoint.tensors import DTYPES, TensorReader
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
        bos_id, eos_id = tokenizer.bos_id, tokenizer.eos_id
    else:
        log.warning("the run read token ids and had no tokenizer, so the model gets none; --tokenizer adds one")
    reader = TensorReader(checkpoint)
    write_hf_weights(folder, shape, lambda name: reader.read(f"model.{name}"), DTYPES[dtype])
    files = for_export(saved.generation, bos_id, eos_id)
    files[CONFIG] = hf_config(shape, saved.context_length) | {"dtype": dtype, "torch_dtype": dtype} | files[CONFIG]
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
