"""Config checks that involve several keys. They need no torch, data or network."""

import re
from fractions import Fraction

from titan.spec.config import JobConfig, Parallelism
from titan.spec.errors import ConfigError
from titan.spec.families import FLAVORS
from titan.spec.layout import Layout, check_split, resolve_layout
from titan.spec.limits import check_limits
from titan.spec.load import in_phase
from titan.spec.lora import resolve_lora
from titan.spec.model import model_shape
from titan.spec.phases import naming_phase
from titan.spec.pipeline import microbatch_count, split_stages, splits_backward
from titan.spec.shapes import DecoderShape, Shape, has_experts


def check_job(config: JobConfig, world_size: int, shape: Shape | None = None, gpu: bool = False) -> Layout:
    """Returns the job's layout, or raises `ConfigError` for the first setting that cannot work.

    `gpu` says that the job is known to run on a GPU, even if `job.device` is "auto".
    """
    shape = shape or model_shape(config.model)
    check_conversation_keys(config)
    _check_mixtures(config)
    _check_target(config)
    _check_experts(config, shape)
    _check_lora(config, shape, gpu or config.job.device == "cuda")
    if config.model.is_custom and config.training.mixed_precision_reduce == "float64":
        # A parameter that a local batch leaves unused gets a gradient that FSDP cannot add to the float64 sums.
        raise ConfigError('training.mixed_precision_reduce="float64" does not work with your own model; use "float32"')
    if not isinstance(shape, DecoderShape):
        check_limits(config, shape)
        _check_features(config, layout := resolve_layout(config, world_size))
        return layout
    dropout = config.model.dropout
    if dropout:
        raise ConfigError(f"model.dropout={dropout} does not apply to {config.model.name}; leave it unset")
    layout = resolve_layout(config, world_size)
    check_split(shape, layout)
    _check_features(config, layout)
    if layout.pp > 1:
        _check_pipeline(config, layout, shape)
    if "float8" in config.model.converters:
        _check_float8(config, layout, shape)
    if gpu or config.job.device == "cuda":
        check_gpu_kernels(config, shape)
    elif config.job.device == "cpu":
        check_cpu_kernels(config)
    else:
        _check_masked_kernel_has_a_mask(config, shape)
    return layout


def mixture_entries(config: JobConfig) -> list[tuple[Fraction, str]]:
    """Returns the weight and the source of each entry of `training.mixture`, or raises `ConfigError`."""
    if config.training.mixture and config.training.dataset_path:
        raise ConfigError("training.mixture and training.dataset_path are both set; move the path into the mixture")
    entries = []
    for entry in config.training.mixture:
        parts = re.fullmatch(r"\s*(\d*\.?\d+)\s*:\s*(\S.*?)\s*", entry)
        if not parts or not Fraction(parts[1]):
            raise ConfigError(
                f'training.mixture entry {entry!r} should be WEIGHT:SOURCE with a weight above 0, as "3:c4"'
            )
        entries.append((Fraction(parts[1]), parts[2]))
    return entries


def _check_mixtures(config: JobConfig) -> None:
    mixture_entries(config)
    for phase in config.training.phases:
        with naming_phase(phase):
            mixture_entries(in_phase(config, phase))


def _check_target(config: JobConfig) -> None:
    """As in torchtitan, `enable = false` turns a whole section off. But a job that only forgot the key is refused."""
    validation = config.validation
    if validation.target_loss is not None and "enable" not in validation.model_fields_set:
        raise ConfigError(
            f"validation.target_loss={validation.target_loss:g} needs validation.enable=true; add that, or remove the "
            "target"
        )


def check_conversation_keys(config: JobConfig) -> None:
    training = config.training
    for key in ("chat_template", "prompt_column", "answer_column"):
        if getattr(training, key) and not config.is_chat:
            raise ConfigError(
                f'training.{key} is for conversations, and this job reads text; set training.dataset_format="chat", '
                "or remove the key"
            )
    if bool(training.prompt_column) != bool(training.answer_column):
        raise ConfigError("training.prompt_column and training.answer_column go together; set both, or neither")
    if training.prompt_column and training.text_column:
        raise ConfigError("training.text_column and training.prompt_column both say where the turns are; keep one")


