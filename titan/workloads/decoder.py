"""The decoder as a workload: how to build it for a config, and how `titan.parallel` may split it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from titan.kernels import onednn, swiglu
from titan.kernels.attention import CausalAttention
from titan.models.balancing_bias import bias_names, reset_biases, update_biases
from titan.models.block import DenseBlock, MoEBlock
from titan.models.decoder import Decoder, initial_std
from titan.models.lm_head import LMHead
from titan.models.lora import add_adapters, initial_stds
from titan.models.moe import Experts
from titan.models.projection import Projection
from titan.models.router import force_load_balance
from titan.parallel.activation_checkpoint import Region
from titan.parallel.mesh import Mesh
from titan.spec.exchange import expert_activations_saved
from titan.spec.layout import Layout
from titan.spec.lora import resolve_lora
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

    def __post_init__(self) -> None:
        self.saved_buffers = bias_names(self.shape)
        self.lora = resolve_lora(self.config.lora, self.shape)
        self._factor_stds = initial_stds(self.lora.adapters(self.shape)) if self.lora else {}

    @property
    def name(self) -> str:
        return f"{self.config.model.name} {self.config.model.flavor}"

    @property
    def stages(self) -> list[Stage]:
        return split_stages(self.shape, self.config.parallelism, self.layout)

    @property
    def kinds_of_region(self) -> int:
        return len(self.shape.layer_counts) + (self.shape.n_shared_experts > 0)

    def build(self, stage: Stage | None) -> Decoder:
        model = Decoder(self.shape, stage, self.config.training.loss_chunks, self.attention_backend, self.layout.cp)
        if self.lora:
            add_adapters(model, self.shape, self.lora)
            model.embeddings_need_grad = self.config.compile.covers("model") or self.layout.pp > 1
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

    def regions(self, block: nn.Module) -> list[Region]:
        if not isinstance(block, MoEBlock):
            return [Region(block)]
        before_experts, shared = Region(block, "attend_and_route", has_router=True), block.feed_forward.shared_experts
        return [before_experts] if shared is None else [before_experts, Region(shared)]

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

    def materialize(self, part: Decoder, mesh: Mesh, device: torch.device | str) -> None:
        super().materialize(part, mesh, device)
        reset_biases(part, mesh.world.device)

    def balance_routers(self, parts: Sequence[Decoder], mesh: Mesh) -> None:
        if self.lora or not self.shape.moe_bias_update_rate:  # the bias is a part of the frozen base model
            return
        # A pipeline stage with only dense layers has counted nothing, but takes part in the sum.
        size = len(self.shape.moe_layers), self.shape.n_experts
        counts = torch.zeros(size, dtype=torch.float64, device=mesh.world.device)
        for part in parts:
            if (own := part.routing_statistics.tokens_per_expert) is not None:
                counts += own
        if mesh.world.size > 1:
            dist.all_reduce(counts)
        for part in parts:
            update_biases(part, counts)

    def take_routing(self, parts: Sequence[Decoder]) -> Tensor | None:
        by_stage = [part.routing_statistics.take() for part in parts]
        totals = [total for total in by_stage if total is not None]
        return torch.stack(totals).sum(0) if totals else None

    def initial_std(self, name: str) -> float | None:
        return self._factor_stds.get(name, initial_std(self.shape, name))


def _moe_blocks(part: Decoder) -> list[MoEBlock]:
    return [block for block in part.layers.values() if isinstance(block, MoEBlock)]
