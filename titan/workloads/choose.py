"""Picks the workload for a model shape, and fits the vocabulary to the data."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from titan.data.corpus import Corpus
from titan.kernels.choose import choose_attention, choose_matmul
from titan.models import decoder, word
from titan.parallel.mesh import Mesh
from titan.runtime.agreement import require_same
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.model import vocabulary_follows_data
from titan.spec.shapes import Counts, CustomShape, DecoderShape, Shape, WordShape
from titan.workloads.counting import checked_counts
from titan.workloads.custom.workload import CustomWorkload
from titan.workloads.decoder import DecoderWorkload
from titan.workloads.word import WordWorkload, fit_word_vocabulary
from titan.workloads.workload import Workload

log = logging.getLogger(__name__)


def fit_to_data(shape: Shape, config: JobConfig, corpora: Sequence[Corpus]) -> Shape:
    if isinstance(shape, WordShape):
        return fit_word_vocabulary(shape, config, corpora)
    for corpus in corpora:
        shape = fit_vocabulary(shape, config, corpus)
    return shape


def choose_workload(config: JobConfig, shape: Shape, mesh: Mesh, dtype: torch.dtype) -> Workload:
    if isinstance(shape, CustomShape):
        workload = CustomWorkload(config, shape, mesh.world.device, dtype)
        facts = {"the model's code": workload.code, "the model's initial values": workload.fingerprint()}
        remedy = "Give every node the same code, and draw from the global generators of torch, numpy or random"
        require_same(mesh.world.gather(facts), remedy)
        return workload
    float8, mode = bool(config.model.converters), config.activation_checkpoint.mode
    matmul = choose_matmul(config.training.matmul_backend, mesh.world.device, dtype, float8, mode)
    if isinstance(shape, WordShape):
        # PyTorch's own layer lets `scaled_dot_product_attention` choose the kernel.
        return WordWorkload(config, shape, None if shape.recurrent else "sdpa", matmul)
    if shape.n_active_experts == 1 and shape.moe_renormalize:
        log.warning(
            "with model.n_active_experts=1 the chosen expert's score is always one, so only the auxiliary loss trains "
            "the router; use 2 or more, unless the run is only for timing"
        )
    attention = choose_attention(config, shape, mesh.layout, mesh.world, dtype)
    return DecoderWorkload(config, shape, attention, matmul, layout=mesh.layout)


def count_model(workload: Workload) -> Counts:
    if isinstance(workload, CustomWorkload):
        return workload.counts
    shape = workload.shape
    assert not isinstance(shape, CustomShape)
    if isinstance(shape, WordShape):
        return checked_counts(shape, plain_model(shape)[0], workload.config.training.seq_len)
    # Under a sliding window, a kernel's FLOPs depend on its block size, and the experts' biases are added by a matmul
    # that is not the model's. So the formula is checked without those two.
    plain, seq_len = replace(shape, sliding_window=0, moe_bias=False), workload.config.training.seq_len
    counts = checked_counts(plain, plain_model(plain)[0], seq_len)
    counts = replace(
        counts,
        parameters=counts.parameters + shape.parameters - plain.parameters,
        idle_parameters=shape.parameters - shape.active_parameters,
        sliding_window=shape.sliding_window,
        windowed_share=shape.windowed_share,
        counted_flops=None if shape.window_within(seq_len) else counts.counted_flops,
    )
    return workload.lora.counts(shape, counts) if workload.lora else counts


def plain_model(
    shape: DecoderShape | WordShape,
) -> tuple[decoder.Decoder | word.WordModel, Callable[[str], float | None]]:
    """Returns the whole model on the meta device, with no parallelism or optimization, and its `initial_std`."""
    with torch.device("meta"):
        if isinstance(shape, WordShape):
            return word.WordModel(shape), partial(word.initial_std, shape)
        return decoder.Decoder(shape), partial(decoder.initial_std, shape)


def fit_vocabulary(shape: DecoderShape | CustomShape, config: JobConfig, corpus: Corpus) -> DecoderShape | CustomShape:
    needed = corpus.needed_vocab_size
    if needed <= shape.vocab_size:
        return shape
    if vocabulary_follows_data(config):
        log.info(f"the model's vocabulary grows from {shape.vocab_size:,} to the data's {needed:,}")
        return replace(shape, vocab_size=needed)
    raise ConfigError(
        f"{corpus.description} has token ids up to {needed - 1}, beyond the model's vocabulary of {shape.vocab_size}; "
        f"set model.vocab_size={needed}, or use the model's own tokenizer"
    )
