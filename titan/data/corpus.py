"""From a config to the tokens of one split, with what a run needs to know about them."""

import logging
import os
import platform
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from titan.data.cache import fingerprint_of
from titan.data.folders import SPLIT_NAMES
from titan.data.peers import ALONE, Peers
from titan.data.sources import TOKEN_FORMATS, Source, Split, configured_sources, format_of, is_hub_name, named_source
from titan.data.text.hub import HubDataset
from titan.data.tokenizers.files import named_tokenizer
from titan.data.tokenizers.tokenizer import Tokenizer, load_tokenizer, read_bare
from titan.data.tokenizers.words import word_tokenizer
from titan.data.tokens.files import StoredTokens, survey
from titan.data.tokens.formats import open_token_file
from titan.data.tokens.id_tables import id_column, joined_ids
from titan.data.tokens.prepared import TOKENIZER_FOLDER, open_prepared
from titan.data.tokens.preparing import Reading, prepare
from titan.data.tokens.sampling import Mixture, Synthetic, Tokens
from titan.data.tokens.stream import Stream
from titan.runtime.agreement import some
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.families import WORD_SHAPES
from titan.spec.model import vocabulary_follows_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    description: str
    fingerprint: str  # Of the content and the tokenizer, not of any path.
    tokenizer: Tokenizer | None
    n_tokens: int | None  # Unknown for a stream; synthetic data has no end.
    needed_vocab_size: int
    is_endless: bool = False
    is_streamed: bool = False  # In whole or in part.

    @property
    def document_start_id(self) -> int | None:
        return self.tokenizer.bos_id if self.tokenizer else None

    @property
    def document_end_id(self) -> int | None:
        """Set only where documents have no start marker."""
        return self.tokenizer.eos_id if self.tokenizer and self.tokenizer.bos_id is None else None


def open_corpus(config: JobConfig, vocab_size: int, split: Split, peers: Peers = ALONE) -> Corpus:
    """Every rank may call this at once: one tokenizes, and the others wait. Of `peers`, only one asks the hub."""
    sources, reading = examined_sources(config, split), configured_reading(config, split)
    unweighted = [source for _, source in sources]
    report_unused_dtype(config, split, unweighted)
    tokenizer, datasets = peers.once(lambda: _from_the_hub(config, vocab_size, unweighted, reading))
    tokenizer = tokenizer or choose_tokenizer(config, vocab_size, unweighted)
    if any(source.kind == "builtin" for _, source in sources):
        texts = [source for _, source in configured_sources(config, "train") if source.kind != "synthetic"]
        if texts and all(text.kind != "builtin" for text in texts):
            log.warning(
                "validation reads the builtin text, so its loss says little about a model of %s; "
                "set validation.dataset_path",
                texts[0].name,
            )
    parts = [
        (weight, _open(source, reading, tokenizer, vocab_size, config.debug.seed, datasets.get(source.name)))
        for weight, source in sources
    ]
    if not vocabulary_follows_data(config):
        parts = [(weight, _with_ids_in_use(corpus, vocab_size)) for weight, corpus in parts]
    return parts[0][1] if len(parts) == 1 else _mix(parts, tokenizer)


def _with_ids_in_use(corpus: Corpus, vocab_size: int) -> Corpus:
    """Some models' tokenizers add a token, such as for padding, that the weights lack and no text holds."""
    if corpus.needed_vocab_size <= vocab_size or not isinstance(corpus.tokens, StoredTokens):
        return corpus
    return replace(corpus, needed_vocab_size=corpus.tokens.largest() + 1)


def _from_the_hub(
    config: JobConfig, vocab_size: int, sources: list[Source], reading: Reading
) -> tuple[Tokenizer | None, dict[str, HubDataset]]:
    """What takes requests to the hub. Each rank opens local files itself, so that a node with others is found out."""
    texts = [source for _, source in configured_sources(config, "train")] if config.model.name in WORD_SHAPES else []
    needs_hub = is_hub_name(named_tokenizer(config) or "") or any(source.is_remote for source in texts)
    tokenizer = choose_tokenizer(config, vocab_size, sources) if needs_hub else None
    names = dict.fromkeys(source.name for source in sources if source.is_remote)
    return tokenizer, {name: HubDataset(name, reading.split, reading.column) for name in names}


