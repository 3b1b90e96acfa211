"""The device mesh: the process groups of a parallel layout.

Tensor-parallel ranks are neighbours, and pipeline ranks are furthest apart.
"""

from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from titan.runtime.world import World
from titan.spec.layout import Layout


class ExpertMesh(NamedTuple):
    group: dist.ProcessGroup  # the expert-parallel group: each of its ranks holds different experts
    fsdp: DeviceMesh
    storage: DeviceMesh


class Mesh:
    def __init__(self, world: World, layout: Layout) -> None:
        self.world, self.layout = world, layout
        self.has_tensor_parallel = layout.tp > 1
        # Context-parallel ranks see different tokens and the same weights, so FSDP shards over them too.
        grid = torch.arange(world.size).view(layout.pp, layout.dp_replicate, layout.dp_shard * layout.cp, layout.tp)
        self.pp_rank, replica, shard, self.tp_rank = (int(at) for at in (grid == world.rank).nonzero()[0])
        self.dp_rank, self.cp_rank = divmod(replica * grid.shape[2] + shard, layout.cp)

        self.pp = self._group("pipeline", grid, 0)
        self._replicas, shards = self._group("replicas", grid, 1), self._group("fsdp", grid, 2)
        self.tp = self._group("tensor", grid, 3)
        self.cp = self._group("context", grid.view(-1, layout.cp, layout.tp), 1)
        self.pipeline_ends = self._group("pipeline_ends", grid[[0, -1]], 0) if layout.pp > 1 else None
        self.fsdp, self.storage = self._meshes(grid, self.tp, shards)

    @cached_property
    def experts(self) -> ExpertMesh:
        """The same ranks in another grid, in which expert-parallel ranks are neighbours. Every rank must access it."""
        layout = self.layout
        grid = torch.arange(self.world.size).view(layout.pp, layout.dp_replicate, layout.expert_shards, layout.ep)
        shards, group = self._group("expert_fsdp", grid, 2), self._group("expert", grid, 3)
        return ExpertMesh(group, *self._meshes(grid, group, shards))

    def _meshes(
        self, grid: torch.Tensor, cut: dist.ProcessGroup, shards: dist.ProcessGroup
    ) -> tuple[DeviceMesh, DeviceMesh]:
        """Returns FSDP's mesh, and the mesh that describes how a parameter is stored: split by `cut` first, then by
        FSDP.
        """
        stage, build = grid[self.pp_rank], partial(DeviceMesh.from_group, device_type=self.world.device.type)
        if self.layout.dp_replicate > 1:
            ranks = stage[..., cut.rank()].tolist()
            fsdp = build([self._replicas, shards], mesh=ranks, mesh_dim_names=("replicate", "shard"))
        else:
            fsdp = build(shards, mesh_dim_names=("shard",))
        ranks = stage.transpose(1, 2).tolist()
        return fsdp, build([self._replicas, cut, shards], mesh=ranks, mesh_dim_names=("replicate", "tp", "shard"))

    def stage_group(self) -> dist.ProcessGroup:
        """Returns the group of all ranks at this position in the pipeline. Every rank must call it."""
        return self._group("stage", torch.arange(self.world.size).view(self.layout.pp, -1), 1)

    def _group(self, name: str, grid: torch.Tensor, axis: int) -> dist.ProcessGroup:
        """Makes a group of each line of `grid` along `axis`, and returns this rank's."""
        lines = grid.movedim(axis, -1).reshape(-1, grid.shape[axis]).tolist()
        group = dist.new_subgroups_by_enumeration(lines, timeout=self.world.timeout, group_desc=name)[0]
        if group is not None and group.size() > 1:
            # NCCL connects on first use. Do that here, and not in the middle of a step with memory at its peak.
            dist.all_reduce(torch.zeros(1, device=self.world.device), group=group)
        return group

    @property
    def positions(self) -> range:
        """This context-parallel rank's part of every sequence."""
        length = self.layout.seq_len // self.layout.cp
        return range(self.cp_rank * length, (self.cp_rank + 1) * length)
