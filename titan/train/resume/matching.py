"""Refuses to use trained weights with a different tokenizer, or to validate them on their own training data."""

import logging
from contextlib import suppress
from pathlib import Path

from titan.checkpoint.manifest import Checkpoint
from titan.data.sources.resolve import any_source, path_source
from titan.data.tokenizers.files import TOKENIZER_FILES, named_tokenizer
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.same_ids import gives_same_ids
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.runtime.remote import Url
from titan.spec.config import SYNTHETIC_DATASETS, JobConfig, Training
from titan.spec.errors import ConfigError, InputError
from titan.train.resume.start import Start
from titan.workloads.hf.files import optional_file

log = logging.getLogger(__name__)


def check_tokenizer(start: Start, tokenizer: Tokenizer) -> None:
    """Refuses the job's `tokenizer` if it gives other ids than the one that the initial weights were trained with."""
    named = named_tokenizer(start.config)
    if isinstance(start.initial, Checkpoint):
        saved, weights = start.initial.manifest, str(start.initial.folder)
        if saved.tokenizer is None:
            if not named and trained_on(start.initial) - SYNTHETIC_DATASETS:
                raise ConfigError(
                    f"{weights} was trained on token ids, so titan does not know its tokenizer; name the one that "
                    "wrote those ids in model.tokenizer_path"
                )
            return
        if saved.tokenizer.fingerprint == tokenizer.fingerprint:
            return
        own = load_tokenizer(start.initial.tokenizer_folder)
        own.name = saved.tokenizer.name
    else:
        weights = str(start.initial)
        if named == weights or not _has_tokenizer(weights):
            return
        own = load_tokenizer(weights)
    if not gives_same_ids(own, tokenizer):
        raise ConfigError(
            f"{weights} was trained with tokenizer {own.name}, and {tokenizer.name} gives other ids; leave "
            "model.tokenizer_path and model.hf_assets_path unset to use the weights' own, or set "
            "checkpoint.initial_load_weights=false to start from random weights"
        )


def _has_tokenizer(source: str) -> bool:
    try:
        return any(optional_file(source, name) for name in TOKENIZER_FILES)
    except InputError:  # offline, with only its weights in the cache
        log.info(f"the tokenizer of {source} is not available offline, so the named one is not compared with it")
        return False


def trained_on(checkpoint: Checkpoint) -> set[str]:
    """Returns the names and paths of the data that the checkpoint's run trained on."""
    return Training.model_construct(**checkpoint.manifest.config["training"]).data_names


def holdout_of(checkpoint: Checkpoint) -> float:
    return float(checkpoint.manifest.config["validation"]["holdout"])


def holds_out_more(config: JobConfig, checkpoint: Checkpoint) -> bool:
    """Whether the holdout includes documents that the checkpoint's run trained on. A larger holdout contains a smaller
    one.
    """
    validation = config.validation
    return validation.enable and validation.reads_holdout and validation.holdout > holdout_of(checkpoint)


def names_same_data(config: JobConfig, checkpoint: Checkpoint) -> bool:
    """Whether the job and the checkpoint share training data, even if one names a folder and the other a file in it."""
    then, now = trained_on(checkpoint), config.training.data_names
    return not (then.isdisjoint(now) and _files_of(then).isdisjoint(_files_of(now)))


def _files_of(names: set[str]) -> set[Path | Url]:
    files: set[Path | Url] = set()
    for name in names:
        with suppress(InputError):  # it may have moved
            files |= any_source(name, fetch=False).origins
    return files


def scores_training_files(config: JobConfig, checkpoint: Checkpoint) -> bool:
    """Whether the files named for validation are among those that the checkpoint's run was given to train on."""
    path = config.validation.dataset_path
    with suppress(InputError):
        scored = path_source(path, "validation", fetch=False).origins if path else set()
        return not scored.isdisjoint(_files_of(trained_on(checkpoint)))
    return False


def trained_holdout_error(config: JobConfig, checkpoint: Checkpoint) -> ConfigError:
    kept = holdout_of(checkpoint)
    smaller = f"use validation.holdout={kept:g}, or " if kept else ""
    return ConfigError(
        f"{checkpoint.folder} was trained on this data with validation.holdout={kept:g}, and so on documents that "
        f"validation.holdout={config.validation.holdout:g} would score; {smaller}name data that it has not seen in "
        "validation.dataset_path"
    )
