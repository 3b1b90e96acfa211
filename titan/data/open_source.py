"""Opens one source as a `Corpus`: text, conversations, token ids, a stream or synthetic data."""

import platform
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from titan.data import sft_corpus
from titan.data.choices import (
    is_token_files,
)
from titan.data.corpus import Corpus
from titan.data.file_hashes import content_hash
from titan.data.records.hub import HubDataset, HubRecords
from titan.data.records.read import ReadOptions
from titan.data.sampler import language
from titan.data.sampler.holdout import FilteredShards, Holdout, SelectedDocuments, without_validation_documents
from titan.data.sampler.rows import TokenSource
from titan.data.sampler.stored import StoredTokens
from titan.data.sampler.stream import Stream
from titan.data.sampler.synthetic import SyntheticConversations, SyntheticTokens
from titan.data.sft.templates import Templates
from titan.data.sources.resolve import Source, Split
from titan.data.store.data_warnings import check_lost_data, log_data_warnings
from titan.data.store.id_tables import joined_ids
from titan.data.store.manifest import TOKENIZER_FOLDER, describe_text_size
from titan.data.store.old_reader import check_old_reader
from titan.data.store.prepared import PreparedChat, PreparedText, open_prepared_chat, open_prepared_text
from titan.data.store.retokenize import first_other_ids
from titan.data.store.token_cache import pending_chat, pending_text
from titan.data.store.token_files import TokenFile, scan_token_files
from titan.data.store.token_formats import open_token_file
from titan.data.store.watch import WatchedFile
from titan.data.tokenizers.load import load_without_settings
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.runtime.build_cache import fingerprint_of
from titan.spec.config import SYNTHETIC_LANGUAGE, JobConfig
from titan.spec.errors import InputError


@dataclass(frozen=True)
class SplitSettings:
    """What all sources of one split share."""

    config: JobConfig
    options: ReadOptions
    holdout: Holdout | None
    validation_hashes: np.ndarray | None  # of the documents to leave out

    @property
    def reports(self) -> bool:
        """Whether to log warnings about a source. The training side of a holdout has logged them already."""
        return not (self.holdout and self.holdout.is_validation)


def open_language(split: Split) -> Corpus:
    description = f"{SYNTHETIC_LANGUAGE} (generated ids below {language.VOCAB_SIZE})"
    fingerprint = fingerprint_of(SYNTHETIC_LANGUAGE, language.VERSION, split)
    tokens = language.SyntheticLanguage()
    return Corpus(tokens, description, fingerprint, None, None, language.VOCAB_SIZE, is_endless=True)


def open_synthetic(config: JobConfig, vocab_size: int, split: Split) -> Corpus:
    seed = config.debug.seed
    tokens: TokenSource
    if config.is_chat:
        tokens = SyntheticConversations(vocab_size, config.training.seq_len, seed, config.packs_conversations)
        name, fingerprint = "synthetic conversations", fingerprint_of("synthetic", vocab_size, split, "chat")
    else:
        tokens = SyntheticTokens(vocab_size, seed)
        name, fingerprint = "synthetic", fingerprint_of("synthetic", vocab_size, split)
    description = f"{name} (random ids below {vocab_size:,})"
    return Corpus(tokens, description, fingerprint, None, None, vocab_size, is_endless=True, is_chat=config.is_chat)


def open_source(
    source: Source,
    settings: SplitSettings,
    tokenizer: Tokenizer | None,
    templates: Templates | None,
    dataset: HubRecords | None,
) -> Corpus:
    if source.kind == "tokens":
        return open_token_ids(source, settings.options, tokenizer)
    assert tokenizer is not None
    if templates:
        return _open_chat(source, settings, tokenizer, templates, dataset)
    if source.kind == "hub":
        return _open_stream(source, settings, tokenizer, dataset)
    return _open_text(source, settings, tokenizer)