def configured_reading(config: JobConfig, split: Split) -> Reading:
    own, training = config.validation if split == "validation" else config.training, config.training
    column, token_dtype = own.text_column or training.text_column, own.token_dtype or training.token_dtype
    return Reading(split, column, training.text_unit, token_dtype)


def examined_sources(config: JobConfig, split: Split) -> list[tuple[Fraction, Source]]:
    """The configured sources, after a look inside: a table of ids counts as tokens."""
    column = configured_reading(config, split).column
    return [
        (
            weight,
            replace(source, kind="tokens") if source.kind == "text" and id_column(source.files, column) else source,
        )
        for weight, source in configured_sources(config, split)
    ]


def report_unused_dtype(config: JobConfig, split: Split, sources: list[Source]) -> None:
    section = "training" if split == "train" else split
    if getattr(config, section).token_dtype and not any(map(_is_token_files, sources)):
        log.warning("%s.token_dtype does not apply to the %s data, which has no token files", section, section)


def _is_token_files(source: Source) -> bool:
    return source.kind == "tokens" and format_of(source.files[0]) in TOKEN_FORMATS


def choose_tokenizer(config: JobConfig, vocab_size: int, sources: list[Source]) -> Tokenizer | None:
    """The named tokenizer, else that of prepared training data, else for text the builtin one or a word vocabulary."""
    kinds = {source.kind for source in sources}
    if kinds == {"synthetic"}:
        return None
    if named := named_tokenizer(config):
        return load_tokenizer(named, vocab_size)
    training = [source for _, source in examined_sources(config, "train")]
    for source in training:
        if source.kind == "prepared":
            manifest, _ = open_prepared(source.files[0])
            tokenizer = load_tokenizer(source.files[0].resolve() / TOKENIZER_FOLDER)
            tokenizer.name = manifest.tokenizer_name
            return tokenizer
    if kinds <= {"tokens", "synthetic"} and all(source.kind in ("tokens", "synthetic") for source in training):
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
    return word_tokenizer(texts, configured_reading(config, "train"), vocab_size)


def _open(
    source: Source,
    reading: Reading,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    seed: int,
    dataset: HubDataset | None,
) -> Corpus:
    report_files(source, reading.split)
    if source.kind == "synthetic":
        description = f"synthetic (random ids below {vocab_size:,})"
        fingerprint = fingerprint_of("synthetic", vocab_size, reading.split)
        return Corpus(Synthetic(vocab_size, seed), description, fingerprint, None, None, vocab_size, is_endless=True)
    if source.kind == "tokens":
        return open_ids(source, reading, tokenizer)
    assert tokenizer is not None
    if source.kind == "hub":
        dataset = dataset or HubDataset(source.name, reading.split, reading.column)
        revision = f" at revision {dataset.revision}" if dataset.revision else ""
        description = f"{source.name} (streamed{revision}, {dataset.n_shards:,} shards; tokenizer {tokenizer.name})"
        fingerprint = fingerprint_of(dataset.fingerprint, tokenizer.fingerprint)
        stream = Stream(dataset, tokenizer)
        return Corpus(stream, description, fingerprint, tokenizer, None, tokenizer.vocab_size, is_streamed=True)
    folder = source.files[0] if source.kind == "prepared" else prepare(source, reading, tokenizer)
    return _open_folder(folder, source, tokenizer)


