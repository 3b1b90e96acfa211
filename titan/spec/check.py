"""The checks that span several settings. They need no torch, data or network."""

from titan.spec.config import JobConfig, Parallelism
from titan.spec.errors import ConfigError
from titan.spec.families import FLAVORS
from titan.spec.layout import Layout, check_split, resolve_layout
from titan.spec.limits import check_limits
from titan.spec.model import model_shape
from titan.spec.pipeline import microbatch_count, schedule_name, split_stages
from titan.spec.shapes import DecoderShape, Shape


def check_job(config: JobConfig, world_size: int, shape: Shape | None = None) -> Layout:
    """The job's layout, or a `ConfigError` for the first thing that cannot work."""
    shape = shape or model_shape(config.model)
    if not isinstance(shape, DecoderShape):
        check_limits(config, shape)
        _check_features(config, layout := resolve_layout(config, world_size))
        return layout
    dropout = config.model.dropout
    _refuse(dropout, f"model.dropout={dropout} does not apply to {config.model.name}; leave it unset")
    layout = resolve_layout(config, world_size)
    check_split(shape, layout)
    _check_features(config, layout)
    if layout.pp > 1:
        _check_pipeline(config, layout, shape)
    if "float8" in config.model.converters:
        _check_float8(config, layout)
    return layout


def fsdp_levers(settings: Parallelism) -> list[str]:
    """The settings in use that change how FSDP's collectives travel."""
    used = {
        "fsdp_separate_reduce_scatter_group": settings.fsdp_separate_reduce_scatter_group,
        "fsdp_reduce_scatter_buffers": settings.fsdp_reduce_scatter_buffers > 1,
        "enable_fsdp_symm_mem": settings.enable_fsdp_symm_mem,
    }
    return [f"parallelism.{key}" for key, on in used.items() if on]


def _refuse(broken: object, message: str) -> None:
    if broken:
        raise ConfigError(message)


def _check_features(config: JobConfig, layout: Layout) -> None:
    inductor = config.compile.covers("model") and config.compile.backend == "inductor"
    needs_inductor = 'needs compile.enable=true with "model" in compile.components and the inductor backend'
    warmup, steps = config.metrics.warmup_steps, config.training.steps
    _refuse(
        (config.training.dtype, config.training.mixed_precision_param) == ("bfloat16", "float32"),
        'training.mixed_precision_param="float32" would compute in more precision than training.dtype="bfloat16" '
        "keeps; set both to one type",
    )
    _refuse(
        config.compile.enable and not config.compile.components,
        'compile.enable=true with no compile.components compiles nothing; name "model" or "loss"',
    )
    _refuse(
        config.activation_checkpoint.mode == "memory_budget" and not inductor,
        f'activation_checkpoint.mode="memory_budget" {needs_inductor}; turn that on or use another mode',
    )
    if config.parallelism.enable_async_tensor_parallel:
        key = "parallelism.enable_async_tensor_parallel"
        _refuse(layout.tp == 1, f"{key} needs parallelism.tensor_parallel_degree above 1; raise it or turn this off")
        _refuse(not inductor, f"{key} {needs_inductor}; turn that on or this off")
    for key in fsdp_levers(config.parallelism):
        _refuse(
            layout.dp_shard * layout.cp == 1, f"{key} acts on sharded weights, and this job has one shard; unset it"
        )
    _refuse(
        config.parallelism.enable_fsdp_symm_mem and config.parallelism.enable_async_tensor_parallel,
        "parallelism.enable_fsdp_symm_mem and parallelism.enable_async_tensor_parallel need different backends of "
        "symmetric memory, and a process has one; turn one of them off",
    )
    _refuse(
        warmup is not None and warmup >= steps,
        f"metrics.warmup_steps={warmup} leaves none of training.steps={steps} to measure; run more steps or lower it",
    )
    profiling = config.profiling
    _refuse(
        profiling.enable_profiling and profiling.profiler_warmup + profiling.profiler_active > profiling.profile_freq,
        f"profiling.profiler_warmup={profiling.profiler_warmup} and profiler_active={profiling.profiler_active} steps "
        f"do not fit into profile_freq={profiling.profile_freq}; raise that or lower them",
    )
    total = config.lr_scheduler.total_steps
    _refuse(
        total is not None and total < steps,
        f"lr_scheduler.total_steps={total} ends before training.steps={steps}; raise it or leave it unset",
    )
    _check_simulation(config, layout)


