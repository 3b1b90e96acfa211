"""The one place that picks the workload for a shape."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from titan.data.corpus import Corpus
from titan.kernels.choose import choose_attention, choose_matmul
from titan.models import decoder, word
from titan.parallel.mesh import Mesh
from titan.spec.config import JobConfig
from titan.spec.shapes import Shape, WordShape
from titan.workloads.decoder import DecoderWorkload, fit_vocabulary
from titan.workloads.word import WordWorkload, fit_word_vocabulary
from titan.workloads.workload import Workload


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
        # The stock layer leaves the kernel to `scaled_dot_product_attention`.
        return WordWorkload(config, shape, None if shape.recurrent else "sdpa", matmul)
    attention = choose_attention(config, shape, mesh.layout, mesh.world, dtype)
    return DecoderWorkload(config, shape, attention, matmul, layout=mesh.layout)


def plain_model(shape: Shape) -> tuple[decoder.Decoder | word.WordModel, Callable[[str], float | None]]:
    """The whole model on the meta device with no optimization, and its `initial_std`."""
    with torch.device("meta"):
        if isinstance(shape, WordShape):
            return word.WordModel(shape), partial(word.initial_std, shape)
        return decoder.Decoder(shape), partial(decoder.initial_std, shape)