def report_files(source: Source, split: Split) -> None:
    """Says which files of a folder or glob are not read, and which perhaps should not be."""
    if source.left_out:
        reasons = "not data, of another split, or in no known format"
        log.warning(
            "%s: left out as %s: %s", source.name, reasons, some([file.name for file in source.left_out], 5, ", ")
        )
    if len(source.files) < 2:
        return
    others = SPLIT_NAMES["validation"] + SPLIT_NAMES["test"] if split == "train" else SPLIT_NAMES["train"]
    pattern = re.compile(rf"(\b|_)({'|'.join(others)})(\b|_)", re.IGNORECASE)
    paths = list(map(str, source.files))
    shared = os.path.commonpath([min(paths), max(paths)])
    strays = list(filter(pattern.search, (path.removeprefix(shared).lstrip(os.sep) for path in paths)))
    if 0 < len(strays) < len(source.files):
        data = "training" if split == "train" else split
        log.warning("%s: the %s data includes %s; a glob can keep it out", source.name, data, some(strays, 5, ", "))


def _open_folder(folder: Path, source: Source, tokenizer: Tokenizer) -> Corpus:
    manifest, file = open_prepared(folder)
    if (bare := read_bare(tokenizer, manifest.tokenizer_fingerprint)) and bare.markers == tokenizer.markers:
        log.warning("%s was prepared without the settings beside %s, and is used as it is", source.name, tokenizer.name)
    elif manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{source.name} was prepared with tokenizer {manifest.tokenizer_name} ({manifest.tokenizer_fingerprint}), "
            f"but the run uses {tokenizer.name} ({tokenizer.fingerprint}); prepare it again, or set "
            f"model.tokenizer_path to {folder / TOKENIZER_FOLDER}"
        )
    name = source.name
    if source.kind == "builtin":
        name = f"builtin text of Python {platform.python_version()}"
    if source.kind != "builtin" or tokenizer.of_words:
        for loss in manifest.losses(tokenizer):
            log.warning("%s: %s", name, loss)
    description = f"{name} ({manifest.size()}; tokenizer {tokenizer.name})"
    fingerprint = fingerprint_of(manifest.sha256, tokenizer.fingerprint)
    tokens = StoredTokens(source.name, [file])
    return Corpus(tokens, description, fingerprint, tokenizer, tokens.count, tokenizer.vocab_size)


def open_ids(source: Source, reading: Reading, tokenizer: Tokenizer | None) -> Corpus:
    """Token files, or tables of ids."""
    if _is_token_files(source):
        files = [open_token_file(path, reading.token_dtype) for path in source.files]
    else:
        files = [joined_ids(source, reading.column)]
    tokens = StoredTokens(source.name, files)
    digests, largest = zip(*survey(files), strict=True)
    if tokenizer and max(largest) >= tokenizer.vocab_size:
        holder = files[largest.index(max(largest))].path if _is_token_files(source) else source.name
        raise InputError(
            f"{holder} holds the id {max(largest):,}, but tokenizer {tokenizer.name} "
            f"has only {tokenizer.vocab_size:,}; set model.tokenizer_path to the one that wrote the file, or unset it"
        )
    description = f"{source.name} ({tokens.count:,} tokens, ids up to {max(largest):,})"
    fingerprint = fingerprint_of(digests, tokenizer and tokenizer.fingerprint)
    return Corpus(tokens, description, fingerprint, tokenizer, tokens.count, max(largest) + 1)


def _mix(parts: list[tuple[Fraction, Corpus]], tokenizer: Tokenizer | None) -> Corpus:
    total = sum(weight for weight, _ in parts)
    counts = [corpus.n_tokens for _, corpus in parts]
    return Corpus(
        tokens=Mixture([(weight, corpus.tokens) for weight, corpus in parts]),
        description=" + ".join(f"{float(weight / total):.1%} {corpus.description}" for weight, corpus in parts),
        fingerprint=fingerprint_of([(str(weight / total), corpus.fingerprint) for weight, corpus in parts]),
        tokenizer=tokenizer,
        n_tokens=None if None in counts else sum(filter(None, counts)),
        needed_vocab_size=max(corpus.needed_vocab_size for _, corpus in parts),
        is_endless=any(corpus.is_endless for _, corpus in parts),
        is_streamed=any(corpus.is_streamed for _, corpus in parts),
    )