def _check_simulation(config: JobConfig, layout: Layout) -> None:
    mode, rank = config.comm.mode, config.comm.simulated_rank
    _refuse(
        mode == "default" and rank,
        f'comm.simulated_rank={rank} is for a dry run; set comm.mode="fake_tensors" or "fake_backend", or remove it',
    )
    _refuse(
        rank >= layout.world_size,
        f"comm.simulated_rank={rank} is not among the job's {layout.world_size} ranks; count from 0",
    )
    _refuse(
        mode != "default" and config.checkpoint.enable,
        f'comm.mode="{mode}" exchanges no data, so it cannot save checkpoints; set checkpoint.enable=false',
    )
    for key in ("enable_fsdp_symm_mem", "enable_async_tensor_parallel"):
        _refuse(
            mode != "default" and getattr(config.parallelism, key),
            f'comm.mode="{mode}" has no peers to share memory with; set parallelism.{key}=false',
        )
    for key, asked in (
        (f"model.name={config.model.name!r}", config.model.name not in FLAVORS),
        ("model.document_masking=true", config.model.document_masking),
        ("training.enable_cpu_offload=true", config.training.enable_cpu_offload),
        ('training.attention_backend="math"', config.training.attention_backend == "math"),
    ):
        _refuse(
            mode == "fake_tensors" and asked,
            f'comm.mode="fake_tensors" cannot stand in for {key}; change that, or use "fake_backend" on one GPU',
        )


def _check_pipeline(config: JobConfig, layout: Layout, shape: DecoderShape) -> None:
    microbatch_count(config.parallelism, layout)
    split_stages(shape, config.parallelism, layout)
    if schedule_name(config.parallelism) == "InterleavedZeroBubble":
        _refuse(
            config.compile.covers("model") or config.activation_checkpoint.mode != "none",
            "the InterleavedZeroBubble schedule runs each backward pass in two halves, which a compiled or "
            'recomputed block would both run whole; set activation_checkpoint.mode="none" and '
            'compile.components=["loss"], or use Interleaved1F1B',
        )


def _check_float8(config: JobConfig, layout: Layout) -> None:
    float8, prefix = config.quantize.linear.float8, "quantize.linear.float8"
    _refuse(
        float8.enable_fsdp_float8_all_gather and float8.recipe_name != "tensorwise",
        f"{prefix}.enable_fsdp_float8_all_gather needs one scale a weight, which recipe_name="
        f'"{float8.recipe_name}" lacks; use "tensorwise" or turn it off',
    )
    _refuse(
        float8.precompute_float8_dynamic_scale_for_fsdp and not float8.enable_fsdp_float8_all_gather,
        f"{prefix}.precompute_float8_dynamic_scale_for_fsdp needs enable_fsdp_float8_all_gather; set both or neither",
    )
    _refuse(
        float8.precompute_float8_dynamic_scale_for_fsdp and config.training.enable_cpu_offload,
        f"{prefix}.precompute_float8_dynamic_scale_for_fsdp needs the weights on the GPU; turn off it or "
        "training.enable_cpu_offload",
    )
    rows = config.parallelism.pipeline_parallel_microbatch_size if layout.pp > 1 else layout.local_batch_size
    _refuse(
        not float8.emulate and rows * layout.seq_len // layout.cp % 16,
        f"float8 matmuls need a multiple of 16 tokens at a time; make training.seq_len a multiple of {16 * layout.cp}",
    )
