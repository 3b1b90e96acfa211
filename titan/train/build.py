"""Builds a `Trainer` at step 0 from a config: opens the data, parallelizes the model, and initializes its weights."""

import logging
import os

import numpy as np
import torch

from titan.data.corpus import Corpus, with_phases
from titan.data.open_split import open_corpus
from titan.data.separation import require_separate
from titan.data.sources.resolve import Split, matching_paths
from titan.optim.no_decay import check_patterns
from titan.optim.optimizer import ShardOptimizer
from titan.parallel.apply import parallelize
from titan.parallel.mesh import Mesh
from titan.parallel.model import ParallelModel
from titan.parallel.shards import initialize
from titan.runtime.agreement import require_same
from titan.runtime.dtypes import compute_dtype
from titan.runtime.world import World
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.layout import resolve_layout
from titan.spec.load import changed
from titan.spec.model import model_shape
from titan.spec.phases import Phase, naming_phase
from titan.spec.shapes import Shape
from titan.train.length import Progress, with_length
from titan.train.loaders import host_peers, train_loader, validation_loader
from titan.train.requirements import check_compiler
from titan.train.trainer import Evaluator, Trainer, trained_names
from titan.workloads.choose import choose_workload, fit_to_data
from titan.workloads.custom.causality import check_causality
from titan.workloads.custom.contract import check_loss
from titan.workloads.custom.workload import CustomWorkload
from titan.workloads.workload import Workload

log = logging.getLogger(__name__)


def build_trainer(config: JobConfig, world: World, shape: Shape | None = None, done: Progress | None = None) -> Trainer:
    """`shape` replaces the flavor's shape, as when it comes from a pretrained model."""
    seed_run(config)
    shape = shape or model_shape(config.model)
    corpus, validation = _open_splits(config, shape.vocab_size, world)
    if tokenizer := corpus.tokenizer:  # prepared data may have turned BOS or EOS off, and checkpoints must record that
        config = changed(config, {f"training.{key}": False for key in tokenizer.markers_off})
    if config.validation.holdout and config.validation.names_data:
        log.warning(
            "validation reads the data named for it, but validation.holdout still keeps its share out of training"
        )
    config, total_rows = with_length(config, corpus, resolve_layout(config, world.size), done or Progress())
    built = build_evaluator(config, world, shape, [corpus, validation] if validation else [corpus])
    model, workload = built.model, built.workload
    if isinstance(workload, CustomWorkload) and not world.simulated:
        check_loss(model, workload.config, built.dtype)
        check_causality(model, workload.config, built.dtype)
    loader = train_loader(corpus, model.mesh, config.debug.seed, total_rows)
    held_out = validation_loader(validation, model.mesh, config.validation) if validation else None
    if config.optimizer.no_decay and not (world.simulated and built.layout.pp > 1):  # it has only one stage's names
        check_patterns(config.optimizer.no_decay, trained_names(model))
    optimizer = ShardOptimizer(model.trained, config.optimizer, built.dtype, workload.block_names)
    return Trainer(
        config, world, built.layout, built.dtype, workload, model, optimizer, corpus, loader, validation, held_out
    )


def _open_splits(config: JobConfig, vocab_size: int, world: World) -> tuple[Corpus, Corpus | None]:
    """Opens the training and validation data.

    Named validation data is kept out of training even while validation is off, so that `titan validate` can use it
    later.
    """
    settings = config.validation
    if not (settings.names_data if settings.enable else _has_validation_files(config, vocab_size, world)):
        corpus = _open_training(config, vocab_size, world)
        return corpus, open_agreed(config, vocab_size, "validation", world) if settings.enable else None
    validation = open_agreed(config, vocab_size, "validation", world)
    return _open_training(config, vocab_size, world, validation), validation if settings.enable else None


def _open_training(config: JobConfig, vocab_size: int, world: World, validation: Corpus | None = None) -> Corpus:
    """Opens the data of every phase, so that a fault in a late one ends the job now and not after a week."""

    def open_phase(phase: Phase | None) -> Corpus:
        corpus = open_agreed(config, vocab_size, "train", world, validation.hashes if validation else None, phase)
        if validation:
            require_separate(corpus, validation)
        return corpus

    phases, later = config.training.phases, []
    first = open_phase(None)
    for phase in phases:
        with naming_phase(phase):
            later.append((phase.from_step, open_phase(phase)))
    return with_phases(first, later)


def _has_validation_files(config: JobConfig, vocab_size: int, world: World) -> bool:
    """Whether the named validation data can be read.

    With validation off, a job file may name data that is not there.
    """
    path = config.validation.dataset_path
    if not (path and config.trains_on_own_data and all(world.gather(bool(matching_paths(path))))):
        return False

    def can_be_read() -> bool:
        try:
            open_corpus(config, vocab_size, "validation")
        except InputError as error:
            log.warning(f"validation is off, and its data is not compared with the training data: {error}")
            return False
        return True

    return host_peers(world).on_rank_zero(can_be_read)


def seed_run(config: JobConfig) -> None:
    torch.manual_seed(config.debug.seed)
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if torch.are_deterministic_algorithms_enabled() != config.debug.deterministic:  # an earlier run may have set it
        torch.use_deterministic_algorithms(config.debug.deterministic)


def build_evaluator(config: JobConfig, world: World, shape: Shape, corpora: list[Corpus]) -> Evaluator:
    shape = fit_to_data(shape, config, corpora)
    layout = check_job(config, world.size, shape)
    dtype = compute_dtype(config.training, world.device.type)
    mesh = Mesh(world, layout)
    workload = choose_workload(config, shape, mesh, dtype)
    if workload.attention_backend == "flex":  # it is always compiled
        check_compiler("inductor", world.device.type)
    model = parallelize(workload, config, mesh, dtype)
    allocate(model, workload)
    initialize(model.shards, workload.initial_std, config.debug.seed, workload.initial_values)
    workload.initial_values.clear()
    model.weights_changed()
    return Evaluator(config, world, layout, dtype, workload, model)


def allocate(model: ParallelModel, workload: Workload) -> None:
    for part in model.parts:
        offloaded = workload.config.training.enable_cpu_offload
        workload.materialize(part, model.mesh, "cpu" if offloaded else model.mesh.world.device)


def open_agreed(
    config: JobConfig,
    vocab_size: int,
    split: Split,
    world: World,
    without: np.ndarray | None = None,
    phase: Phase | None = None,
) -> Corpus:
    """Opens one split, and checks that every rank has the same data and tokenizer."""
    corpus = open_corpus(config, vocab_size, split, host_peers(world), without, phase)
    facts = {
        "the tokenizer": corpus.tokenizer and corpus.tokenizer.fingerprint,
        f"the {split} data": corpus.fingerprint,
    }
    remedy = "Give every node the same files, and for the builtin text the same Python version"
    require_same(world.gather(facts), f"{remedy}; rank {world.rank} reads {corpus.description}")
    is_marked = corpus.is_chat or (corpus.document_start_id, corpus.document_end_id) != (None, None)
    if config.model.document_masking and not is_marked:
        raise ConfigError(
            f"model.document_masking needs a token that marks documents, and {corpus.description} has none; "
            "name the data's tokenizer in model.tokenizer_path, keep training.add_eos on, or turn masking off"
        )
    return corpus
