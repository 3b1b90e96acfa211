"""Finds the weights that `titan validate` evaluates, and drops the job's training settings. It imports no torch."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from titan.checkpoint.manifest import Checkpoint
from titan.checkpoint.store import find_last_weights, latest_of
from titan.data.precheck import check_validation_data
from titan.data.sft.templates import AUTO, named_templates, templates_in
from titan.runtime.agreement import SINGLE_RANK
from titan.spec.config import BUILTIN_DATASETS, JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.layout import resolve_layout
from titan.spec.load import changed
from titan.spec.model import model_shape
from titan.spec.paths import is_url
from titan.spec.shapes import DecoderShape
from titan.train.resume.adapters import base_named_by
from titan.train.resume.matching import (
    holds_out_more,
    names_same_data,
    scores_training_files,
    trained_holdout_error,
    trained_on,
)
from titan.train.resume.start import Start, first_start, own_checkpoint, store_of
from titan.workloads.hf.base_model import adapters_at
from titan.workloads.hf.peft_config import named_base

_SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "n_experts")


def evaluation_start(config: JobConfig, world_size: int, overridden: Collection[str], names_job: bool) -> Start:
    """`overridden` are the keys given on the command line, and `names_job` says whether a job file was given.

    A job file's `checkpoint.initial_load_path` is only where the job began, so the job's own checkpoints have priority.
    """
    settings, notices = config.checkpoint, []
    source = settings.initial_load_path if settings.initial_load_weights else None
    names_adapter = "lora.initial_load_path" in overridden and bool(config.lora.initial_load_path)
    names_weights = names_adapter or "checkpoint.initial_load_path" in overridden
    if names_weights and source and settings.load_step < 0:
        own = _newest_weights(config, may_be_damaged=True)
        if own and not _is_the_jobs_own(source, config):
            notices.append(f"evaluating {source}; for this job's own checkpoint, name {own.folder.parent} in its place")
    elif checkpoint := _newest_weights(config):
        began = checkpoint.manifest.config["checkpoint"]["initial_load_path"]
        # The base model of LoRA adapters may have moved. Loading it shows whether it is the same.
        base = base_named_by(config, checkpoint) if checkpoint.manifest.lora else None
        if not source or settings.load_step >= 0 or (began and (base == source or Path(began) == Path(source))):
            config = changed(config, {"lora.base_path": base})
            source = str(checkpoint.folder)
            if names_job or "model.name" in overridden or "model.flavor" in overridden:
                _require_the_jobs_model(config, checkpoint)
    if not source and config.lora.initial_load_path:
        base = named_base(config.lora.initial_load_path) or "which it does not name"
        raise ConfigError(
            f"the adapter {config.lora.initial_load_path} needs its base model ({base}) in checkpoint.initial_load_path"
        )
    if not source:
        raise InputError(
            f"there is nothing to evaluate: {store_of(config).folder} holds no checkpoint; correct job.dump_folder, or "
            "name a checkpoint or a Hugging Face model in checkpoint.initial_load_path"
        )
    check_validation_data(changed(config, {"validation.enable": True}))
    weights = {"checkpoint.initial_load_path": source, "checkpoint.initial_load_weights": True}
    # A job file's adapter belongs only on that file's initial weights.
    lora = _lora_settings(config, source, names_adapter or (source == settings.initial_load_path and not names_weights))
    start = first_start(changed(_without_training(config, world_size), weights | lora), thorough=False)
    reads_builtin = not (config.validation.names_data or config.validation.holdout or config.is_chat)
    if isinstance(initial := start.initial, Checkpoint):
        if reads_builtin and (own_data := trained_on(initial) - BUILTIN_DATASETS):
            raise ConfigError(
                f"{initial.folder} was trained on {min(own_data)}, and no validation data is named; set "
                "validation.dataset_path, or repeat that run's training data and validation.holdout"
            )
        if holds_out_more(start.config, initial) and names_same_data(start.config, initial):
            raise trained_holdout_error(start.config, initial)
        if scores_training_files(config, initial):
            notices.append(f"{initial.folder} was trained on this validation data, so the result is a training loss")
        start = replace(start, config=_read_as_in_training(start.config, initial, overridden))
    if reads_builtin:
        notices.append("evaluating on the builtin text; validation.dataset_path or validation.holdout gives other data")
    return replace(start, notices=tuple(notices))


def _lora_settings(config: JobConfig, source: str, keeps_adapter: bool) -> dict[str, Any]:
    """Returns the `lora` keys that fit the weights. A LoRA checkpoint is evaluated as it was trained, unmerged."""
    if keeps_adapter and config.lora.initial_load_path:
        return {}
    saved = adapters_at(source)
    rank = saved.rank if saved else 0
    return {"lora.rank": rank, "lora.alpha": None, "lora.targets": (), "lora.initial_load_path": None}


def _is_the_jobs_own(source: str, config: JobConfig) -> bool:
    if is_url(source):
        return Path(source).is_relative_to(config.checkpoint.folder)
    return Path(source).resolve().is_relative_to(Path(config.job.dump_folder).resolve())


def _newest_weights(config: JobConfig, may_be_damaged: bool = False) -> Checkpoint | None:
    """Returns the job's checkpoint, or the last weights that a launch without checkpoints has saved."""
    try:
        checkpoint = own_checkpoint(config, SINGLE_RANK, thorough=False)
        if checkpoint and (config.checkpoint.enable or config.checkpoint.load_step >= 0):
            return checkpoint
        return latest_of(checkpoint, find_last_weights(Path(config.job.dump_folder)))
    except InputError:
        if may_be_damaged:
            return None
        raise