def _open_stream(source: Source, settings: SplitSettings, tokenizer: Tokenizer, dataset: HubRecords | None) -> Corpus:
    if not isinstance(dataset, HubDataset):  # a local folder that is laid out like a data set on the hub
        dataset = HubDataset(source.name, settings.options.split, settings.options.column)
    holdout = settings.holdout
    selection = without_validation_documents(holdout, None, settings.validation_hashes)
    revision = f" at revision {dataset.revision}" if dataset.revision else ""
    return Corpus(
        tokens=Stream(FilteredShards(dataset, selection) if selection else dataset, tokenizer),
        description=_describe(source.name, f"streamed{revision}, {dataset.n_shards:,} shards", holdout, tokenizer),
        fingerprint=fingerprint_of(dataset.fingerprint, tokenizer.fingerprint, *tokenizer.markers_off, *_key(holdout)),
        tokenizer=tokenizer,
        n_tokens=None,
        needed_vocab_size=tokenizer.vocab_size,
        is_streamed=True,
    )


def _open_text(source: Source, settings: SplitSettings, tokenizer: Tokenizer) -> Corpus:
    is_builtin = source.kind == "builtin"
    name = f"builtin text of Python {platform.python_version()}" if is_builtin else source.name
    if source.kind == "prepared":
        prepared = open_prepared_text(source.files[0], source.name)
    else:
        prepared = open_prepared_text(pending_text(source, settings.options, tokenizer).cached(), source.name)
    manifest = prepared.manifest
    _check_tokenizer(prepared, source, tokenizer)
    if (manifest.adds_bos, manifest.adds_eos) != (tokenizer.adds_bos, tokenizer.adds_eos):
        raise InputError(
            f"{source.name} was prepared with training.add_bos={manifest.adds_bos} and add_eos={manifest.adds_eos}, "
            f"and the run has {tokenizer.adds_bos} and {tokenizer.adds_eos}; prepare it again, or set those keys"
        )
    if not is_builtin:
        check_lost_data(manifest, name, tokenizer, settings.config.training.max_left_out)
    if settings.reports and source.kind == "prepared":
        check_old_reader(prepared, settings.options, tokenizer)
    if settings.reports and (tokenizer.is_word_level or not is_builtin):
        log_data_warnings(manifest, name, tokenizer)

    tokens, n_documents = StoredTokens(source.name, [prepared.token_file]), manifest.documents
    holdout, hashes = settings.holdout, None
    if prepared.documents is not None:
        hashes = prepared.documents["hash"]
        holdout = without_validation_documents(holdout, hashes, settings.validation_hashes)
        if holdout:
            selected = holdout.select(hashes, name)
            tokens = SelectedDocuments(source.name, prepared.token_file, prepared.documents["end"], selected)
            n_documents = int(selected.sum())
    elif holdout:
        raise InputError(
            f"validation.holdout needs a list of the documents, and {name} was prepared by an earlier titan that kept "
            "none; prepare it again, or name other data in validation.dataset_path"
        )
    return Corpus(
        tokens=tokens,
        description=_describe(name, describe_text_size(n_documents, tokens.count), holdout, tokenizer),
        fingerprint=fingerprint_of(manifest.sha256, tokenizer.fingerprint, *_key(holdout)),
        tokenizer=tokenizer,
        n_tokens=tokens.count,
        needed_vocab_size=tokenizer.vocab_size,
        hashes=hashes,
        watched=(_watch(prepared.token_file.path, manifest.sha256),),
    )


def _open_chat(
    source: Source, settings: SplitSettings, tokenizer: Tokenizer, templates: Templates, dataset: HubRecords | None
) -> Corpus:
    if source.kind == "prepared":
        prepared = sft_corpus.open_with_templates(source, templates)
    else:
        folder = pending_chat(source, settings.options, tokenizer, templates, dataset).cached()
        prepared = open_prepared_chat(folder, source.name)
    manifest, hashes = prepared.manifest, prepared.documents["hash"]
    _check_tokenizer(prepared, source, tokenizer)
    check_lost_data(manifest, source.name, tokenizer, settings.config.training.max_left_out)
    if settings.reports:
        if source.kind == "prepared":
            check_old_reader(prepared, settings.options, tokenizer, templates)
        sft_corpus.check_stop_ids(prepared, source.name, templates, tokenizer)
        log_data_warnings(manifest, source.name, tokenizer)

    holdout = without_validation_documents(settings.holdout, hashes, settings.validation_hashes)
    packing = sft_corpus.pack_conversations(prepared, source.name, settings.config, holdout)
    content = [manifest.sha256, prepared.facts.trained_sha256, manifest.documents_sha256]
    return Corpus(
        tokens=packing.rows,
        description=_describe(source.name, packing.describe(), holdout, tokenizer),
        fingerprint=fingerprint_of(content, tokenizer.fingerprint, *_key(holdout)),
        tokenizer=tokenizer,
        n_tokens=packing.tokens,
        needed_vocab_size=tokenizer.vocab_size,
        is_chat=True,
        n_rows=packing.rows.n_rows,
        templates=templates,
        stop_ids=tuple(prepared.facts.stop_ids),
        hashes=hashes,
        watched=(_watch(prepared.token_file.path, manifest.sha256),),
    )


