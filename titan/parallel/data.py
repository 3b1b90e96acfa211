"""FSDP2, which also gives HSDP, DDP (one shard a replica), mixed precision and CPU offload."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from titan.parallel.gloo import DirectAllGather, DirectReduceScatter
from titan.parallel.mesh import Mesh
from titan.spec.config import Parallelism, Training
from titan.spec.layout import keeps_weights


def shard_weights(
    part: nn.Module,
    units: Sequence[nn.Module],
    forward_only: Sequence[nn.Module],
    settings: Parallelism,
    training: Training,
    mesh: Mesh,
    dtype: torch.dtype,
) -> None:
    """Each of `units`, in forward order, is gathered by itself; what remains of `part` stays gathered."""
    reduce_dtype = getattr(torch, training.mixed_precision_reduce)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False)
    offload = CPUOffloadPolicy() if training.enable_cpu_offload else OffloadPolicy()
    policy = settings.fsdp_reshard_after_forward
    kept = keeps_weights(settings, training, mesh.layout)
    for unit in (*units, part):
        # The backward pass starts where the forward pass ends, and would gather those weights again at once.
        reshard = policy == "always" or not (kept or unit is part or unit in units[-1:])
        fully_shard(unit, mesh=mesh.fsdp, reshard_after_forward=reshard, mp_policy=precision, offload_policy=offload)
        assert isinstance(unit, FSDPModule)
        unit.set_unshard_in_backward(unit not in forward_only)
        if gradient_divisor(mesh) == 1 and mesh.fsdp.size() > 1:
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(True)
        if settings.enable_fsdp_symm_mem:
            unit.set_symm_mem_for_comm()
        if mesh.world.device.type == "cpu" and not mesh.world.simulated:
            unit.set_custom_all_gather(DirectAllGather())
            unit.set_custom_reduce_scatter(DirectReduceScatter())
    _overlap_reductions(part, settings)


def _overlap_reductions(part: nn.Module, settings: Parallelism) -> None:
    assert isinstance(part, FSDPModule)
    if settings.fsdp_separate_reduce_scatter_group:
        part.set_separate_reduce_scatter_group()
    if settings.fsdp_reduce_scatter_buffers > 1:
        part.set_reduce_scatter_max_input_buffers(settings.fsdp_reduce_scatter_buffers)


def gradient_divisor(mesh: Mesh) -> int:
    """What FSDP divides the ranks' summed gradients by.

    NCCL's zero-copy kernels only sum. But with a single shard, FSDP would spend a pass on dividing by one.
    """
    return 1 if mesh.layout.dp_shard * mesh.layout.cp > 1 else mesh.fsdp.size()


class Accumulation(NamedTuple):
    """What stays whole between the local batches of a step."""

    keeps_weights: bool
    keeps_gradients: bool

    def prepare(self, part: nn.Module, last: bool) -> None:
        """Puts off whatever communication can wait for the step's last local batch."""
        if isinstance(part, FSDPModule):
            part.set_is_last_backward(last)
            part.set_reshard_after_backward(last or not self.keeps_weights)
            part.set_requires_gradient_sync(last or not self.keeps_gradients)
            part.set_requires_all_reduce(last)


def reshard_all(part: nn.Module) -> None:
    """After a forward pass with no backward pass, so that the next step does not compute with stale weights."""
    for module in part.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
