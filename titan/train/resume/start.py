"""Finds what a launch starts from: its own checkpoint, a pretrained model, or random weights. It imports no torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from titan.checkpoint.manifest import Checkpoint, Manifest
from titan.checkpoint.object_store import ObjectStore, find_checkpoint_at
from titan.checkpoint.store import BaseStore, Store, last_weights_store, require_whole
from titan.data.sft.templates import AUTO
from titan.data.tokenizers.files import CHAT_TEMPLATE, named_tokenizer
from titan.runtime import torchrun
from titan.runtime.agreement import SINGLE_RANK, Ranks, require_same
from titan.runtime.remote import Url, location
from titan.spec.config import Checkpointing, JobConfig, LrScheduler
from titan.spec.errors import ConfigError, InputError
from titan.spec.families import FLAVORS
from titan.spec.layout import resolve_layout
from titan.spec.load import changed, flatten
from titan.spec.model import SETTINGS_OF_THE_FORWARD_PASS, model_shape, shape_overrides, word_shape
from titan.spec.paths import is_url
from titan.spec.shapes import CustomShape, DecoderShape, Shape, WordShape, divisors
from titan.train.resume import adapters
from titan.train.resume.earlier_releases import generation_settings, ignored_tokenizer_settings
from titan.workloads.hf.base_model import BaseWeights, find_base, kind_of_weights
from titan.workloads.hf.config import read_hf_shape
from titan.workloads.hf.files import check_weights, is_hf_model, required_file
from titan.workloads.hf.generation import Generation, read_generation
from titan.workloads.hf.peft_config import PeftAdapter, refuse_adapter_as_model

# The keys that change what a run learns, and may change on resume. Listing a key here gets its change reported.
CHANGEABLE_ON_RESUME = {
    "training": ("steps", "max_norm", "mixed_precision_param"),
    "optimizer": ("lr", "muon_lr", "beta1", "beta2", "eps", "weight_decay", "no_decay"),
    "lr_scheduler": tuple(LrScheduler.model_fields),
    "model": ("document_masking", "moe_aux_loss_weight", "moe_bias_update_rate", "converters"),
    "debug": ("moe_force_load_balance",),
    "lora": ("dropout",),
}
_LENGTHS = ("training.steps", "lr_scheduler.total_steps")
_INDEPENDENT_OF_WEIGHTS = (*SETTINGS_OF_THE_FORWARD_PASS, "moe_aux_loss_weight", "moe_bias_update_rate")


@dataclass(frozen=True)
class Start:
    config: JobConfig  # completed with the values that the checkpoint decides
    shape: Shape
    context_length: int = 0  # the longest sequence that the weights were trained on
    resumed: Checkpoint | None = None
    initial: Checkpoint | str | None = None  # a string names a Hugging Face model
    notices: tuple[str, ...] = ()
    generation: Generation = field(default_factory=dict)
    adapter: PeftAdapter | None = None  # that a new run starts from
    base: BaseWeights | None = None  # the base model, if `trained` holds only LoRA adapters

    @property
    def trained(self) -> Checkpoint | None:
        """The checkpoint whose weights the launch loads."""
        return self.resumed or (self.initial if isinstance(self.initial, Checkpoint) else None)


def store_of(config: JobConfig) -> BaseStore:
    dump_folder, folder = Path(config.job.dump_folder), config.checkpoint.folder
    return ObjectStore(Url.parse(folder), dump_folder) if is_url(folder) else Store(dump_folder / folder)


def saving_store(config: JobConfig, run_id: str) -> BaseStore:
    return last_weights_store(Path(config.job.dump_folder), run_id) if config.keeps_last_weights else store_of(config)


def find_start(
    config: JobConfig, world_size: int, ranks: Ranks = SINGLE_RANK, thorough: bool = True, first_node: bool = True
) -> Start:
    """Returns where this launch starts. All of `ranks` must call it.

    Without `thorough` it reads no tensors, which suits a check before the launch.
    """
    settings = config.checkpoint
    if settings.load_step >= 0 and settings.enable is None:
        raise ConfigError(
            f"checkpoint.load_step={settings.load_step} needs checkpoint.enable=true; add that to resume from the "
            "step, or remove checkpoint.load_step to start at step 1"
        )
    later = _saved_since_load_step(config, ranks, thorough) if settings.enable else None
    if settings.enable and (checkpoint := later or own_checkpoint(config, ranks, thorough)):
        start = _resume(config, checkpoint, world_size, first_node)
        if checkpoint.manifest.lora:
            base = find_base(checkpoint, adapters.base_named_by(config, checkpoint, ranks), ranks, thorough)
            start = replace(start, base=base)
        if thorough:
            start = _with_saved_tokenizer(start, checkpoint, ranks)
        if later:
            notice = (
                f"this job has already loaded step {settings.load_step} and saved later steps, so it resumes from the "
                "newest"
            )
            start = replace(start, notices=(*start.notices, notice))
        return start
    start = first_start(config, ranks, thorough)
    if config.keeps_last_weights and (steps := store_of(config).steps()):
        notice = f"{store_of(config).path(steps[-1])} is not loaded; to resume from it, add --checkpoint.enable"
        return replace(start, notices=(*start.notices, notice))
    if not settings.enable and settings.load_step >= 0:  # as in torchtitan, `enable = false` turns the section off
        notice = f"step {settings.load_step} is not loaded; to resume from it, add --checkpoint.enable"
        return replace(start, notices=(*start.notices, notice))
    return start


def first_start(config: JobConfig, ranks: Ranks = SINGLE_RANK, thorough: bool = True) -> Start:
    """Returns the start of a run that has no checkpoint of its own yet."""
    source, adapter_source = config.checkpoint.initial_load_path, config.lora.initial_load_path
    if source and config.checkpoint.initial_load_weights:
        refuse_adapter_as_model(source, adapter_source)
    start = _initial_model(config, ranks, thorough)
    if start.trained and start.trained.manifest.lora:
        config = adapters.config_to_continue(start.config, start.trained, start.shape)
        return replace(start, config=config, base=find_base(start.trained, config.lora.base_path, ranks, thorough))
    config, adapter = adapters.initial_adapter(start.config, start.shape)
    notices = start.notices
    if config.lora.base_path:
        notices += ("lora.base_path has no effect, because no LoRA checkpoint is loaded",)
    return replace(start, config=config, adapter=adapter, notices=notices)


def _initial_model(config: JobConfig, ranks: Ranks, thorough: bool) -> Start:
    source, loads = config.checkpoint.initial_load_path, config.checkpoint.initial_load_weights
    require_same(
        ranks.gather({"checkpoint.initial_load_path": kind_of_weights(source)}), "Give every node the same kind"
    )
    if not source:
        return Start(config, model_shape(config.model))
    same_ids = loads or named_tokenizer(config) == source  # random weights may use another vocabulary
    if is_hf_model(source):
        if config.model.name not in FLAVORS:
            raise ConfigError(
                f"checkpoint.initial_load_path={source!r} names a Hugging Face model, and {config.model.name} starts "
                "only from a checkpoint of its own; give one, or leave it unset"
            )
        shape, context_length = read_hf_shape(required_file(source, "config.json"), source)
        start = Start(config, _overridden(shape, config), generation=read_generation(source) if same_ids else {})
        return replace(start, context_length=context_length, initial=source) if loads else start
    if checkpoint := find_checkpoint_at(place := location(source), ranks, thorough):
        saved = checkpoint.manifest
        generation = saved.generation if same_ids else {}
        start = Start(_with_tokenizer(config, checkpoint), _overridden(saved.shape, config), generation=generation)
        if not loads:
            return start
        config = _with_template(start.config, checkpoint)
        return replace(start, config=config, context_length=saved.context_length, initial=checkpoint)
    is_folder = isinstance(place, Url) or place.is_dir()
    problem = "holds no config.json and no checkpoint" if is_folder else "is not a folder"
    raise InputError(
        f"checkpoint.initial_load_path={source!r} {problem}; give the folder or hub name (OWNER/NAME) of a "
        "Hugging Face model, or a checkpoint or dump folder of titan's"
    )


def check_initial_weights(start: Start) -> None:
    """Finds a missing weight file before the model is built. Only one process per node asks, to spare the hub's rate
    limit.
    """
    for source in (start.initial, start.base):
        if isinstance(source, str) and torchrun.place().local_rank == 0:
            check_weights(source)


def check_saving(settings: Checkpointing, device: str) -> None:
    if settings.enable and settings.async_mode == "async_with_pinned_mem" and device != "cuda":
        raise ConfigError(
            'checkpoint.async_mode="async_with_pinned_mem" needs a GPU, and this job runs on the CPU; use "async"'
        )


def own_checkpoint(config: JobConfig, ranks: Ranks, thorough: bool) -> Checkpoint | None:
    """Returns the job's own checkpoint that `checkpoint.load_step` selects, or None if it has none."""
    store, step = store_of(config), config.checkpoint.load_step
    if step < 0:
        return store.newest(ranks, thorough)
    if step not in (steps := ranks.gather(store.steps() if ranks.rank == 0 else [])[0]):
        choice = f"use one of {steps}, or -1 for the newest" if steps else "check job.dump_folder, or set -1"
        raise InputError(f"checkpoint.load_step={step}, but {store.folder} has no such checkpoint; {choice}")
    return require_whole(store.path(step), ranks, thorough)


