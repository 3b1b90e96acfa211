"""Opens the data of one split. Start here: `open_corpus` runs the pipeline from the config to a sampler's input."""

import logging
from dataclasses import replace

import numpy as np

from titan.data import sft_corpus
from titan.data.choices import (
    choose_tokenizer,
    configured_holdout,
    configured_read_options,
    inspected_sources,
    report_unused_settings,
)
from titan.data.corpus import Corpus, mix
from titan.data.open_source import SplitSettings, open_language, open_source, open_synthetic
from titan.data.precheck import check_source_kinds, check_validation_data
from titan.data.records.hub import HubDataset, HubRecords
from titan.data.records.read import ReadOptions
from titan.data.sampler.packing import PackedConversations
from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.data.sampler.stored import StoredTokens
from titan.data.sources.resolve import Source, Split, configured_sources, is_hub_name, origin_of
from titan.data.sources.skipped_files import report_skipped_files
from titan.data.tokenizers.files import named_tokenizer
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.config import SYNTHETIC_LANGUAGE, JobConfig
from titan.spec.families import WORD_SHAPES
from titan.spec.load import in_phase
from titan.spec.model import vocabulary_follows_data
from titan.spec.phases import Phase

log = logging.getLogger(__name__)


def open_corpus(
    config: JobConfig,
    vocab_size: int,
    split: Split,
    peers: Peers = SINGLE_RANK,
    without: np.ndarray | None = None,
    phase: Phase | None = None,
) -> Corpus:
    """Opens the data of `split`, and tokenizes it first if it is not in the cache.

    All ranks may call this at once: one tokenizes while the others wait, and only rank 0 of `peers` asks the hub.
    `without` holds the hashes of documents to leave out. With a `phase`, it opens that phase's training data, with the
    tokenizer and the chat template of the run's first data.
    """
    origin = origin_of(config, split)
    weighted_sources = inspected_sources(in_phase(config, phase) if phase else config, origin)
    sources = [source for _, source in weighted_sources]
    if split == "validation":
        check_validation_data(config)
    check_source_kinds(config, origin, sources)
    if not (origin == "train" and config.training.phases):  # a setting may be meant for another phase
        report_unused_settings(config, origin, sources)

    options = configured_read_options(config, split)
    settings = SplitSettings(config, options, configured_holdout(config, split), without)
    tokenizer, datasets = peers.on_rank_zero(lambda: _open_from_hub(config, vocab_size, sources, options))
    tokenizer = tokenizer or choose_tokenizer(config, vocab_size, sources)
    templates = None
    if config.is_chat and tokenizer:
        training_sources = [source for _, source in configured_sources(config, "train")]
        deciding = training_sources if phase else training_sources + sources
        templates = peers.on_rank_zero(lambda: sft_corpus.choose_templates(config, deciding, tokenizer))

    parts = []
    for weight, source in weighted_sources:
        if settings.reports:
            report_skipped_files(source)
        if source.kind == "synthetic" and source.name == SYNTHETIC_LANGUAGE:
            part = open_language(origin)
        elif source.kind == "synthetic":
            part = open_synthetic(config, vocab_size, origin)
        else:
            part = open_source(source, settings, tokenizer, templates, datasets.get(source.name))
        if not vocabulary_follows_data(config):
            part = _with_ids_in_use(part, vocab_size)
        parts.append((weight, replace(part, name=source.name)))
    corpus = parts[0][1] if len(parts) == 1 else mix(parts, tokenizer)
    corpus = replace(corpus, masks_documents=config.masks_documents)
    if split == origin:
        return corpus
    # Validation reads the holdout of each source in order, so the weights do not apply to it.
    _warn_about_holdout(corpus, config.validation.reads_all)
    return replace(corpus, description=" + ".join(part.description for _, part in parts))


def _warn_about_holdout(corpus: Corpus, reads_all: bool) -> None:
    if reads_all and corpus.is_streamed:
        log.warning("validation reads the whole training stream for its holdout; validation.steps ends that sooner")
    elif not reads_all and corpus.parts:
        log.warning(
            "validation reads the sources' holdouts in turn, so with a limit on its length it may reach only some"
        )


def _with_ids_in_use(corpus: Corpus, vocab_size: int) -> Corpus:
    """Lowers `needed_vocab_size` to the ids that occur in the data, if the tokenizer is larger than the model.

    The tokenizers of some models add a token, such as for padding, that the weights lack and that no text contains.
    """
    if corpus.needed_vocab_size <= vocab_size or not isinstance(corpus.tokens, StoredTokens | PackedConversations):
        return corpus
    return replace(corpus, needed_vocab_size=corpus.tokens.largest_id() + 1)


def _open_from_hub(
    config: JobConfig, vocab_size: int, sources: list[Source], options: ReadOptions
) -> tuple[Tokenizer | None, dict[str, HubRecords]]:
    """Opens the tokenizer and the data sets that need requests to the hub.

    Local files are left to each rank, so that a node whose files differ is noticed.
    """
    needs_hub = is_hub_name(named_tokenizer(config) or "")
    if config.model.name in WORD_SHAPES:  # Its vocabulary is counted from the training text.
        needs_hub = needs_hub or any(source.is_remote for _, source in configured_sources(config, "train"))
    tokenizer = choose_tokenizer(config, vocab_size, sources) if needs_hub else None
    datasets: dict[str, HubRecords] = {}
    for name in dict.fromkeys(source.name for source in sources if source.is_remote):
        if config.is_chat:
            datasets[name] = HubRecords(name, options.split)
        else:
            datasets[name] = HubDataset(name, options.split, options.column)
    return tokenizer, datasets
