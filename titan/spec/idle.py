"""Finds overrides that have no effect, because they need another setting that is off.

A job file may hold such keys for later use. But an override on the command line is meant to act, so it gets a message.
"""

import logging
from collections.abc import Iterator, Sequence

from titan.spec import legacy
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.layout import Layout, keeps_weights
from titan.spec.load import DEFAULTS, flatten
from titan.spec.overrides import parse_overrides
from titan.spec.shapes import CustomShape, DecoderShape, Shape

log = logging.getLogger(__name__)

# An override that only repeats a key's default gets no warning. This key does, because presets turn it off.
_KEEP_GRADIENTS = "parallelism.fsdp_keep_gradients"
_SAVING = (
    *("folder", "interval", "interval_minutes", "async_mode", "keep_latest_k", "keep_every", "load_step"),
    *("last_save_model_only", "export_dtype"),
)
CHECKPOINT_KEYS = tuple(f"checkpoint.{name}" for name in _SAVING)


def keys_needing_checkpoints(config: JobConfig) -> list[str]:
    """Returns the keys that need `checkpoint.enable` in this job. The last weights are saved in `export_dtype` without
    it.
    """
    return [key for key in CHECKPOINT_KEYS if not (key == "checkpoint.export_dtype" and config.keeps_last_weights)]


def refuse_idle_overrides(config: JobConfig, words: Sequence[str]) -> None:
    """Refuses an override of a checkpoint key while checkpoints are off, because its user expects them to be saved."""
    values, given = flatten(config.model_dump()), legacy.translate(parse_overrides(words)).settings
    needing = keys_needing_checkpoints(config)
    idle = [key for key in needing if key in given and (key, values[key]) != ("checkpoint.load_step", -1)]
    if idle and not config.checkpoint.enable and "checkpoint.enable" not in given:
        raise ConfigError(
            f"{' and '.join(idle)} {'needs' if len(idle) == 1 else 'need'} checkpoint.enable=true; add "
            "--checkpoint.enable, or remove that override"
        )


def warn_of_idle_overrides(
    config: JobConfig, words: Sequence[str], layout: Layout | None = None, shape: Shape | None = None
) -> None:
    for message in idle_overrides(config, words, layout, shape):
        log.warning(message)


def idle_overrides(
    config: JobConfig, words: Sequence[str], layout: Layout | None = None, shape: Shape | None = None
) -> Iterator[str]:
    """Describes the overrides with no effect. Without a `layout`, a key passes if it acts on some number of ranks."""
    values, given = flatten(config.model_dump()), legacy.translate(parse_overrides(words)).settings
    changed = [key for key in given if values.get(key) != DEFAULTS.get(key) or key == _KEEP_GRADIENTS]
    if "training.steps" in changed and config.training.epochs:
        yield "training.steps has no effect, because training.epochs sets the length"
    if "validation.freq" in changed and config.validation.freq_sequences:
        yield "validation.freq has no effect, because validation.freq_sequences sets the interval"
    ac = config.activation_checkpoint
    asks_for_ac = ac.mode != "none" and any(key.startswith("activation_checkpoint.") for key in given)
    layers = 0 if shape is None or isinstance(shape, CustomShape) else shape.n_layers  # 0 if not known yet
    if asks_for_ac and 0 < layers <= ac.skip_last_layers:
        yield (
            f"activation_checkpoint.skip_last_layers={ac.skip_last_layers} covers all {layers} layers, so activation "
            "checkpointing is off"
        )
    if "model.window_pattern" in changed and isinstance(shape, DecoderShape) and not shape.sliding_window:
        yield "model.window_pattern has no effect without model.sliding_window"
    for prefixes, need, is_met in _needs(config, layout):
        idle = [key for key in changed if key.startswith(prefixes)]
        if idle and not is_met:
            yield f"{' and '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect without {need}"


def _needs(config: JobConfig, layout: Layout | None) -> list[tuple[tuple[str, ...], str, bool]]:
    """Returns rows of: the prefixes of some keys, the setting that they need, and whether that setting is on."""
    mode, profiling, degrees = config.activation_checkpoint.mode, config.profiling, config.parallelism
    saving = tuple(key for key in CHECKPOINT_KEYS if key != "checkpoint.load_step")
    validating = tuple(key for key in DEFAULTS if key.startswith("validation.") and key != "validation.holdout")
    pipeline = ("parallelism.pipeline_parallel_",)
    kept = keeps_weights(degrees, config.training, layout) if layout else degrees.fsdp_reshard_after_forward != "always"
    return [
        (("quantize.",), "model.converters=float8", "float8" in config.model.converters),
        (
            ("lora.alpha", "lora.dropout", "lora.targets"),
            "lora.rank",
            bool(config.lora.rank or config.lora.initial_load_path),
        ),
        (("compile.",), "compile.enable", config.compile.enable),
        (validating, "validation.enable", config.validation.enable),
        (("optimizer.muon_lr",), "optimizer.name=Muon", config.optimizer.name == "Muon"),
        (("optimizer.no_decay",), "optimizer.weight_decay", config.optimizer.weight_decay > 0),
        (("training.add_", "training.text_unit"), "training.dataset_format=text", not config.is_chat),
        (saving, "checkpoint.enable", config.saves),
        (("checkpoint.initial_load_w",), "checkpoint.initial_load_path", bool(config.checkpoint.initial_load_path)),
        (("metrics.save_tb_folder",), "metrics.enable_tensorboard", config.metrics.enable_tensorboard),
        (("profiling.save_memory",), "profiling.enable_memory_snapshot", profiling.enable_memory_snapshot),
        (
            ("profiling.profile_freq",),
            "profiling.enable_profiling",
            profiling.enable_profiling or profiling.enable_memory_snapshot,
        ),
        (("activation_checkpoint.selective_",), "activation_checkpoint.mode=selective", mode == "selective"),
        (("activation_checkpoint.skip_",), "an activation_checkpoint.mode other than none", mode != "none"),
        (("activation_checkpoint.memory_",), "activation_checkpoint.mode=memory_budget", mode == "memory_budget"),
        (
            ("activation_checkpoint.early_stop",),
            "activation checkpointing of blocks that are not compiled",
            mode != "none" and not config.compile.covers("model"),
        ),
        (
            (_KEEP_GRADIENTS,),
            "parallelism.fsdp_reshard_after_forward=never and training.mixed_precision_reduce=float32",
            kept and config.training.mixed_precision_reduce == "float32",
        ),
        (pipeline, "parallelism.pipeline_parallel_degree", degrees.pipeline_parallel_degree > 1),
        (("parallelism.disable_loss_",), "parallelism.tensor_parallel_degree", degrees.tensor_parallel_degree > 1),
        (
            ("debug.corruption_check_freq",),
            "at least as many training.steps, or checkpoint.enable",
            config.debug.corruption_check_freq <= config.training.steps or config.saves,
        ),
        (("training.default_accumulation",), "training.global_batch_size=-1", config.training.global_batch_size < 0),
    ]