def needs_mask(config: JobConfig, shape: DecoderShape) -> bool:
    """Whether attention needs more than a plain causal kernel: for document masking, a sliding window or sinks."""
    return config.masks_documents or shape.attention_sinks or shape.window_within(config.training.seq_len) > 0


def check_cpu_kernels(config: JobConfig) -> None:
    if (backend := config.training.attention_backend) not in ("auto", "flash", "math"):
        raise ConfigError(f'training.attention_backend="{backend}" needs a GPU; use "auto", "flash" or "math"')


def check_gpu_kernels(config: JobConfig, shape: DecoderShape) -> None:
    backend, masked = config.training.attention_backend, needs_mask(config, shape)
    if masked and backend not in ("auto", "flex", "varlen"):
        if shape.attention_sinks:
            key = f"{shape.family}'s attention with sinks"
        elif config.is_chat:
            key = 'training.dataset_format="chat"'
        else:
            key = "model.document_masking" if config.model.document_masking else "model.sliding_window"
        raise ConfigError(
            f"on a GPU {key} runs on FlexAttention or variable-length attention, not on "
            f'training.attention_backend="{backend}"; use "auto", "flex" or "varlen"'
        )
    _check_masked_kernel_has_a_mask(config, shape)
    for key, size in (("dim", shape.dim), ("ffn_dim", shape.ffn_dim)):
        if shape.n_experts and size % 8:  # a row's size must be a multiple of 16 bytes
            raise ConfigError(
                f"model.{key}={size} does not fit the experts' grouped matmuls on a GPU; use a multiple of 8"
            )


def _check_masked_kernel_has_a_mask(config: JobConfig, shape: DecoderShape) -> None:
    backend = config.training.attention_backend
    if backend in ("flex", "varlen") and not needs_mask(config, shape):
        raise ConfigError(
            f'training.attention_backend="{backend}" is for conversations, document masking and sliding windows, and '
            'this job has none of them; use "auto"'
        )


def fsdp_tuning_keys(settings: Parallelism) -> list[str]:
    """Returns the keys in use that tune FSDP's communication."""
    used = {
        "fsdp_separate_reduce_scatter_group": settings.fsdp_separate_reduce_scatter_group,
        "fsdp_reduce_scatter_buffers": settings.fsdp_reduce_scatter_buffers > 1,
        "enable_fsdp_symm_mem": settings.enable_fsdp_symm_mem,
    }
    return [f"parallelism.{key}" for key, on in used.items() if on]


def _check_experts(config: JobConfig, shape: Shape) -> None:
    if has_experts(shape):
        if config.activation_checkpoint.mode == "memory_budget":
            raise ConfigError(
                'activation_checkpoint.mode="memory_budget" could send a token to other experts in the backward pass '
                'than in the forward pass; for a MoE model use "selective" or "full"'
            )
        return
    degree = config.parallelism.expert_parallel_degree
    for setting, asked in (
        (f"parallelism.expert_parallel_degree={degree}", degree > 1),
        ("debug.moe_force_load_balance=true", config.debug.moe_force_load_balance),
    ):
        if asked:
            raise ConfigError(
                f"{setting} is for titan's MoE models, not for this {shape.family} model; remove it, "
                'or use a model such as model.name="qwen3" with model.flavor="debugmodel_moe"'
            )


def _check_lora(config: JobConfig, shape: Shape, gpu: bool) -> None:
    lora, given = resolve_lora(config.lora, shape), config.lora.model_fields_set
    needs_rank = sorted(given & {"alpha", "dropout", "targets"})
    if needs_rank and "rank" not in given and not (lora or config.lora.initial_load_path):
        raise ConfigError(
            f"lora.{needs_rank[0]} needs lora.rank, or all weights would be trained; set a rank such as 16, or 0 for "
            "full training"
        )
    if lora is None or not isinstance(shape, DecoderShape):
        return
    if "float8" in config.model.converters:
        raise ConfigError(f"lora.rank={lora.rank} does not work with model.converters=float8; turn one of them off")
    if config.model.moe_bias_update_rate:
        raise ConfigError(
            f"model.moe_bias_update_rate={config.model.moe_bias_update_rate} would change the routers' balancing bias, "
            "which LoRA keeps frozen; leave it unset"
        )
    if not (of_experts := [one.matrix for one in lora.adapters(shape) if one.matrix.experts]):
        return
    if lora.dropout:
        raise ConfigError(
            f"lora.targets matches {of_experts[0].peft_name}, and as in PEFT the routed experts' adapters cannot have "
            f"lora.dropout={lora.dropout}; set that to 0, or leave the routed experts out"
        )
    if gpu and lora.rank % 8:
        raise ConfigError(
            f"lora.rank={lora.rank} does not fit the experts' grouped matmuls on a GPU; use a multiple of 8, or leave "
            "the routed experts out of lora.targets"
        )


