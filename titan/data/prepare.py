"""The work of `titan prepare`: tokenizes the sources of a job ahead of training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from titan.data import sft_corpus
from titan.data.choices import choose_tokenizer, configured_read_options, inspected_sources, report_unused_settings
from titan.data.open_source import open_token_ids
from titan.data.precheck import check_source_kinds
from titan.data.sft_preview import first_conversations
from titan.data.sources.resolve import MANIFEST, Source, Split
from titan.data.sources.skipped_files import check_skipped_files, report_skipped_files
from titan.data.store.data_warnings import check_lost_data, log_data_warnings
from titan.data.store.manifest import TokenManifest, describe_text_size, read_manifest
from titan.data.store.prepared import PreparedChat, open_prepared_chat, open_prepared_text
from titan.data.store.token_cache import PendingFolder, pending_chat, pending_text
from titan.data.tokenizers.files import named_tokenizer
from titan.runtime.build_cache import new_folder
from titan.spec.config import JobConfig
from titan.spec.errors import InputError
from titan.spec.load import changed, in_phase
from titan.spec.phases import naming_phase


@dataclass(frozen=True)
class PrepareRequest:
    """What `titan prepare` was asked to do. The config names the sources and the tokenizer."""

    config: JobConfig
    vocab_size: int
    out: Path | None = None  # a new folder to write, instead of the token cache
    # Only for conversations:
    show: int = 0  # how many to return as a preview
    has_seq_len: bool = True  # whether the user chose training.seq_len


@dataclass(frozen=True)
class PrepareResult:
    """What became of one source."""

    source: str
    split: Split
    path: str  # the value for `dataset_path`
    size: str  # in words
    manifest: TokenManifest | None  # None for a source of token ids, which is only checked
    counts: dict[str, float | None] = field(default_factory=dict)  # further fields of the JSON output
    preview: list[dict[str, Any]] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        fields = self.manifest.model_dump() if self.manifest else dict.fromkeys(TokenManifest.model_fields)
        fields |= {"source": self.source, "size": self.size, "split": self.split, "path": self.path, **self.counts}
        if self.preview:
            fields["shown"] = self.preview
        return fields


def prepare_sources(request: PrepareRequest) -> list[PrepareResult]:
    """Prepares each training source of all phases and, without `request.out`, each validation source."""
    sources = _sources_to_prepare(request)
    if request.out:
        _check_out_folder(request.out, len(sources))
    results = []
    for split, source in sources:
        report_skipped_files(source)
        if request.config.is_chat:
            results.append(_prepare_chat(request, split, source))
        elif source.kind == "tokens":
            results.append(_check_token_ids(request, split, source))
        else:
            results.append(_prepare_text(request, split, source))
    return results


def _sources_to_prepare(request: PrepareRequest) -> list[tuple[Split, Source]]:
    config = request.config
    splits: list[Split] = ["train"]
    if config.validation.enable and not (request.out or config.validation.reads_holdout):
        splits.append("validation")
    found: list[tuple[Split, Source]] = []
    for split in splits:
        sources = [source for _, source in inspected_sources(config, split)]
        for source in sources:
            check_skipped_files(source, config.training.max_left_out)
        if config.is_chat:
            check_source_kinds(config, split, sources)
        report_unused_settings(config, split, sources)
        found += [(split, source) for source in sources]
    for phase in config.training.phases:
        with naming_phase(phase):
            for _, source in inspected_sources(in_phase(config, phase), "train"):
                check_skipped_files(source, config.training.max_left_out)
                if not any((split, known.name) == ("train", source.name) for split, known in found):
                    found.append(("train", source))

    kinds = ["builtin", "text", "hub"]
    if not request.out:  # These need no writing, but can be checked, counted or previewed.
        kinds += ["tokens", "prepared"] if config.is_chat else ["tokens"]
    wanted = [(split, source) for split, source in found if source.kind in kinds]
    if not wanted:
        raise InputError(f"{found[0][1].name} holds tokens already; train on it as it is")
    return wanted


def _check_out_folder(out: Path, n_sources: int) -> None:
    """Refuses an `--out` that exists. An empty folder is removed, so that the finished one can take its name."""
    if n_sources > 1:
        raise InputError(f"--out takes one source, and the job has {n_sources}; prepare each as SOURCE")
    if out.is_dir() and not out.is_symlink() and not any(out.iterdir()) and out.resolve() != Path.cwd():
        out.rmdir()
    elif out.exists():
        state = "holds prepared data" if (out / MANIFEST).exists() else "exists"
        raise InputError(f"--out {out} {state} already; name a new folder, or delete it")


@contextmanager
def _written(pending: PendingFolder, out: Path | None) -> Iterator[Path]:
    """Yields the written folder, for checks. It gets the name `out` only if they pass."""
    if out is None:
        yield pending.cached()
        return
    with new_folder(out) as scratch:
        pending.write(scratch)
        yield scratch


def _check_token_ids(request: PrepareRequest, split: Split, source: Source) -> PrepareResult:
    config = request.config
    tokenizer = choose_tokenizer(config, request.vocab_size, [source]) if named_tokenizer(config) else None
    corpus = open_token_ids(source, configured_read_options(config, split), tokenizer)
    size = f"{corpus.n_tokens:,} tokens, ids up to {corpus.needed_vocab_size - 1:,}"
    return PrepareResult(source.name, split, source.name, size, None, {"tokens": corpus.n_tokens})


def _prepare_text(request: PrepareRequest, split: Split, source: Source) -> PrepareResult:
    config = request.config
    tokenizer = choose_tokenizer(config, request.vocab_size, [source])
    assert tokenizer is not None
    with _written(pending_text(source, configured_read_options(config, split), tokenizer), request.out) as folder:
        if source.kind != "builtin":
            check_lost_data(read_manifest(folder), source.name, tokenizer, config.training.max_left_out)
    folder = request.out or folder
    manifest = open_prepared_text(folder, source.name).manifest
    log_data_warnings(manifest, source.name, tokenizer)
    size = describe_text_size(manifest.documents, manifest.tokens)
    return PrepareResult(source.name, split, str(folder), size, manifest)


def _prepare_chat(request: PrepareRequest, split: Split, source: Source) -> PrepareResult:
    tokenizer = choose_tokenizer(request.config, request.vocab_size, [source])
    assert tokenizer is not None
    templates = sft_corpus.choose_templates(request.config, [source], tokenizer)
    if source.kind == "prepared":
        prepared = sft_corpus.open_with_templates(source, templates)
    else:
        pending = pending_chat(source, configured_read_options(request.config, split), tokenizer, templates)
        with _written(pending, request.out) as folder:
            prepared = open_prepared_chat(folder, source.name)
            sft_corpus.check_left_out(prepared, source.name, _with_seq_len(request, prepared))
        if request.out:
            prepared = open_prepared_chat(request.out, source.name)
    config = _with_seq_len(request, prepared)
    sft_corpus.check_stop_ids(prepared, source.name, templates, tokenizer)
    log_data_warnings(prepared.manifest, source.name, tokenizer)
    packing = sft_corpus.pack_conversations(prepared, source.name, config, None)
    return PrepareResult(
        source=source.name,
        split=split,
        path=str(prepared.folder),
        size=f"{packing.describe()} at training.seq_len={config.training.seq_len}",
        manifest=prepared.manifest,
        counts={
            "trained_tokens": prepared.facts.trained_tokens,
            "rows": packing.rows.n_rows,
            "padding": packing.padding,
            "too_long": packing.too_long,
        },
        preview=first_conversations(prepared, tokenizer, request.show) if request.show else [],
    )


def _with_seq_len(request: PrepareRequest, prepared: PreparedChat) -> JobConfig:
    """Returns the config to pack with. A prepared folder serves any length, so only the user's own is enforced."""
    if request.has_seq_len:
        return request.config
    return changed(request.config, {"training.seq_len": sft_corpus.sufficient_seq_len(prepared, request.config)})
