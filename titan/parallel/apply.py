"""Applies parallelism to a model, in the one order that works.

The order is: tensor, context and expert parallelism; float8; activation checkpointing; torch.compile; FSDP. All of it
happens on the meta device, so no rank ever allocates the whole model.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from titan.parallel import float8
from titan.parallel.activation_checkpoint import Region, apply_activation_checkpointing
from titan.parallel.async_tp import AsyncTP
from titan.parallel.compile import allow_graphs_for, allowing_breaks, compiler
from titan.parallel.fsdp import Accumulation, apply_fsdp
from titan.parallel.mesh import Mesh
from titan.parallel.model import ParallelModel
from titan.parallel.pipeline import Pipeline
from titan.parallel.shards import Shard
from titan.spec.config import JobConfig
from titan.spec.float8 import transposes_once
from titan.spec.layout import keeps_gradients, keeps_weights, needs_fsdp
from titan.spec.pipeline import Stage


class Parallelizable(Protocol):
    """What `parallelize` needs to know about a model. A `part` is one pipeline stage, as `build` returns it."""

    shape: Any  # a pipeline reads its `dim`, the width of the hidden states
    is_custom: bool = False  # a user's model, which may leave parameters unused or cause graph breaks
    takes_batch_info: bool = False  # whether `forward` has an argument `info`, for a `BatchInfo`

    @property
    def stages(self) -> list[Stage]: ...

    @property
    def kinds_of_region(self) -> int:
        """How many of the `regions` need a compiled graph of their own."""
        return 1

    def build(self, stage: Stage | None) -> nn.Module:
        """Builds one stage, or the whole model if `stage` is None."""

    def split(self, part: Any, mesh: Mesh) -> dict[str, int]:
        """Applies tensor, context and expert parallelism. Returns the dimension along which each parameter was cut."""

    def blocks(self, part: Any) -> dict[int, nn.Module]:
        """Returns the repeated layers, by their index in the whole model."""

    def regions(self, block: nn.Module) -> list[Region]:
        """Returns the methods of a block that are checkpointed and compiled, each by itself."""

    def experts(self, part: Any) -> dict[nn.Module, nn.Module]:
        """Returns the experts' module of each MoE block. The block calls it last."""

    def configure_experts(self, part: Any, cache_casts: bool, compiler: Callable[..., Any] | None) -> None:
        """Applies activation checkpointing and compilation to the experts. `compiler` takes inductor's options."""

    def stacked_matrices(self, name: str) -> int:
        """Returns how many matrices are stacked in a parameter of experts, and 0 for any other parameter."""

    def fused_rows(self, name: str) -> tuple[int, ...]:
        """Returns the heights of the matrices that take turns in a parameter's rows, or nothing if it is one matrix."""

    def fsdp_units(self, part: Any) -> list[nn.Module]:
        """Returns the modules that FSDP gathers one at a time, in forward order."""

    def forward_only_units(self, part: Any) -> list[nn.Module]:
        """Returns the FSDP units whose backward pass does not read their weights."""

    def compile_loss(self, part: Any, compiler: Callable[[Any], Any]) -> bool:
        """Compiles the loss, and returns whether the model has one that titan can compile."""


