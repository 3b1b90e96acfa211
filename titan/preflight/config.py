"""Checks a config for `titan config`, without torch, data or the network."""

from titan.data.sources.resolve import is_hub_name
from titan.mlperf.requirements import check_log_settings
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.families import FLAVORS
from titan.spec.idle import refuse_idle_overrides, warn_of_idle_overrides
from titan.spec.layout import Layout, least_world_size
from titan.spec.load import changed
from titan.spec.shapes import DecoderShape, Shape
from titan.train.resume.start import first_start


def check_offline(
    config: JobConfig, overrides: list[str], world_size: int | None
) -> tuple[JobConfig, Shape | None, Layout]:
    """Returns the config with its LoRA settings resolved, the model's shape and the layout, or raises `ConfigError`.

    The shape is None for a model on the hub. Without a `world_size`, the layout is that of the fewest ranks possible.
    """
    refuse_idle_overrides(config, overrides)
    ranks, source = world_size or least_world_size(config.parallelism), config.checkpoint.initial_load_path
    on_hub = source is not None and is_hub_name(source) and config.model.name in FLAVORS
    checked = _without_unknown_lora(config, on_hub)
    shape: Shape
    if on_hub:
        shape = _shape_for_any_layout(config, ranks)
    else:
        start = first_start(checked, thorough=False)
        if checked is config:
            config = config.model_copy(update={"lora": start.config.lora})
        shape, checked = start.shape, start.config
    layout = check_job(checked, ranks, shape)
    check_log_settings(config)
    known_shape = None if on_hub else shape
    warn_of_idle_overrides(config, overrides, layout if world_size else None, known_shape)
    return config, known_shape, layout


def _without_unknown_lora(config: JobConfig, model_is_on_hub: bool) -> JobConfig:
    """Leaves out the `lora` keys that cannot be checked without the network."""
    if is_hub_name(config.lora.initial_load_path or ""):
        # Setting the rank keeps the other keys from being refused for the lack of one.
        config = changed(config, {"lora.initial_load_path": None, "lora.rank": config.lora.rank})
    return changed(config, {"lora.targets": ()}) if model_is_on_hub and config.lora.rank else config


def _shape_for_any_layout(config: JobConfig, ranks: int) -> DecoderShape:
    """Returns a made-up shape in place of one on the hub, so that all other settings are still checked."""
    needs_sinks = config.training.attention_backend in ("flex", "varlen")  # a plain model is refused those kernels
    dense = DecoderShape(8 * ranks, 8 * ranks, ranks, ranks, 8 * ranks, ranks, attention_sinks=needs_sinks)
    needs_moe = config.parallelism.expert_parallel_degree > 1 or config.debug.moe_force_load_balance
    return dense.resized(n_experts=ranks, n_active_experts=1) if needs_moe else dense
