"""Which weights `titan validate` takes, and what is left of the job without its training. No torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from titan.checkpoint.manifest import TOKENIZER_FOLDER, Checkpoint
from titan.data.tokenizers.files import CHAT_TEMPLATE, named_tokenizer
from titan.runtime.agreement import ALONE
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.layout import resolve_layout
from titan.spec.load import changed
from titan.train.resume.start import Start, first_start, own_checkpoint, store_of


def evaluation_start(config: JobConfig, world_size: int, is_named: bool) -> Start:
    """`is_named` says that the command line gave `checkpoint.initial_load_path`. A job file's is only where the job
    began, so it yields to the job's checkpoints.
    """
    settings, notices = config.checkpoint, []
    source = settings.initial_load_path if settings.initial_load_weights else None
    if is_named and source and settings.load_step < 0:
        if (store := store_of(config)).steps() and not Path(source).resolve().is_relative_to(
            store.folder.parent.resolve()
        ):
            notices.append(f"evaluating {source}; for this job's own checkpoint, name {store.folder} in its place")
    elif checkpoint := own_checkpoint(config, ALONE, thorough=False):
        began = checkpoint.manifest.config["checkpoint"]["initial_load_path"]
        if not source or settings.load_step >= 0 or (began and Path(began) == Path(source)):
            source = str(checkpoint.folder)
    if not source:
        raise InputError(
            f"there is nothing to evaluate: {store_of(config).folder} holds no checkpoint; correct job.dump_folder, or "
            "name a checkpoint or a Hugging Face model in checkpoint.initial_load_path"
        )
    weights = {"checkpoint.initial_load_path": source, "checkpoint.initial_load_weights": True}
    start = first_start(changed(_without_training(config, world_size), weights), thorough=False)
    validation = config.validation
    if not (validation.names_data or validation.holdout or config.is_chat):
        notices.append("evaluating on the builtin text; validation.dataset_path or validation.holdout gives other data")
    if isinstance(start.initial, Checkpoint) and not named_tokenizer(start.config) and not validation.names_data:
        notices.append("those weights were trained without a tokenizer; name the right one in model.tokenizer_path")
    if isinstance(start.initial, Checkpoint):
        kept = start.initial.manifest.config["validation"].get("holdout", 0)
        if validation.reads_holdout and validation.holdout > kept:
            notices.append(
                f"the checkpoint's run had validation.holdout={kept:g}, so if this was its data, it has trained on "
                f"documents that {validation.holdout:g} holds out"
            )
        start = replace(start, config=_read_as_in_training(start.config, start.initial))
    return replace(start, notices=tuple(notices))


def _read_as_in_training(config: JobConfig, checkpoint: Checkpoint) -> JobConfig:
    """With the checkpoint's template and markers, unless the job says otherwise. They may have come with its data."""
    saved, training = checkpoint.manifest.config["training"], config.training
    settings = {key: saved.get(key, True) for key in {"add_bos", "add_eos"} - training.model_fields_set}
    if (
        config.is_chat
        and not training.chat_template
        and (checkpoint.folder / TOKENIZER_FOLDER / CHAT_TEMPLATE).is_file()
    ):
        settings["chat_template"] = str(checkpoint.folder / TOKENIZER_FOLDER)
    return changed(config, {f"training.{key}": value for key, value in settings.items()})


def _without_training(config: JobConfig, world_size: int) -> JobConfig:
    """Drops the settings that only a step has, and that could refuse these ranks. The batch stays that of training."""
    local = config.training.local_batch_size
    with suppress(ConfigError):
        local = resolve_layout(config, world_size).local_batch_size
    settings: dict[str, object] = {
        "training.local_batch_size": local,
        "training.global_batch_size": -1,
        "training.default_accumulation": 1,
        "training.epochs": None,
        "lr_scheduler.total_steps": None,
        "metrics.warmup_steps": None,
        "activation_checkpoint.mode": "none",
        "checkpoint.enable": False,
        "validation.enable": True,
    }
    if not (validation := config.validation).reads_holdout:
        # The training data may be gone. What it would settle, as a prepared folder does its tokenizer, this now does.
        data = {"dataset": validation.dataset, "dataset_path": validation.dataset_path, "mixture": ()}
        data["text_column"] = validation.text_column or config.training.text_column
        settings |= {f"training.{key}": value for key, value in data.items()} | {"validation.holdout": 0.0}
    return changed(config, settings)