def parallelize(workload: Parallelizable, config: JobConfig, mesh: Mesh, dtype: torch.dtype) -> ParallelModel:
    """Returns this rank's share of the model, with its weights still on the meta device."""
    layout, parallelism, float8_settings = mesh.layout, config.parallelism, config.quantize.linear.float8
    use_float8 = "float8" in config.model.converters
    all_stages = _build_stages(workload, config, dtype)
    full_shapes = {name: p.shape for part in all_stages for name, p in part.named_parameters()}
    stages_holding = Counter(name for part in all_stages for name, _ in part.named_parameters())
    n_layers = sum(len(workload.blocks(part)) for part in all_stages)
    is_moe = any(workload.experts(part) for part in all_stages)
    own_stages = slice(mesh.pp_rank, None, layout.pp)
    parts = all_stages[own_stages]

    accumulation = _plan_accumulation(workload, config, mesh, dtype, is_moe)
    mixed_precision = dtype != getattr(torch, config.training.dtype)
    async_tp = AsyncTP(mesh.tp) if parallelism.enable_async_tensor_parallel else None
    make_compiler = partial(compiler, config.compile) if config.compile.covers("model") else None
    if make_compiler:
        allow_graphs_for(workload.kinds_of_region)
    graph_breaks: set[str] = set()
    tp_dims: dict[str, int] = {}
    float8_layers, loss_is_compiled = 0, False
    for part in parts:
        tp_dims |= workload.split(part, mesh)
        if use_float8:
            float8_layers += float8.convert_to_float8(part, float8_settings)
        if transposes_once(config, layout, accumulation.keeps_weights):
            from titan.parallel.float8_weights import transpose_once  # it needs torchao

            transpose_once(workload.blocks(part).values(), make_compiler and make_compiler())
        regions = [(index, one) for index, block in workload.blocks(part).items() for one in workload.regions(block)]
        apply_activation_checkpointing(
            regions, n_layers, config.activation_checkpoint, workload.is_custom, config.lora.rank
        )
        if is_moe:
            workload.configure_experts(part, accumulation.keeps_weights, make_compiler)
        if config.compile.covers("model"):
            compile_block = _block_compiler(workload, config, mesh, async_tp, graph_breaks)
            for _, region in regions:
                region.wrap(compile_block)
        if config.compile.covers("loss"):
            loss_is_compiled |= workload.compile_loss(part, compiler(config.compile))
        if needs_fsdp(config, layout, mixed_precision=mixed_precision, experts=is_moe):
            units, forward_only = workload.fsdp_units(part), workload.forward_only_units(part)
            apply_fsdp(part, units, forward_only, workload.experts(part), config, mesh, dtype, accumulation)
            if workload.is_custom and hasattr(part, "set_reduce_scatter_unused_params"):  # from torch 2.13
                part.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    if use_float8 and not (mesh.world.simulated and layout.pp > 1):  # a simulated rank cannot ask the other stages
        float8.require_layers(mesh.world.max(float8_layers))

    stage_group = mesh.stage_group() if config.optimizer.name == "Muon" else None
    pipeline = None
    if layout.pp > 1:
        pipeline = Pipeline(parts, workload.stages[own_stages], mesh, parallelism, workload.shape.dim, dtype)

    def shard_of(name: str, part: nn.Module) -> Shard:
        stacked = workload.stacked_matrices(name)
        storage = mesh.experts.storage if stacked else mesh.storage
        placement = tp_dims.get(name), storage, stages_holding[name], stage_group
        return Shard(name, part, full_shapes[name], *placement, stacked, workload.fused_rows(name))

    is_compiled = {"model": config.compile.covers("model"), "loss": loss_is_compiled}
    precomputes_scales = use_float8 and float8_settings.precompute_float8_dynamic_scale_for_fsdp
    return ParallelModel(
        parts=parts,
        shards=[shard_of(name, part) for part in parts for name, _ in part.named_parameters()],
        mesh=mesh,
        pipeline=pipeline,
        accumulation=accumulation,
        loss_parallel=mesh.has_tensor_parallel and not parallelism.disable_loss_parallel,
        microbatch_size=parallelism.pipeline_parallel_microbatch_size if pipeline else None,
        async_tp=async_tp,
        compiled=[component for component, compiled in is_compiled.items() if compiled],
        graph_breaks=graph_breaks,
        may_leave_unused=workload.is_custom,
        takes_batch_info=workload.takes_batch_info,
        float8_layers=float8_layers,
        float8_casts=float8.ShardCasts(make_compiler and make_compiler()) if precomputes_scales else None,
    )


def _build_stages(workload: Parallelizable, config: JobConfig, dtype: torch.dtype) -> list[nn.Module]:
    """Builds every pipeline stage on the meta device, in the dtype in which the weights are stored.

    The weights that LoRA freezes are never updated, so they are stored in the compute type `dtype`.
    """
    # `Module.to(dtype)` would also cast complex tensors.
    cast = nn.Module.bfloat16 if config.training.dtype == "bfloat16" else nn.Module.float
    with torch.device("meta"):
        stages = [cast(workload.build(stage)) for stage in workload.stages]
        if "float8" in config.model.converters:
            float8.check_filters(workload.build(None), config.quantize.linear.float8)
    if config.lora.rank:
        for weight in (weight for stage in stages for weight in stage.parameters() if not weight.requires_grad):
            weight.data = weight.data.to(dtype)
    return stages


def _plan_accumulation(
    workload: Parallelizable, config: JobConfig, mesh: Mesh, dtype: torch.dtype, is_moe: bool
) -> Accumulation:
    arguments = config.parallelism, config.training, mesh.layout, is_moe
    # An unused parameter's gradient is zeros in the compute dtype, which FSDP cannot reduce with float32 sums.
    may_mix_dtypes = workload.is_custom and dtype != torch.float32
    norm_dtype = torch.float64 if config.training.mixed_precision_reduce == "float64" else torch.float32
    return Accumulation(keeps_weights(*arguments), keeps_gradients(*arguments) and not may_mix_dtypes, norm_dtype)


def _block_compiler(
    workload: Parallelizable, config: JobConfig, mesh: Mesh, async_tp: AsyncTP | None, graph_breaks: set[str]
) -> Callable[..., Any]:
    """Returns the function that compiles a block. The causes of a custom model's graph breaks go to `graph_breaks`."""
    options: dict[str, Any] = {}
    if "float8" in config.model.converters:
        options |= float8.inductor_options(config.quantize.linear.float8)
    if mesh.has_tensor_parallel:  # reordering would move matmuls out from between a collective's start and its wait
        options["reorder_for_peak_memory"] = False
    if async_tp is not None:
        options |= async_tp.inductor_options
    compile_block = compiler(config.compile, options)
    if workload.is_custom:
        return partial(allowing_breaks, compile=compile_block, reasons=graph_breaks)
    return compile_block
