"""Turns a job's config into choices about its data: the sources, how they are read, the holdout and the tokenizer."""

import logging
from dataclasses import replace
from fractions import Fraction

from titan.data.records.id_rows import id_column
from titan.data.records.read import ReadOptions
from titan.data.sampler.holdout import Holdout
from titan.data.sources.resolve import (
    TOKEN_FORMATS,
    Source,
    Split,
    configured_sources,
    format_of,
    named_source,
    origin_of,
)
from titan.data.store.manifest import TOKENIZER_FOLDER, read_manifest
from titan.data.tokenizers.files import named_tokenizer
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.data.tokenizers.words import word_tokenizer
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.families import WORD_SHAPES

log = logging.getLogger(__name__)


def configured_read_options(config: JobConfig, split: Split) -> ReadOptions:
    """Returns how the data of `split` is read. A validation key that is not set takes the value of the training key."""
    origin, training = origin_of(config, split), config.training
    section = config.validation if origin == "validation" else training
    return ReadOptions(
        split=origin,
        column=section.text_column or training.text_column,
        unit=training.text_unit,
        token_dtype=section.token_dtype or training.token_dtype,
        prompt_column=training.prompt_column,
        answer_column=training.answer_column,
        split_by_name=training.split_by_name,
    )


def configured_holdout(config: JobConfig, split: Split) -> Holdout | None:
    """Returns the side of `validation.holdout` that `split` reads, or None if the holdout does not concern it."""
    if config.validation.holdout and origin_of(config, split) == "train":
        return Holdout(config.validation.holdout, is_validation=split == "validation")
    return None


def inspected_sources(config: JobConfig, split: Split) -> list[tuple[Fraction, Source]]:
    """Returns the configured sources after a look inside their files: a table of ids gets the kind "tokens"."""
    sources = configured_sources(config, split)
    if config.is_chat:  # Conversations are always read from their turns, even if there are ids beside them.
        return sources
    column = configured_read_options(config, split).column
    inspected = []
    for weight, source in sources:
        holds_ids = source.kind == "text" and id_column(source.files, column)
        inspected.append((weight, replace(source, kind="tokens") if holds_ids else source))
    return inspected


def report_unused_settings(config: JobConfig, split: Split, sources: list[Source]) -> None:
    """Warns about data settings that have no effect on these sources."""
    section = "training" if split == "train" else split
    if getattr(config, section).token_dtype and not any(map(is_token_files, sources)):
        log.warning("%s.token_dtype does not apply to the %s data, which has no token files", section, section)
    for key in ("add_bos", "add_eos"):
        if not getattr(config.training, key) and _are_all_ids(sources):
            log.warning("training.%s does not apply to the %s data, whose ids are read as they are", key, section)


def is_token_files(source: Source) -> bool:
    """Whether the source is binary files of token ids, and not a table of them."""
    return source.kind == "tokens" and format_of(source.files[0]) in TOKEN_FORMATS


def _are_all_ids(sources: list[Source]) -> bool:
    return all(source.kind in ("tokens", "synthetic") for source in sources)


def choose_tokenizer(config: JobConfig, vocab_size: int, sources: list[Source]) -> Tokenizer | None:
    """Returns the job's tokenizer, or None if the data needs none.

    It adds BOS and EOS to a document only if both the config and all prepared training data do.
    """
    tokenizer = _find_tokenizer(config, vocab_size, sources)
    if tokenizer and not config.is_chat:
        training = [source for _, source in configured_sources(config, "train")]
        manifests = [read_manifest(source.files[0]) for source in training if source.kind == "prepared"]
        tokenizer.adds_bos = config.training.add_bos and all(manifest.adds_bos for manifest in manifests)
        tokenizer.adds_eos = config.training.add_eos and all(manifest.adds_eos for manifest in manifests)
    return tokenizer


def _find_tokenizer(config: JobConfig, vocab_size: int, sources: list[Source]) -> Tokenizer | None:
    """Tries, in order: the named tokenizer, that of prepared training data, the builtin one or a word vocabulary."""
    if {source.kind for source in sources} == {"synthetic"}:
        return None
    if named := named_tokenizer(config):
        return load_tokenizer(named, vocab_size)
    training = [source for _, source in inspected_sources(config, "train")]
    for source in training:
        if source.kind == "prepared":
            manifest = read_manifest(source.files[0])
            tokenizer = load_tokenizer(source.files[0].resolve() / TOKENIZER_FOLDER)
            tokenizer.name = manifest.tokenizer_name
            return tokenizer
    if _are_all_ids(training + sources):
        return None
    for source in training + sources:
        if source.kind == "tokens":
            raise ConfigError(
                f"{source.name} holds ids from an unknown tokenizer, and the run's other data has to match them; "
                "set model.tokenizer_path, or use token files for training and validation alike"
            )
    if config.model.name not in WORD_SHAPES:
        return load_tokenizer("builtin", vocab_size)
    texts = [source for source in training if source.kind != "synthetic"] or [named_source("builtin")]
    return word_tokenizer(texts, configured_read_options(config, "train"), vocab_size)