def _saved_since_load_step(config: JobConfig, ranks: Ranks, thorough: bool) -> Checkpoint | None:
    """Returns the newest checkpoint if this job has already gone back to `checkpoint.load_step` once, as before a
    requeue.

    After a rollback, that checkpoint may be of an earlier step. If a setting other than the length has changed, this is
    a new attempt from that step, and it returns None.
    """
    step = config.checkpoint.load_step
    newest = store_of(config).newest(ranks, thorough=False) if step >= 0 else None
    if newest is None or newest.manifest.step == step or newest.manifest.config["checkpoint"]["load_step"] != step:
        return None
    then, now = flatten(newest.manifest.config), flatten(config.model_dump(mode="json"))
    keys = [f"{section}.{key}" for section, names in CHANGEABLE_ON_RESUME.items() for key in names]
    has_changed = any(then[key] != now[key] for key in keys if key not in _LENGTHS)
    begun = [
        [one for one in each["training.phases"] if one["from_step"] <= newest.manifest.step] for each in (then, now)
    ]
    if (
        has_changed
        or begun[0] != begun[1]
        or config.training.global_batch_size not in (-1, newest.manifest.global_batch_size)
    ):
        return None
    return store_of(config).newest(ranks, thorough)


def _resume(config: JobConfig, checkpoint: Checkpoint, world_size: int, first_node: bool) -> Start:
    saved, steps, folder = checkpoint.manifest, config.training.steps, checkpoint.folder
    counts_steps = config.training.epochs is None  # with epochs, this is checked once the data has given the length
    if counts_steps and saved.step > steps:
        raise ConfigError(
            f"{folder} is already past training.steps={steps}; raise that, pick an earlier checkpoint.load_step, "
            "or choose another job.dump_folder"
        )
    if counts_steps:
        require_resumable(checkpoint, config)
    _require_target_ahead(checkpoint, config.validation.active_target)
    source, saved_source = config.checkpoint.initial_load_path, saved.config["checkpoint"]["initial_load_path"]
    # The checkpoint holds the first node's path, and the others may have their copy elsewhere. LoRA's base model may
    # move too, because it is recognized by its contents.
    compares_paths = first_node and not (saved.lora and adapters.base_named_by(config, checkpoint) == source)
    if source and (not saved_source or (compares_paths and Path(source) != Path(saved_source))):
        raise ConfigError(
            f"{folder} belongs to a run that began with {saved_source or 'random weights'}, not with "
            f"checkpoint.initial_load_path={source!r}; set it back to resume, or choose another job.dump_folder"
        )
    # The initial weights may have been deleted since. Without LoRA, the checkpoint has all that is needed of them.
    shape = _overridden(saved.shape, config) if source else model_shape(config.model)
    if source:
        config = _with_tokenizer(config, checkpoint)
    if source or config.lora.initial_load_path:
        config = _with_template(config, checkpoint)
    config = adapters.config_to_resume(config, checkpoint, first_node)
    start = Start(config, shape, saved.context_length, checkpoint, generation=generation_settings(saved, config))
    return _with_batch(start, saved.global_batch_size, world_size) if config.training.global_batch_size < 0 else start


