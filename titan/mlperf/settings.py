"""Translates what a launch ran with into the keys of MLPerf's log."""

from pathlib import PurePath
from typing import Any

from titan.mlperf.runs import RecordedLaunch

# MLPerf's names for the number formats, from the lowest precision to the highest.
_FORMATS = {"float8": "fp8", "bfloat16": "bfloat16", "float32": "fp32", "float64": "fp64"}


def hyperparameters(launch: RecordedLaunch) -> dict[str, Any]:
    """Returns the settings that decide what is learnt. They must stay the same throughout a run."""
    config, layout = launch.config, launch.layout
    optimizer, schedule = config.optimizer, config.lr_scheduler
    total = schedule.total_steps or config.training.steps
    warmup, decay = min(schedule.warmup_steps, total), schedule.decay_steps(total)
    plateau = " and a plateau" if warmup + decay < total else ""
    return {
        "seed": config.debug.seed,
        "global_batch_size": layout.global_batch_size,
        "max_sequence_length": layout.seq_len,
        "max_steps": config.training.steps,
        "opt_name": optimizer.name.lower(),
        "opt_base_learning_rate": optimizer.lr,
        "opt_end_learning_rate": optimizer.lr * schedule.min_lr_factor,
        "opt_learning_rate_warmup_steps": warmup,
        "opt_learning_rate_decay_steps": decay,
        "opt_learning_rate_decay_schedule": f"{schedule.decay_type} with linear warmup{plateau}",
        "opt_adamw_beta_1": optimizer.beta1,
        "opt_adamw_beta_2": optimizer.beta2,
        "opt_adamw_epsilon": optimizer.eps,
        "opt_adamw_weight_decay": optimizer.weight_decay,
        "opt_gradient_clip_norm": config.training.max_norm,
    }


def layout_settings(launch: RecordedLaunch) -> dict[str, Any]:
    """Returns how the launch split its work. A restart on other nodes may change that."""
    layout, command = launch.layout, launch.record.command
    pipeline_size = launch.config.parallelism.pipeline_parallel_microbatch_size
    micro_batch_size = pipeline_size if layout.pp > 1 else layout.local_batch_size
    return {
        "tensor_parallelism": layout.tp,
        "pipeline_parallelism": layout.pp,
        "context_parallelism": layout.cp,
        "expert_parallelism": layout.ep,
        "micro_batch_size": micro_batch_size,
        "gradient_accumulation_steps": layout.global_batch_size // (layout.dp * micro_batch_size),
        "config_filename": PurePath(command[command.index("--config") + 1]).name if "--config" in command else "",
    }


def precisions(launches: list[RecordedLaunch]) -> dict[str, str]:
    """Returns the lowest number format that any of the launches used, for each kind of work."""
    used: dict[str, set[str]] = {"linear": set(), "attn": set(), "comm": set()}
    for launch in launches:
        applied = launch.record.applied
        used["linear"].add("float8" if applied["float8_layers"] else applied["dtype"])
        used["attn"].add(applied["dtype"])
        used["comm"] |= _sent_formats(launch)
    return {
        f"lowest_numerical_precision_in_{work}": next(name for dtype, name in _FORMATS.items() if dtype in dtypes)
        for work, dtypes in used.items()
    }


def _sent_formats(launch: RecordedLaunch) -> set[str]:
    """Returns the formats in which ranks exchange tensors. The key is required, so one rank gives its compute type."""
    config, layout, applied = launch.config, launch.layout, launch.record.applied
    float8 = config.quantize.linear.float8
    formats: set[str] = set()
    if layout.dp * layout.cp > 1:  # gradients
        formats.add(config.training.mixed_precision_reduce)
    if layout.world_size > layout.dp_replicate:  # weights or activations
        formats.add(applied["dtype"])
    gathers_weights = float8.enable_fsdp_float8_all_gather and layout.dp_shard * layout.cp > 1
    gathers_activations = float8.recipe_name == "tensorwise" and layout.tp > 1
    if applied["float8_layers"] and (gathers_weights or gathers_activations):
        formats.add("float8")
    return formats or {applied["dtype"]}
