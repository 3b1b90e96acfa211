"""Fits a job's config to the adapters that it starts or resumes from. It imports no torch."""

from pathlib import Path

from titan.checkpoint.manifest import Checkpoint
from titan.data.sft.templates import AUTO
from titan.data.tokenizers.files import CHAT_TEMPLATE
from titan.runtime.agreement import SINGLE_RANK, Ranks
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import changed
from titan.spec.lora import Lora, resolve_lora, resolve_targets
from titan.spec.paths import is_url
from titan.spec.shapes import DecoderShape, Shape
from titan.workloads.hf.base_model import adapters_at
from titan.workloads.hf.files import extra_file, is_hf_model
from titan.workloads.hf.peft_config import PeftAdapter, named_base, read_adapter


def _config_with(lora: Lora, config: JobConfig) -> JobConfig:
    """Writes the resolved settings into the config, so that every launch of a run records the same."""
    return changed(config, {"lora.rank": lora.rank, "lora.alpha": lora.alpha, "lora.targets": lora.targets})


def _config_fitting(lora: Lora, config: JobConfig, shape: Shape, place: object, way_out: str) -> JobConfig:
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
    return _config_with(lora, config)


def initial_adapter(config: JobConfig, shape: Shape) -> tuple[JobConfig, PeftAdapter | None]:
    """Returns the config of a new run on a whole model, and the PEFT adapter that it starts from, if any."""
    if not (source := config.lora.initial_load_path):
        lora = resolve_lora(config.lora, shape)
        return _config_with(lora, config) if lora else config, None
    if not isinstance(shape, DecoderShape):
        raise ConfigError(
            f"lora.initial_load_path is for titan's decoders, not for this {shape.family} model; unset it"
        )
    loads_weights = config.checkpoint.initial_load_path and config.checkpoint.initial_load_weights
    if not loads_weights and (base := named_base(source)):
        raise ConfigError(
            f"the adapter {source} belongs to the base model {base}, and this job would start from random weights; "
            "name that model in checkpoint.initial_load_path, and keep checkpoint.initial_load_weights on"
        )
    adapter = read_adapter(source, shape)
    way_out = "if a preset or job file has set the rank, add --lora.rank 0 to take the adapter's"
    return _with_template_of(source, _config_fitting(adapter.lora, config, shape, source, way_out)), adapter


def _with_template_of(adapter: str, config: JobConfig) -> JobConfig:
    """Uses the chat template that was saved with the adapter, unless the job names another."""
    if (
        config.is_chat
        and config.training.chat_template in (None, AUTO)
        and (file := extra_file(adapter, CHAT_TEMPLATE))
    ):
        return changed(config, {"training.chat_template": str(file) if is_url(adapter) else adapter})
    return config


def config_to_continue(config: JobConfig, checkpoint: Checkpoint, shape: Shape) -> JobConfig:
    """Returns the config of a new run from a LoRA checkpoint.

    It trains those adapters further, or without `lora.rank` all weights of the merged model.
    """
    assert checkpoint.manifest.lora is not None
    if config.lora.initial_load_path:
        raise ConfigError(
            f"{checkpoint.folder} already holds adapters, and lora.initial_load_path names others; unset that, or give "
            "their base model as checkpoint.initial_load_path"
        )
    if not config.lora.rank:
        return config
    way_out = "merge them with `titan export` and start from that model"
    return _config_fitting(checkpoint.manifest.lora, config, shape, checkpoint.folder, way_out)


def config_to_resume(config: JobConfig, checkpoint: Checkpoint, first_node: bool) -> JobConfig:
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
    return _config_fitting(saved, config, checkpoint.manifest.shape, checkpoint.folder, way_out)


def base_named_by(config: JobConfig, checkpoint: Checkpoint, ranks: Ranks = SINGLE_RANK) -> str | None:
    """Returns where the job says that its checkpoint's base is, or None to look where the checkpoint says.

    An unchanged path to a folder of checkpoints says nothing, because that folder may have a newer one by now. The
    checkpoint holds the path of rank 0, so that rank decides.
    """
    source = config.checkpoint.initial_load_path
    if config.lora.base_path or not (source and config.checkpoint.initial_load_weights):
        return config.lora.base_path
    saved_source = checkpoint.manifest.config["checkpoint"]["initial_load_path"]
    is_new = not saved_source or Path(source) != Path(saved_source)
    names_base = ranks.rank == 0 and (is_hf_model(source) or (is_new and not adapters_at(source)))
    return source if ranks.gather(names_base)[0] else None