def _require_target_ahead(checkpoint: Checkpoint, target_loss: float | None) -> None:
    """Refuses a new target that the run has passed, because its tokens and time would come out too high."""
    saved, lowest = checkpoint.manifest, checkpoint.manifest.lowest_validation_loss
    if target_loss is not None and lowest is not None and lowest <= target_loss and not saved.has_reached(target_loss):
        raise ConfigError(
            f"the run of {checkpoint.folder} has already had a validation loss of {lowest:.4f}, so it passed "
            f"validation.target_loss={target_loss:g} unrecorded; set a lower target, or choose another job.dump_folder"
        )


def is_finished(saved: Manifest, config: JobConfig) -> bool:
    """Whether the checkpoint leaves this job nothing to train: it is of the last step, or has reached the target."""
    return saved.step >= config.training.steps or saved.has_reached(config.validation.active_target)


def require_resumable(checkpoint: Checkpoint, config: JobConfig) -> None:
    if not (checkpoint.manifest.resumable or is_finished(checkpoint.manifest, config)):
        raise InputError(
            f"{checkpoint.folder} holds only weights (checkpoint.last_save_model_only), so a run cannot resume from "
            "it; pick an earlier checkpoint.load_step, or give it as checkpoint.initial_load_path with another "
            "job.dump_folder"
        )


