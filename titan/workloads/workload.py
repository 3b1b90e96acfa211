"""`Workload`: what the trainer needs to know about a model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from titan.models.latent_attention import fused_rows
from titan.models.lm_head import LMHead
from titan.models.moe import stacked_matrices
from titan.parallel.activation_checkpoint import Region
from titan.parallel.apply import Parallelizable
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.lora import Lora
from titan.spec.pipeline import Stage
from titan.spec.shapes import Shape


@dataclass
class Workload(Parallelizable):
    """The base class. Its defaults suit a built-in model with one pipeline stage and only data parallelism.

    `Parallelizable` documents the methods.
    """

    config: JobConfig
    shape: Shape
    attention_backend: str | None = None
    matmul_backend: str = "blas"
    initial_values: dict[str, Tensor] = field(default_factory=dict)  # for parameters that are not drawn at random
    block_names: tuple[str, ...] = ("layers.",)  # the prefixes of the blocks' parameter names
    saved_buffers: tuple[str, ...] = ()  # the buffers that a checkpoint holds
    code: str | None = None  # a hash of the source code of a user's model
    lora: Lora | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.config.model.name

    @property
    def stages(self) -> list[Stage]:
        return [Stage(0, 1, range(0))]

    def split(self, part: Any, mesh: Mesh) -> dict[str, int]:
        return {}

    def blocks(self, part: Any) -> dict[int, nn.Module]:
        return {int(number): block for number, block in part.layers.named_children()}

    def regions(self, block: nn.Module) -> list[Region]:
        return [Region(block)]

    def experts(self, part: Any) -> dict[nn.Module, nn.Module]:
        return {}

    def configure_experts(self, part: Any, cache_casts: bool, compiler: Callable[..., Any] | None) -> None:
        raise NotImplementedError

    def stacked_matrices(self, name: str) -> int:
        return stacked_matrices(self.shape, name)

    def fused_rows(self, name: str) -> tuple[int, ...]:
        return fused_rows(self.shape, name)

    def balance_routers(self, parts: Sequence[Any], mesh: Mesh) -> None:
        """Updates what the MoE routers learn without a gradient, from the step's routing. Every rank must call it."""

    def take_routing(self, parts: Sequence[Any]) -> Tensor | None:
        """Returns what this rank's MoE routers did since the last call. See `RoutingStatistics.take`."""
        return None

    def fsdp_units(self, part: Any) -> list[nn.Module]:
        if part.shape.tie_embeddings:  # both ends use the same weight, so it stays gathered with the root
            return list(part.layers.children())
        return [*_held(part, "tok_embeddings"), *part.layers.children(), *_held(part, "output")]

    def forward_only_units(self, part: Any) -> list[nn.Module]:
        return _held(part, "tok_embeddings") + [head for head in _held(part, "output") if not head.is_plain]

    def compile_loss(self, part: nn.Module, compiler: Callable[[Any], Any]) -> bool:
        heads = [each for each in part.modules() if isinstance(each, LMHead)]
        for head in heads:
            head.compile_kernels(compiler)
        return bool(heads) or len(self.stages) > 1  # another stage has it

    def materialize(self, part: Any, mesh: Mesh, device: torch.device | str) -> None:
        """Allocates the weights on `device`, and builds the tables that the model needs beside them."""
        part.to_empty(device=device)
        part.build_position_tables(mesh.positions, mesh.world.device)

    def initial_std(self, name: str) -> float | None:
        """Returns the standard deviation of a parameter's initial values, or None if it starts at one."""
        raise NotImplementedError


def _held(part: nn.Module, name: str) -> list[Any]:
    """Returns the child module in a list, or an empty list if this pipeline stage does not have it."""
    return [getattr(part, name)] if hasattr(part, name) else []


def seed_host_generators(seed: int, step: int) -> None:
    """Seeds `random` and `numpy.random` for a user's model, so it draws the same on all ranks and after a resume."""
    state = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)


def seed_dropout(seed: int, dp_rank: int) -> None:
    """Seeds each data-parallel rank differently. With one seed, every rank would drop the same units."""
    torch.manual_seed(int(np.random.SeedSequence([seed, dp_rank]).generate_state(1)[0]))
