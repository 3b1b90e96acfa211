"""The word models as a workload. Each is one stage, and only data parallelism splits it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from titan.data.corpus import Corpus
from titan.kernels import onednn
from titan.models.word import WordModel, initial_std
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.pipeline import Stage
from titan.spec.shapes import WordShape


@dataclass(frozen=True)
class WordWorkload:
    config: JobConfig
    shape: WordShape
    matmul_backend: str = "blas"  # of the head, which is most of the work

    @property
    def name(self) -> str:
        return self.shape.name

    @property
    def attention_backend(self) -> str | None:
        """The stock layer leaves the kernel to `scaled_dot_product_attention`."""
        return None if self.shape.recurrent else "sdpa"

    @property
    def stages(self) -> list[Stage]:
        return [Stage(0, 1, range(self.shape.n_layers))]

    @property
    def width(self) -> int:
        return self.shape.dim

    def build(self, stage: Stage | None) -> WordModel:
        model = WordModel(self.shape, self.config.training.loss_chunks)
        if self.matmul_backend == "onednn":
            model.output.mm = onednn.mm
        return model

    def split(self, part: WordModel, mesh: Mesh) -> dict[str, int]:
        return {}

    def blocks(self, part: WordModel) -> dict[int, nn.Module]:
        return dict(enumerate(part.layers))

    def gather_units(self, part: WordModel) -> list[nn.Module]:
        if self.shape.tie_embeddings:  # both ends use the one weight, so it stays gathered with the root
            return list(part.layers)
        return [part.tok_embeddings, *part.layers, part.output]

    def forward_only_units(self, part: WordModel) -> list[nn.Module]:
        return [part.tok_embeddings] if part.output.is_plain else [part.tok_embeddings, part.output]

    def compile_loss(self, part: WordModel, compiler: Callable[[Any], Any]) -> None:
        part.output.compile_kernels(compiler)

    def prepare(self, part: Any, mesh: Mesh) -> None:
        part.set_positions(mesh.positions, mesh.world.device)
        # With one seed for all, every rank would drop the same units.
        torch.manual_seed(int(np.random.SeedSequence([self.config.debug.seed, mesh.dp_rank]).generate_state(1)[0]))

    def initial_std(self, name: str) -> float | None:
        return initial_std(self.shape, name)


def fit_word_vocabulary(shape: WordShape, config: JobConfig, corpora: Sequence[Corpus]) -> WordShape:
    """A new model is as large as the vocabulary. Bare token ids have none, so they can only make it grow."""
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
