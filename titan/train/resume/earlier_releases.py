"""Recovers what a checkpoint of an earlier release lacks, where that takes other files than the checkpoint's own.

`titan/checkpoint/migration.py` does everything that needs only the manifest.
"""

from contextlib import suppress

from titan.checkpoint.manifest import Manifest
from titan.data.tokenizers.files import named_tokenizer
from titan.data.tokenizers.load import load_tokenizer, load_without_settings
from titan.runtime.agreement import Ranks
from titan.spec.config import JobConfig
from titan.spec.errors import InputError
from titan.workloads.hf.files import is_hf_folder
from titan.workloads.hf.generation import Generation, read_generation


def generation_settings(saved: Manifest, config: JobConfig) -> Generation:
    """Returns the initial model's generation settings. If the checkpoint lacks them, reads that model's folder."""
    source = config.checkpoint.initial_load_path
    if not saved.generation and source and config.checkpoint.initial_load_weights and is_hf_folder(source):
        return read_generation(source)
    return saved.generation


def ignored_tokenizer_settings(saved: Manifest, config: JobConfig, vocab_size: int, ranks: Ranks) -> bool:
    """Whether the run read its tokenizer's file without the settings beside it. All of `ranks` must call it."""
    named, ignored = named_tokenizer(config), False
    if ranks.rank == 0 and named and saved.tokenizer:
        with suppress(InputError):  # every rank will get this error when it opens the data
            ignored = load_without_settings(load_tokenizer(named, vocab_size), saved.tokenizer.fingerprint) is not None
    return ranks.gather(ignored)[0]