def _with_saved_tokenizer(start: Start, checkpoint: Checkpoint, ranks: Ranks) -> Start:
    """Switches to the checkpoint's copy of the tokenizer, if the named one would be read differently today."""
    if not ignored_tokenizer_settings(checkpoint.manifest, start.config, start.shape.vocab_size, ranks):
        return start
    notice = (
        f"{checkpoint.folder} was trained with {named_tokenizer(start.config)} without the settings beside it, so the "
        "run continues with the checkpoint's own copy of the tokenizer"
    )
    config = changed(start.config, {"model.tokenizer_path": str(checkpoint.tokenizer_folder)})
    return replace(start, config=config, notices=(*start.notices, notice))


def _with_batch(start: Start, rows: int, world_size: int) -> Start:
    """Keeps the checkpoint's global batch size, with a smaller local batch if necessary."""
    layout = resolve_layout(start.config, world_size)
    dp, asked = layout.dp, layout.local_batch_size
    if rows % dp:
        raise ConfigError(
            f"the checkpoint's global batch of {rows} sequences does not split over {dp} data-parallel ranks; "
            f"use one of {divisors(rows)}, or set training.global_batch_size to change the batch"
        )
    local = max(size for size in divisors(rows // dp) if size <= asked)
    notice = f"training.local_batch_size is {local} instead of {asked}, to keep the checkpoint's global batch of {rows}"
    config = changed(start.config, {"training.global_batch_size": rows, "training.local_batch_size": local})
    return replace(start, config=config, notices=(notice,) if local != asked else ())


def _overridden(shape: Shape, config: JobConfig) -> Shape:
    """Applies the config's explicit sizes to the shape of loaded weights, and refuses those that do not fit."""
    name, overrides = config.model.name, shape_overrides(config.model)
    # Decoder weights carry their own family, so `model.name` may be that of any decoder.
    if not (name in FLAVORS if isinstance(shape, DecoderShape) else model_shape(config.model).family == shape.family):
        raise ConfigError(
            f"model.name={name!r} does not fit the weights of {config.checkpoint.initial_load_path}, which are of a "
            f"{shape.family} model; use the config of that model"
        )
    if isinstance(shape, CustomShape):  # the tensors themselves are compared on loading
        overrides = {key: value for key, value in overrides.items() if key == "vocab_size"}
    if isinstance(shape, WordShape):  # dropout is not a property of the weights
        shape = replace(shape, dropout=word_shape(config.model).dropout)
    for key, value in overrides.items():
        if key not in _INDEPENDENT_OF_WEIGHTS and value != getattr(shape, key):
            raise ConfigError(
                f"model.{key}={value} does not fit the weights of {config.checkpoint.initial_load_path}, "
                f"which have {getattr(shape, key)}; leave it unset"
            )
    return replace(shape, **overrides)  # type: ignore[arg-type]


def _with_template(config: JobConfig, checkpoint: Checkpoint) -> JobConfig:
    """Uses the chat template that the weights were trained with, unless the job names another."""
    folder = checkpoint.tokenizer_folder
    if config.is_chat and config.training.chat_template in (None, AUTO) and (folder / CHAT_TEMPLATE).is_file():
        return changed(config, {"training.chat_template": str(folder)})
    return config


def _with_tokenizer(config: JobConfig, checkpoint: Checkpoint) -> JobConfig:
    if named_tokenizer(config) or checkpoint.manifest.tokenizer is None:
        return config
    return changed(config, {"model.tokenizer_path": str(checkpoint.tokenizer_folder)})
