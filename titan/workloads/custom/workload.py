"""A user's module as a workload. Like a built-in model, it is sharded on the meta device and then given its values."""

from dataclasses import replace
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from titan.models.lm_head import LMHead
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.limits import check_dropout
from titan.spec.load import changed
from titan.spec.pipeline import Stage
from titan.spec.shapes import CustomShape
from titan.workloads.custom.contract import examine
from titan.workloads.custom.importing import code_digest, explained
from titan.workloads.custom.module import adapt, assign, build_module, layers_of, replace_parameters, self_contained
from titan.workloads.workload import Workload, seed_dropout


class CustomWorkload(Workload):
    is_custom = True

    def __init__(self, config: JobConfig, shape: CustomShape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config := changed(config, {"model.vocab_size": shape.vocab_size}), shape)
        module: Any = build_module(config)
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers(remove_duplicate=False))
        self.initial_values = {name: p.detach() for name, p in parameters.items() if not p.is_meta}
        self._buffers = {name: buffer.detach().clone() for name, buffer in buffers.items()}
        self.saved_buffers = tuple(sorted(dict(module.named_buffers()).keys() & module.state_dict().keys()))
        if config.saves and (extra := [key for key in module.state_dict() if key.endswith("_extra_state")]):
            raise ConfigError(
                f"a checkpoint cannot hold {min(extra)} of {self.name}; keep that state in a buffer, or set "
                "checkpoint.enable=false"
            )
        layers = layers_of(module)
        self.block_names = tuple(f"{name}." for name, each in module.named_modules() if each in layers)
        replace_parameters(module, lambda p: torch.empty(p.shape, dtype=p.dtype, device="meta"))
        self.counts, self.has_dropout = examine(
            module, config, device, dtype, len(self.initial_values) == len(parameters)
        )
        has_head = any(isinstance(each, LMHead) for each in module.modules())
        if config.compile.enable and not (config.compile.covers("model") or has_head):
            raise ConfigError(f'the loss of {self.name} is its own to compile; add "model" to compile.components')
        if self.has_dropout:
            check_dropout(config)
        self.shape, self.code = (
            replace(shape, parameters=self.counts.parameters),
            code_digest(self.name, map(type, module.modules())),
        )
        self.module: Any = adapt(module, self.name, device.type, dtype)

    def build(self, stage: Stage | None) -> nn.Module:
        return self.module

    def blocks(self, part: nn.Module) -> dict[int, nn.Module]:
        return dict(enumerate(layers_of(part)))

    def fsdp_units(self, part: nn.Module) -> list[nn.Module]:
        return self_contained(part)

    def forward_only_units(self, part: nn.Module) -> list[nn.Module]:
        return []

    def materialize(self, part: nn.Module, mesh: Mesh, device: torch.device | str) -> None:
        if isinstance(part, FSDPModule):
            part.to_empty(device=device)
        else:
            replace_parameters(part, lambda p: torch.empty_like(p, device=device))
        self.reset_buffers(mesh.world.device)
        seed_dropout(self.config.debug.seed, mesh.dp_rank)

    def reset_buffers(self, device: torch.device, widened: bool = False) -> None:
        for name, values in self._buffers.items():
            dtype = torch.float64 if widened and values.is_floating_point() else values.dtype
            assign(self.module, name, values.to(device, dtype, copy=True))

    def initial_std(self, name: str) -> float | None:
        with explained(self.name, f"its initial_std({name!r})"):
            return None if (std := self.module.initial_std(name)) is None else float(std)

    def fingerprint(self) -> str:
        """Hashes the initial weights and buffers. Each rank builds them itself, and they must agree."""
        digest = xxhash.xxh3_64(repr([(name, p.shape) for name, p in self.module.named_parameters()]).encode())
        for values in (*self.initial_values.values(), *self._buffers.values()):
            digest.update(_bytes(values))
        return digest.hexdigest()


def _bytes(values: Tensor) -> Any:
    return values.cpu().flatten().contiguous().view(torch.uint8).numpy()
