"""The decoder's plan for tensor parallelism (TP), context parallelism (CP) and expert parallelism (EP)."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch.distributed as dist
from torch import nn

from titan.models.attention import Attention
from titan.models.decoder import Decoder
from titan.models.feed_forward import FeedForward
from titan.models.latent_attention import LatentAttention
from titan.models.lora import LoraProjection
from titan.models.moe import MoE
from titan.models.projection import Projection
from titan.models.router import TokenSplit
from titan.parallel.collectives import AllReduceSum, Collective, all_gather
from titan.parallel.column_row_parallel import (
    AllGatherColumnParallel,
    Matmul,
    OverlappedColumnParallel,
    ReduceScatterRowParallel,
)
from titan.parallel.context_parallel import UlyssesAttention
from titan.parallel.expert_parallel import AllToAllTokenDispatcher
from titan.parallel.mesh import Mesh
from titan.parallel.shards import split_range
from titan.parallel.tensor_parallel import (
    VocabParallelEmbedding,
    keep_slice,
    merge_vocabulary_statistics,
    take_own_tokens,
)
from titan.spec.config import JobConfig
from titan.spec.exchange import ProjectionPlan, plan_projections

# Weights are [out, in]. Column-parallel layers are split by output, and row-parallel layers by input.
_COLUMN_PARALLEL, _ROW_PARALLEL = 0, 1
_LAYER_DIMS = {
    **dict.fromkeys(("wq", "wk", "wv", "bq", "bk", "bv", "wq_b", "wkv_b", "w1", "w3"), _COLUMN_PARALLEL),
    **dict.fromkeys(("wo", "w2"), _ROW_PARALLEL),
}
# One of LoRA's factors is split like its weight, and the other stays whole. Each rank computes a part of the whole
# one's gradient, and `ParallelModel` sums those.
_WHOLE_FACTOR = {_COLUMN_PARALLEL: "lora_a", _ROW_PARALLEL: "lora_b"}
_VOCABULARY_DIMS = {"tok_embeddings": 0, "output": 0}
# The projections that go through each of a module's column-parallel slots.
_COLUMN_SLOTS = {
    "column_parallel": ("wq", "wk", "wv", "w1", "w3"),
    "q_column_parallel": ("wq", "wq_b"),
    "kv_column_parallel": ("wkv_b",),
}


def apply_tensor_parallel(model: Decoder, config: JobConfig, mesh: Mesh, mm: Matmul) -> dict[str, int]:
    """Splits the weights, and returns the dimension along which each split parameter was cut.

    What is not split runs on the rank's own slice of the tokens, as norms, latents and shared experts do.
    """
    group, loss_parallel = mesh.tp, not config.parallelism.disable_loss_parallel
    dims_by_module = _LAYER_DIMS | (_VOCABULARY_DIMS if loss_parallel else {})
    _place_dropout(model, group)
    dims = {}
    for name, _ in list(model.named_parameters()):
        module_name, leaf = name.split(".")[-2:]
        dim = _COLUMN_PARALLEL if leaf == "sinks" else dims_by_module.get(module_name)
        if dim is not None and not _is_shared_expert(name) and leaf != _WHOLE_FACTOR[dim]:
            dims[name] = dim
            keep_slice(model, name, dim, group)
    for path, module in list(model.named_modules()):
        if not isinstance(module, Attention | LatentAttention | FeedForward) or _is_shared_expert(path):
            continue
        for slot, names in _COLUMN_SLOTS.items():
            if hasattr(module, slot):
                plan = plan_projections(config, mesh.layout, _sizes(module, path, names))
                setattr(module, slot, _column_parallel(plan, group, mm))
        row_plan = plan_projections(config, mesh.layout, _sizes(module, path, ("wo", "w2")))
        module.row_parallel = _row_parallel(row_plan, group)
        if isinstance(module, LatentAttention):
            module.gather_tokens = Collective(all_gather, group)

    first_row = split_range(range(model.shape.vocab_size), group.size(), group.rank()).start
    if model.stage.first and loss_parallel:
        model.tok_embeddings = VocabParallelEmbedding(model.get_parameter("tok_embeddings.weight"), first_row, group)
    elif model.stage.first:
        take_own_tokens(model.tok_embeddings, 0, group)
    if model.stage.last and loss_parallel:
        model.gather_tokens = Collective(all_gather, group)
        model.output.first_row, model.output.merge = first_row, partial(merge_vocabulary_statistics, group=group)
    elif model.stage.last:
        take_own_tokens(model.output, 1, group)
    return dims


def _place_dropout(model: Decoder, group: dist.ProcessGroup) -> None:
    """Tells each adapter's dropout which part of its input this rank will have. The weights must still be whole."""
    for path, module in model.named_modules():
        if isinstance(module, LoraProjection):
            module.dropout.token_slice = group.rank()
            if _LAYER_DIMS.get(path.rpartition(".")[2]) == _ROW_PARALLEL and not _is_shared_expert(path):
                module.dropout.first_channel = split_range(range(module.in_features), group.size(), group.rank()).start


def _is_shared_expert(name: str) -> bool:
    return "shared_experts" in name.split(".")


def _sizes(module: nn.Module, path: str, names: Collection[str]) -> dict[str, tuple[int, int]]:
    """Returns the [out, in] of those of the projections `names` that the module has, by their full names."""
    return {
        f"{path}.{name}": (child.out_features, child.in_features)
        for name, child in module.named_children()
        if isinstance(child, Projection) and name in names
    }


def _column_parallel(plan: ProjectionPlan, group: dist.ProcessGroup, mm: Matmul) -> nn.Module:
    if plan.in_float8:
        from titan.parallel.float8_tensor_parallel import Float8ColumnParallel  # it needs torchao

        return Float8ColumnParallel(group)
    return OverlappedColumnParallel(group, plan, mm) if plan.overlapped else AllGatherColumnParallel(group)


def _row_parallel(plan: ProjectionPlan, group: dist.ProcessGroup) -> nn.Module:
    if plan.in_float8:
        from titan.parallel.float8_tensor_parallel import Float8RowParallel

        return Float8RowParallel(group)
    return ReduceScatterRowParallel(group)


def apply_context_parallel(model: Decoder, group: dist.ProcessGroup) -> None:
    for module in list(model.modules()):
        if isinstance(module, Attention | LatentAttention):
            module.attend = UlyssesAttention(module.attend, group)


def apply_expert_parallel(model: Decoder, mesh: Mesh) -> dict[str, int]:
    """Gives each rank its experts, and returns the dimension along which their parameters were cut.

    Tensor parallelism never splits an expert: each tensor-parallel rank routes its own slice of the tokens.
    """
    layout = mesh.layout
    dims: dict[str, int] = {}
    if not model.shape.moe_layers:
        return dims
    group = mesh.experts.group  # all ranks make the groups together, those of a stage with only dense layers too
    for path, moe in list(model.named_modules()):
        if not isinstance(moe, MoE):
            continue
        moe.router.token_split = TokenSplit(mesh.cp_rank, layout.cp, mesh.tp_rank, layout.tp)
        moe.router.all_reduce_counts = AllReduceSum(mesh.tp, mesh.cp)
        dims |= {name: 0 for name, _ in moe.experts.named_parameters(f"{path}.experts")}
        if layout.ep > 1:
            dispatcher = partial(AllToAllTokenDispatcher, group=group, simulated=mesh.world.simulated)
            uneven_load = not moe.router.force_load_balance
            moe.experts.options = replace(moe.experts.options, dispatcher=dispatcher, uneven_load=uneven_load)
    for name in dims:
        keep_slice(model, name, 0, group)
    return dims
