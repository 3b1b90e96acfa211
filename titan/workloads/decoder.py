"""The decoder as a workload: its shape and data for a config, and how `titan.parallel` may take it apart."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from titan.data.corpus import Corpus
from titan.kernels import onednn
from titan.kernels.attention import CausalAttention
from titan.models.decoder import Decoder, initial_std
from titan.models.lm_head import LMHead
from titan.parallel.mesh import Mesh
from titan.spec.layout import Layout
from titan.spec.pipeline import Stage, split_stages
from titan.spec.shapes import DecoderShape
from titan.workloads.sharding import split_context, split_tensors
from titan.workloads.workload import Workload


@dataclass
class DecoderWorkload(Workload):
    shape: DecoderShape
    attention_backend: str
    layout: Layout = field(kw_only=True)

    @property
    def name(self) -> str:
        return f"{self.config.model.name} {self.config.model.flavor}"

    @property
    def stages(self) -> list[Stage]:
        return split_stages(self.shape, self.config.parallelism, self.layout)

    def build(self, stage: Stage | None) -> Decoder:
        model = Decoder(self.shape, stage, self.config.training.loss_chunks, self.attention_backend)
        for module in model.modules():
            if isinstance(module, nn.Linear) and self.matmul_backend == "onednn":
                module.__class__ = onednn.Linear
            elif isinstance(module, LMHead) and self.matmul_backend == "onednn":
                module.mm = onednn.mm
            elif isinstance(module, CausalAttention) and self.config.activation_checkpoint.mode == "memory_budget":
                module.repeats_kv = True  # torch 2.11 fails when it counts the FLOPs of grouped queries
        return model

    def split(self, part: Decoder, mesh: Mesh) -> dict[str, int]:
        if mesh.layout.cp > 1:
            split_context(part, mesh.cp)
        if not mesh.splits_tensors:
            return {}
        return split_tensors(part, self.config, mesh, onednn.mm if self.matmul_backend == "onednn" else torch.mm)

    def initial_std(self, name: str) -> float | None:
        return initial_std(self.shape, name)


def number_documents(tokens: Tensor, corpus: Corpus) -> Tensor:
    """[batch, seq] -> for each token, the number of its document within the row."""
    if corpus.document_start_id is not None:
        return (tokens == corpus.document_start_id).cumsum(1)
    assert corpus.document_end_id is not None
    ends = tokens.eq(corpus.document_end_id).long()
    return ends.cumsum(1) - ends
