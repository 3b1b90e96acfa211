"""Writes a checkpoint as a folder that `transformers` loads."""

import json
import logging
from pathlib import Path

from titan.checkpoint.manifest import TOKENIZER_FOLDER, Checkpoint
from titan.spec.errors import InputError
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.config import hf_config
from titan.workloads.hf.generation import CONFIG, for_export

log = logging.getLogger(__name__)


def write_model(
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
