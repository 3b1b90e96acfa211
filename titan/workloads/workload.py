"""What the trainer asks of a model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from titan.parallel.apply import Recipe
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.pipeline import Stage
from titan.spec.shapes import Shape


@dataclass
class Workload(Recipe):
    """The defaults are those of a model in one stage, which only data parallelism splits."""

    config: JobConfig
    shape: Shape
    attention_backend: str | None = None
    matmul_backend: str = "blas"
    initial_values: dict[str, Tensor] = field(default_factory=dict)  # of the parameters that are not drawn
    block_names: tuple[str, ...] = ("layers.",)  # how the names of the blocks' parameters begin
    saved_buffers: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.config.model.name

    @property
    def stages(self) -> list[Stage]:
        return [Stage(0, 1, range(0))]

    def split(self, part: Any, mesh: Mesh) -> dict[str, int]:
        return {}

    def materialize(self, part: Any, mesh: Mesh, device: torch.device | str) -> None:
        """Gives the weights memory on `device`, and builds what the model needs beside them."""
        part.to_empty(device=device)
        part.set_positions(mesh.positions, mesh.world.device)

    def initial_std(self, name: str) -> float | None:
        """The deviation of a parameter's normal initial values; None for one that starts at one."""
        raise NotImplementedError


def seed_dropout(seed: int, dp_rank: int) -> None:
    """With one seed for all, every rank would drop the same units."""
    torch.manual_seed(int(np.random.SeedSequence([seed, dp_rank]).generate_state(1)[0]))
