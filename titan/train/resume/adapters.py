"""Fits a job's `lora` settings to the adapters that it starts or resumes from. It imports no torch."""

from pathlib import Path

from titan.checkpoint.manifest import Checkpoint
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import changed
from titan.spec.lora import Lora, resolve_targets
from titan.spec.shapes import DecoderShape, Shape
from titan.workloads.hf.files import is_hf_model
from titan.workloads.hf.peft_config import PeftAdapter, named_base, read_adapter


def with_settings_of(lora: Lora, config: JobConfig, shape: Shape, place: object, way_out: str) -> JobConfig:
    """Gives the job the rank, alpha and targets of the adapters in `place`, and refuses any others that it has set."""
    assert isinstance(shape, DecoderShape)
    own, found = config.lora, []
    if own.rank not in (0, lora.rank):
        found.append(f"lora.rank={lora.rank}, not {own.rank}")
    if own.alpha not in (None, lora.alpha):
        found.append(f"lora.alpha={lora.alpha}, not {own.alpha}")
    if own.targets and resolve_targets(own.targets, shape) != lora.targets:
        found.append(f"lora.targets={','.join(lora.targets)}, not {','.join(own.targets)}")
    if found:
        raise ConfigError(f"the adapters in {place} have {' and '.join(found)}; set that, or {way_out}")
    return changed(config, {"lora.rank": lora.rank, "lora.alpha": lora.alpha, "lora.targets": lora.targets})


def initial_adapter(config: JobConfig, shape: Shape) -> tuple[JobConfig, PeftAdapter | None]:
    """Returns the PEFT adapter that a new run starts from, and the config with its settings."""
    if not (source := config.lora.initial_load_path):
        return config, None
    if not isinstance(shape, DecoderShape):
        raise ConfigError(
            f"lora.initial_load_path is for titan's decoders, not for this {shape.family} model; unset it"
        )
    if not config.checkpoint.initial_load_path and (base := named_base(source)):
        raise ConfigError(
            f"the adapter {source} belongs to the base model {base}, and this job would start from random weights; "
            "name that model in checkpoint.initial_load_path"
        )
    adapter = read_adapter(source, shape)
    way_out = "unset lora.initial_load_path to start new adapters"
    return with_settings_of(adapter.lora, config, shape, source, way_out), adapter


def continuing(config: JobConfig, checkpoint: Checkpoint, shape: Shape) -> JobConfig:
    """Returns the config of a new run from a LoRA checkpoint. It trains those adapters on, or without `lora.rank` all
    weights of the merged model.
    """
    assert checkpoint.manifest.lora is not None
    if config.lora.initial_load_path:
        raise ConfigError(
            f"{checkpoint.folder} already holds adapters, and lora.initial_load_path names others; unset that, or give "
            "their base model as checkpoint.initial_load_path"
        )
    way_out = "merge them with `titan export` and start from that model"
    return (
        with_settings_of(checkpoint.manifest.lora, config, shape, checkpoint.folder, way_out)
        if config.lora.rank
        else config
    )


def resuming(config: JobConfig, checkpoint: Checkpoint, shape: Shape, first_node: bool) -> JobConfig:
    """Returns the config with the checkpoint's adapter settings. The adapter that the run began with may be gone."""
    saved, own, way_out = checkpoint.manifest.lora, config.lora, "choose another job.dump_folder"
    if (saved is not None) != bool(own.rank or own.initial_load_path):
        kind = f"a LoRA run with lora.rank={saved.rank}" if saved else "a run without LoRA, with lora.rank=0"
        raise ConfigError(f"{checkpoint.folder} belongs to {kind}; set that to resume, or {way_out}")
    if saved is None:
        return config
    began = checkpoint.manifest.config["lora"]["initial_load_path"]
    if own.initial_load_path and (not began or (first_node and Path(own.initial_load_path) != Path(began))):
        raise ConfigError(
            f"{checkpoint.folder} belongs to a run that began with {began or 'new adapters'}, not with "
            f"lora.initial_load_path={own.initial_load_path!r}; set it back to resume, or {way_out}"
        )
    return with_settings_of(saved, config, shape, checkpoint.folder, way_out)


def base_on_resume(config: JobConfig, checkpoint: Checkpoint) -> str | None:
    """Returns where the job says that the base model is, or None to look where the checkpoint says.

    An unchanged path to a folder of checkpoints says nothing, because that folder may have a newer one by now.
    """
    source = config.checkpoint.initial_load_path if config.checkpoint.initial_load_weights else None
    is_unchanged = source == checkpoint.manifest.config["checkpoint"]["initial_load_path"]
    return config.lora.base_path or (source if source and (is_hf_model(source) or not is_unchanged) else None)