def _check_features(config: JobConfig, layout: Layout) -> None:
    inductor = config.compile.covers("model") and config.compile.backend == "inductor"
    needs_inductor = 'needs compile.enable=true with "model" in compile.components and the inductor backend'
    if (config.training.dtype, config.training.mixed_precision_param) == ("bfloat16", "float32"):
        raise ConfigError(
            'training.mixed_precision_param="float32" would compute in more precision than training.dtype="bfloat16" '
            "keeps; set both to one type"
        )
    if config.compile.enable and not config.compile.components:
        raise ConfigError('compile.enable=true with no compile.components compiles nothing; name "model" or "loss"')
    if config.activation_checkpoint.mode == "memory_budget" and not inductor:
        raise ConfigError(
            f'activation_checkpoint.mode="memory_budget" {needs_inductor}; turn that on or use another mode'
        )
    if config.activation_checkpoint.mode == "memory_budget" and config.activation_checkpoint.skip_last_layers:
        raise ConfigError(
            'activation_checkpoint.mode="memory_budget" has one budget for all layers, so it cannot skip any; set '
            "activation_checkpoint.skip_last_layers=0"
        )
    if config.parallelism.enable_async_tensor_parallel:
        key = "parallelism.enable_async_tensor_parallel"
        if layout.tp == 1:
            raise ConfigError(f"{key} needs parallelism.tensor_parallel_degree above 1; raise it or turn this off")
        if not inductor:
            raise ConfigError(f"{key} {needs_inductor}; turn that on or this off")
    for key in fsdp_tuning_keys(config.parallelism):
        if layout.dp_shard * layout.cp == 1:
            raise ConfigError(f"{key} acts on sharded weights, and this job has one shard; unset it")
    if config.parallelism.enable_fsdp_symm_mem and config.parallelism.enable_async_tensor_parallel:
        raise ConfigError(
            "parallelism.enable_fsdp_symm_mem and parallelism.enable_async_tensor_parallel need different backends of "
            "symmetric memory, and a process has one; turn one of them off"
        )
    profiling = config.profiling
    if profiling.enable_profiling and profiling.profiler_warmup + profiling.profiler_active > profiling.profile_freq:
        raise ConfigError(
            f"profiling.profiler_warmup={profiling.profiler_warmup} and profiler_active={profiling.profiler_active} "
            f"steps do not fit into profile_freq={profiling.profile_freq}; raise that or lower them"
        )
    if config.training.on_spike == "rollback" and not config.checkpoint.enable and config.comm.mode == "default":
        raise ConfigError(
            'training.on_spike="rollback" needs checkpoints to go back to; set checkpoint.enable=true, or use "skip"'
        )
    if config.training.epochs is None:  # with epochs, the number of steps is known only after the data is read
        check_length(config)
    _check_simulation(config, layout)


def check_length(config: JobConfig) -> None:
    warmup, total, training = config.metrics.warmup_steps, config.lr_scheduler.total_steps, config.training
    length = f"training.steps={training.steps}"
    if training.epochs is not None:
        length = f"the {training.steps} steps of training.epochs={training.epochs:g}"
    if warmup is not None and warmup >= training.steps:
        raise ConfigError(f"metrics.warmup_steps={warmup} leaves none of {length} to measure; lower it, or run longer")
    if total is not None and total < training.steps:
        raise ConfigError(f"lr_scheduler.total_steps={total} ends before {length}; raise it or leave it unset")
    if training.phases and (last := training.phases[-1].from_step) > (total or training.steps):
        end = f"lr_scheduler.total_steps={total}" if total else length
        raise ConfigError(
            f"training.phases has from_step={last}, which is past {end}; lower it, or remove that phase. For a run "
            "that stops early, give the full length in lr_scheduler.total_steps"
        )


