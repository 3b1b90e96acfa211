"""The decoder as a workload: how to build it for a config, and how `titan.parallel` may split it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from titan.kernels import onednn, swiglu
from titan.kernels.attention import CausalAttention
from titan.models.block import DenseBlock, MoEBlock
from titan.models.decoder import Decoder, initial_std
from titan.models.lm_head import LMHead
from titan.models.moe import Experts
from titan.models.projection import Projection
from titan.models.router import force_load_balance
from titan.parallel.activation_checkpoint import Region
from titan.parallel.mesh import Mesh
from titan.spec.exchange import expert_activations_saved
from titan.spec.layout import Layout
from titan.spec.pipeline import Stage, split_stages, splits_backward
from titan.spec.shapes import DecoderShape
from titan.workloads.sharding import apply_context_parallel, apply_expert_parallel, apply_tensor_parallel
from titan.workloads.workload import Workload


@dataclass
class DecoderWorkload(Workload):
    shape: DecoderShape
    attention_backend: str
    layout: Layout = field(kw_only=True)

    takes_batch_info = True

    @property
    def name(self) -> str:
        return f"{self.config.model.name} {self.config.model.flavor}"

    @property
    def stages(self) -> list[Stage]:
        return split_stages(self.shape, self.config.parallelism, self.layout)

    def build(self, stage: Stage | None) -> Decoder:
        model = Decoder(self.shape, stage, self.config.training.loss_chunks, self.attention_backend, self.layout.cp)
        force_load_balance(model, self.config.debug.moe_force_load_balance)
        use_onednn = self.matmul_backend == "onednn"
        for module in list(model.modules()):
            if isinstance(module, DenseBlock) and self.config.compile.covers("model"):
                from titan.kernels.materialize import Materialize  # importing it loads the compiler

                # Otherwise the compiler repeats the residual addition in each kernel that reads the sum.
                module.after_attention = Materialize()
            elif isinstance(module, Projection | LMHead) and use_onednn:
                module.mm = onednn.mm
            elif isinstance(module, Experts):
                module.options = replace(module.options, use_onednn=use_onednn)
            elif isinstance(module, CausalAttention) and self.config.activation_checkpoint.mode == "memory_budget":
                module.repeats_kv = True  # torch 2.11 fails when it counts the FLOPs of grouped-query attention
        return model

    def split(self, part: Decoder, mesh: Mesh) -> dict[str, int]:
        if mesh.layout.cp > 1:
            apply_context_parallel(part, mesh.cp)
        dims = apply_expert_parallel(part, mesh)
        if mesh.has_tensor_parallel:
            mm = onednn.mm if self.matmul_backend == "onednn" else torch.mm
            dims |= apply_tensor_parallel(part, self.config, mesh, mm)
        return dims

    def region(self, block: nn.Module) -> Region:
        if isinstance(block, MoEBlock):
            return Region(block, "attend_and_route", has_router=True)
        return Region(block)

    def experts(self, part: Decoder) -> dict[nn.Module, nn.Module]:
        return {block: block.feed_forward.experts for block in _moe_blocks(part)}

    def configure_experts(self, part: Decoder, cache_casts: bool, compiler: Callable[..., Any] | None) -> None:
        kernels = swiglu.RowKernels(compiler and compiler(swiglu.INDUCTOR_OPTIONS))
        for block in _moe_blocks(part):
            ac_kind = self.config.activation_checkpoint.kind_of(block.index, self.shape.n_layers)
            saves_rows, saves_gates = expert_activations_saved(ac_kind, self.layout.ep > 1)
            block.feed_forward.experts.options = replace(
                block.feed_forward.experts.options,
                kernels=kernels,
                saves_rows=saves_rows,
                saves_gates=saves_gates,
                caches_casts=cache_casts,
                defers_weight_gradients=splits_backward(self.config.parallelism, self.layout),
            )

    def take_routing(self, parts: Sequence[Decoder]) -> Tensor | None:
        by_stage = [part.routing_statistics.take() for part in parts]
        totals = [total for total in by_stage if total is not None]
        return torch.stack(totals).sum(0) if totals else None

    def initial_std(self, name: str) -> float | None:
        return initial_std(self.shape, name)


def _moe_blocks(part: Decoder) -> list[MoEBlock]:
    return [block for block in part.layers.values() if isinstance(block, MoEBlock)]