def _check_tokenizer(prepared: PreparedText | PreparedChat, source: Source, tokenizer: Tokenizer) -> None:
    """Refuses a folder that was prepared with another tokenizer than the run's, unless that gives the same ids."""
    manifest = prepared.manifest
    if manifest.tokenizer_fingerprint == tokenizer.fingerprint:
        return
    file_alone = load_without_settings(tokenizer, manifest.tokenizer_fingerprint)
    if file_alone is None or file_alone.markers != tokenizer.markers:
        raise InputError(
            f"{source.name} was prepared with tokenizer {manifest.tokenizer_name} ({manifest.tokenizer_fingerprint}), "
            f"but the run uses {tokenizer.name} ({tokenizer.fingerprint}); prepare it again, or set "
            f"model.tokenizer_path to {prepared.folder / TOKENIZER_FOLDER}"
        )
    if number := first_other_ids(prepared, file_alone, tokenizer):
        raise InputError(
            f"{source.name} was prepared without the settings beside {tokenizer.name}, and with them its "
            f"{'conversation' if manifest.chat else 'document'} {number:,} gets other ids; prepare it again, or set "
            f"model.tokenizer_path to {prepared.folder / TOKENIZER_FOLDER}"
        )


def open_token_ids(source: Source, options: ReadOptions, tokenizer: Tokenizer | None) -> Corpus:
    """Opens pre-tokenized data: token files, or tables with a column of ids."""
    if is_token_files(source):
        files = [open_token_file(path, options.token_dtype) for path in source.files]
    else:
        files = [joined_ids(source, options.column)]
    tokens = StoredTokens(source.name, files)
    # The watchers start before the scan, so that they also notice a change during it.
    watchers = [WatchedFile(file.path, partial(_digest_of, file)) for file in files]
    digests, largest_ids = zip(*scan_token_files(files), strict=True)
    for watcher, digest in zip(watchers, digests, strict=True):
        watcher.digest = digest
    largest_id = max(largest_ids)
    if tokenizer and largest_id >= tokenizer.vocab_size:
        holder = files[largest_ids.index(largest_id)].path if is_token_files(source) else source.name
        raise InputError(
            f"{holder} holds the id {largest_id:,}, but tokenizer {tokenizer.name} "
            f"has only {tokenizer.vocab_size:,}; set model.tokenizer_path to the one that wrote the file, or unset it"
        )
    return Corpus(
        tokens=tokens,
        description=f"{source.name} ({tokens.count:,} tokens, ids up to {largest_id:,})",
        fingerprint=fingerprint_of(digests, tokenizer.fingerprint if tokenizer else None),
        tokenizer=tokenizer,
        n_tokens=tokens.count,
        needed_vocab_size=largest_id + 1,
        watched=tuple(watcher for watcher, file in zip(watchers, files, strict=True) if file.count),
    )


def _digest_of(file: TokenFile) -> str:
    [(digest, _)] = scan_token_files([file])
    return digest


def _watch(path: Path, digest: str) -> WatchedFile:
    return WatchedFile(path, partial(content_hash, path), digest)


def _key(holdout: Holdout | None) -> tuple[object, ...]:
    return holdout.key if holdout else ()


def _describe(name: str, size: str, holdout: Holdout | None, tokenizer: Tokenizer) -> str:
    if holdout:
        size = f"{holdout.describe()}: {size}"
    return f"{name} ({size}; tokenizer {tokenizer.name})"