def _check_simulation(config: JobConfig, layout: Layout) -> None:
    mode, rank = config.comm.mode, config.comm.simulated_rank
    if mode == "default" and rank:
        raise ConfigError(
            f'comm.simulated_rank={rank} is for a dry run; set comm.mode="fake_tensors" or "fake_backend", or remove it'
        )
    if rank >= layout.world_size:
        raise ConfigError(f"comm.simulated_rank={rank} is not among the job's {layout.world_size} ranks; count from 0")
    if mode != "default" and config.checkpoint.enable:
        raise ConfigError(
            f'comm.mode="{mode}" exchanges no data, so it cannot save checkpoints; set checkpoint.enable=false'
        )
    for key in ("enable_fsdp_symm_mem", "enable_async_tensor_parallel"):
        if mode != "default" and getattr(config.parallelism, key):
            raise ConfigError(f'comm.mode="{mode}" has no peers to share memory with; set parallelism.{key}=false')
    for key, asked in (
        (f"model.name={config.model.name!r}", config.model.name not in FLAVORS),
        ("model.document_masking=true", config.model.document_masking),
        ('training.dataset_format="chat"', config.is_chat),
        ("training.enable_cpu_offload=true", config.training.enable_cpu_offload),
        ('training.attention_backend="math"', config.training.attention_backend == "math"),
    ):
        if mode == "fake_tensors" and asked:
            raise ConfigError(
                f'comm.mode="fake_tensors" cannot simulate {key}; change that, or use "fake_backend" on one GPU'
            )


def _check_pipeline(config: JobConfig, layout: Layout, shape: DecoderShape) -> None:
    microbatch_count(config.parallelism, layout)
    split_stages(shape, config.parallelism, layout)
    runs_whole = config.compile.covers("model") or config.activation_checkpoint.mode != "none"
    if runs_whole and splits_backward(config.parallelism, layout):
        raise ConfigError(
            "the InterleavedZeroBubble schedule splits each backward pass in two, and a compiled or checkpointed "
            'block would run its whole backward pass in both halves; set activation_checkpoint.mode="none" and '
            'compile.components=["loss"], or use Interleaved1F1B'
        )


def _check_float8(config: JobConfig, layout: Layout, shape: DecoderShape) -> None:
    float8, prefix = config.quantize.linear.float8, "quantize.linear.float8"
    if float8.enable_fsdp_float8_all_gather and float8.recipe_name != "tensorwise":
        raise ConfigError(
            f"{prefix}.enable_fsdp_float8_all_gather needs one scale per weight, which recipe_name="
            f'"{float8.recipe_name}" lacks; use "tensorwise" or turn it off'
        )
    if float8.precompute_float8_dynamic_scale_for_fsdp and not float8.enable_fsdp_float8_all_gather:
        raise ConfigError(
            f"{prefix}.precompute_float8_dynamic_scale_for_fsdp needs enable_fsdp_float8_all_gather; turn on both"
        )
    if float8.precompute_float8_dynamic_scale_for_fsdp and config.training.enable_cpu_offload:
        raise ConfigError(
            f"{prefix}.precompute_float8_dynamic_scale_for_fsdp needs the weights on the GPU; turn it off, or turn off "
            "training.enable_cpu_offload"
        )
    rows = config.parallelism.pipeline_parallel_microbatch_size if layout.pp > 1 else layout.local_batch_size
    # Tensor parallelism does not split the latents' projections or the shared experts, but their tokens.
    slices = layout.cp * (layout.tp if shape.is_latent or shape.n_shared_experts else 1)
    if not float8.emulate and rows * layout.seq_len // slices % 16:
        raise ConfigError(
            f"float8 matmuls need a multiple of 16 tokens at once; make training.seq_len a multiple of {16 * slices}"
        )
