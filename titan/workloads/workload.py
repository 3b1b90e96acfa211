"""What the trainer asks of a model, and the one place that picks the model for a shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from titan.data.corpus import Corpus
from titan.kernels.choose import choose_attention, choose_matmul
from titan.models import decoder, word
from titan.parallel.apply import Recipe
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.shapes import Shape, WordShape
from titan.workloads.decoder import DecoderWorkload, fit_vocabulary
from titan.workloads.word import WordWorkload, fit_word_vocabulary


class Workload(Recipe, Protocol):
    @property
    def name(self) -> str: ...
    @property
    def config(self) -> JobConfig: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def attention_backend(self) -> str | None: ...
    @property
    def matmul_backend(self) -> str: ...

    def prepare(self, part: Any, mesh: Mesh) -> None:
        """Builds what the model needs beside its weights."""

    def initial_std(self, name: str) -> float | None:
        """The deviation of a parameter's normal initial values; None for one that starts at one."""


def fit_to_data(shape: Shape, config: JobConfig, corpora: Sequence[Corpus]) -> Shape:
    if isinstance(shape, WordShape):
        return fit_word_vocabulary(shape, config, corpora)
    for corpus in corpora:
        shape = fit_vocabulary(shape, config, corpus)
    return shape


def choose_workload(config: JobConfig, shape: Shape, mesh: Mesh, dtype: torch.dtype) -> Workload:
    float8, mode = bool(config.model.converters), config.activation_checkpoint.mode
    matmul = choose_matmul(config.training.matmul_backend, mesh.world.device, dtype, float8, mode)
    if isinstance(shape, WordShape):
        return WordWorkload(config, shape, matmul)
    attention = choose_attention(config, shape, mesh.layout, mesh.world, dtype)
    return DecoderWorkload(config, mesh.layout, shape, attention, matmul)


def plain_model(shape: Shape) -> tuple[decoder.Decoder | word.WordModel, Callable[[str], float | None]]:
    """The whole model on the meta device with no optimization, and its `initial_std`."""
    with torch.device("meta"):
        if isinstance(shape, WordShape):
            return word.WordModel(shape), partial(word.initial_std, shape)
        return decoder.Decoder(shape), partial(decoder.initial_std, shape)
