"""Data parallelism with FSDP2, which also provides HSDP, DDP (one shard per replica), mixed precision
and CPU offload.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from titan.parallel.gloo import DirectAllGather, DirectReduceScatter
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig, Parallelism
from titan.torch_private.patches import free_reduction_buffers


class Accumulation(NamedTuple):
    """What FSDP keeps unsharded between the local batches of a step, under gradient accumulation."""

    keeps_weights: bool
    keeps_gradients: bool
    norm_dtype: torch.dtype = torch.float32  # in which the gradient norm is summed

    def prepare(self, part: nn.Module, last: bool) -> None:
        """Delays all communication that can wait until the step's last local batch."""
        if isinstance(part, FSDPModule):
            part.set_is_last_backward(last)
            part.set_reshard_after_backward(last or not self.keeps_weights)
            part.set_requires_gradient_sync(last or not self.keeps_gradients)
            part.set_requires_all_reduce(last)


def apply_fsdp(
    part: nn.Module,
    units: Sequence[nn.Module],
    forward_only: Sequence[nn.Module],
    experts: Mapping[nn.Module, nn.Module],
    config: JobConfig,
    mesh: Mesh,
    dtype: torch.dtype,
    accumulation: Accumulation,
) -> None:
    """Shards a model. Each of `units`, given in forward order, is gathered by itself; the rest stays gathered.

    `experts` maps a MoE block to its experts, which are a unit of their own on the expert mesh.
    """
    settings, training = config.parallelism, config.training
    reduce_dtype = getattr(torch, training.mixed_precision_reduce)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False)
    offload = CPUOffloadPolicy() if training.enable_cpu_offload else OffloadPolicy()
    ignored = set() if training.enable_cpu_offload else _only_copied(part, experts, config, mesh)
    expert_units = {block: one for block, one in experts.items() if not ignored.issuperset(one.parameters())}

    def shard(unit: nn.Module, on: DeviceMesh, reshard: bool) -> None:
        options = {"mp_policy": precision, "offload_policy": offload, "ignored_params": ignored or None}
        fully_shard(unit, mesh=on, reshard_after_forward=reshard, **options)  # type: ignore[call-overload]
        assert isinstance(unit, FSDPModule)
        unit.set_unshard_in_backward(unit not in forward_only)
        if gradient_divisor(mesh) != on.size():
            unit.set_gradient_divide_factor(gradient_divisor(mesh))
            unit.set_force_sum_reduction_for_comms(True)
        if settings.enable_fsdp_symm_mem:
            unit.set_symm_mem_for_comm()
        if mesh.world.device.type == "cpu" and not mesh.world.simulated:
            unit.set_custom_all_gather(DirectAllGather())
            unit.set_custom_reduce_scatter(DirectReduceScatter())

    for unit in (*units, part):
        # The backward pass starts where the forward pass ends, and would gather those weights again at once.
        needed_next = unit is part or unit in units[-1:]
        reshard = settings.fsdp_reshard_after_forward == "always" or not (accumulation.keeps_weights or needed_next)
        if unit in expert_units:
            shard(expert_units[unit], mesh.experts.fsdp, reshard)
        shard(unit, mesh.fsdp, reshard)
    if experts:
        _prefetch_explicitly([[unit, expert_units[unit]] if unit in expert_units else [unit] for unit in units])
    _overlap_reductions(part, settings)
    if units:  # when the last unit starts, the reductions of the previous local batch are long done
        units[-1].register_forward_pre_hook(lambda *_: free_reduction_buffers(cast(FSDPModule, part)))


def _only_copied(
    part: nn.Module, experts: Mapping[nn.Module, nn.Module], config: JobConfig, mesh: Mesh
) -> set[nn.Parameter]:
    """Returns the parameters that FSDP would neither gather nor reduce, but only copy. They are left out of it."""
    of_experts = {parameter for module in experts.values() for parameter in module.parameters()}
    frozen = {parameter for parameter in part.parameters() if config.lora.rank and not parameter.requires_grad}
    found: set[nn.Parameter] = set()
    if experts and mesh.experts.fsdp.size() == 1:  # no other rank has these experts; they cast their weights themselves
        found |= of_experts
    if mesh.layout.expert_shards == 1:
        found |= frozen & of_experts
    if mesh.layout.dp_shard * mesh.layout.cp == 1:
        found |= frozen - of_experts
    return found


def _prefetch_explicitly(layers: Sequence[list[Any]]) -> None:
    """FSDP's implicit prefetching needs the host to run ahead of the GPU, and one unit per block. MoE has neither."""
    for earlier, later in pairwise(layers):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[-1].set_modules_to_backward_prefetch(earlier)


def _overlap_reductions(part: nn.Module, settings: Parallelism) -> None:
    assert isinstance(part, FSDPModule)
    if settings.fsdp_separate_reduce_scatter_group:
        part.set_separate_reduce_scatter_group()
    if settings.fsdp_reduce_scatter_buffers > 1:
        part.set_reduce_scatter_max_input_buffers(settings.fsdp_reduce_scatter_buffers)


def gradient_divisor(mesh: Mesh) -> int:
    """Returns what FSDP divides the ranks' summed gradients by.

    It is 1 where gradients are sharded, because NCCL's zero-copy kernels can only sum. With a single shard it stays at
    FSDP's default, since FSDP would spend a pass over the gradients on dividing by one.
    """
    return 1 if mesh.layout.dp_shard * mesh.layout.cp > 1 else mesh.fsdp.size()


def reshard_all(part: nn.Module) -> None:
    """Call this after a forward pass with no backward pass, or the next step would compute with stale weights."""
    for module in part.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