def _require_the_jobs_model(config: JobConfig, checkpoint: Checkpoint) -> None:
    """Refuses another job's checkpoint. All jobs that leave `job.dump_folder` at its default share that folder."""
    saved = checkpoint.manifest
    then, now = saved.config["model"], config.model.model_dump(mode="json")
    found = [f"model.{key}={then[key]}" for key in ("name", "flavor") if then[key] != now[key]]
    if isinstance(saved.shape, DecoderShape) and not saved.config["checkpoint"]["initial_load_path"]:
        shape = model_shape(config.model)
        sizes = [key for key in _SIZES if getattr(shape, key, None) != getattr(saved.shape, key)]
        found = found or [f"model.{key}={getattr(saved.shape, key)}" for key in sizes]
    if found:
        raise ConfigError(
            f"{checkpoint.folder} holds a different model from this job's: it has {', '.join(found)}. Correct "
            "job.dump_folder, repeat the overrides of that run, or name the folder in checkpoint.initial_load_path"
        )


def _read_as_in_training(config: JobConfig, checkpoint: Checkpoint, overridden: Collection[str]) -> JobConfig:
    """Takes the checkpoint's chat template, and its BOS and EOS settings unless the job sets them."""
    saved, training = checkpoint.manifest.config["training"], config.training
    settings = {key: saved[key] for key in {"add_bos", "add_eos"} - training.model_fields_set}
    folder = checkpoint.tokenizer_folder
    was_chat = saved["dataset_format"] == "chat"
    if config.is_chat and (was_chat or not training.chat_template) and (own := templates_in(folder, str(folder))):
        named = training.chat_template if "training.chat_template" in overridden else None
        if named and named not in (AUTO, saved["chat_template"]) and named_templates(named).sources != own.sources:
            raise ConfigError(
                f"{checkpoint.folder} was trained with another chat template than {named}; leave out "
                "training.chat_template to use the checkpoint's"
            )
        settings["chat_template"] = str(folder)
    return changed(config, {f"training.{key}": value for key, value in settings.items()})


def _without_training(config: JobConfig, world_size: int) -> JobConfig:
    """Drops the settings that only training needs and that could refuse these ranks. The local batch stays the same."""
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
        # The training data may be gone. What it would decide, such as a prepared folder's tokenizer, this data decides.
        data = {"dataset": validation.dataset, "dataset_path": validation.dataset_path, "mixture": ()}
        data["text_column"] = validation.text_column or config.training.text_column
        settings |= {f"training.{key}": value for key, value in data.items()} | {"validation.holdout": 0.0}
    return changed(config, settings)
