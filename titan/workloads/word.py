"""The word-level models as a workload. They support only data parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from titan.data.corpus import Corpus
from titan.kernels import onednn
from titan.models.word import WordModel, initial_std
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.pipeline import Stage
from titan.spec.shapes import WordShape
from titan.workloads.workload import Workload, seed_dropout


@dataclass
class WordWorkload(Workload):
    """`matmul_backend` applies only to the output projection, which is most of the work."""

    shape: WordShape

    def build(self, stage: Stage | None) -> WordModel:
        model = WordModel(self.shape, self.config.training.loss_chunks)
        if self.matmul_backend == "onednn":
            model.output.mm = onednn.mm
        return model

    def materialize(self, part: Any, mesh: Mesh, device: torch.device | str) -> None:
        super().materialize(part, mesh, device)
        seed_dropout(self.config.debug.seed, mesh.dp_rank)

    def initial_std(self, name: str) -> float | None:
        return initial_std(self.shape, name)


def fit_word_vocabulary(shape: WordShape, config: JobConfig, corpora: Sequence[Corpus]) -> WordShape:
    """Sizes a new model's vocabulary to the data's. Token ids without a tokenizer can only make it larger."""
    widest = max(corpora, key=lambda corpus: corpus.needed_vocab_size)
    needed, source = widest.needed_vocab_size, config.checkpoint.initial_load_path
    if needed > shape.vocab_size and (source or config.model.vocab_size):
        remedy = "use the vocabulary of those weights" if source else "unset model.vocab_size"
        raise ConfigError(
            f"{widest.description} has token ids up to {needed - 1}, beyond the model's vocabulary of "
            f"{shape.vocab_size}; {remedy}"
        )
    if source or (widest.tokenizer is None and needed <= shape.vocab_size):
        return shape
    return replace(shape, vocab_size=needed)
