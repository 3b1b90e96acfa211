"""Checks a prepared folder that an older `READER_VERSION` wrote, because that reader misread some sources.

The folder is refused if the fault shows in its tokens, or in its source where that still exists. Otherwise it is used
as it is, with a warning if it could not be checked.
"""

import itertools
import logging
from contextlib import closing
from pathlib import Path

from titan.data.records.columns import TextColumn, UnconfirmedColumn
from titan.data.records.read import ReadOptions, reader_for
from titan.data.sft.templates import Templates
from titan.data.sources.resolve import MANIFEST, PLAIN_FORMATS, Source, is_dataset_name, path_source
from titan.data.sources.splits import split_of
from titan.data.store.manifest import READER_VERSION
from titan.data.store.prepared import PreparedChat, PreparedText, open_prepared_chat
from titan.data.store.token_cache import pending_chat
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

_SAMPLE_RECORDS = 1000

_Prepared = PreparedText | PreparedChat


def check_old_reader(
    prepared: _Prepared, options: ReadOptions, tokenizer: Tokenizer, templates: Templates | None = None
) -> None:
    """Raises if an older reader wrote the folder and misread its source. Only conversations have `templates`."""
    manifest = prepared.manifest
    if manifest.reader_version >= READER_VERSION or manifest.source == "builtin":
        return
    # The earliest folders did not count doubled markers, so look at their first ids too.
    starts_with_two_bos = prepared.token_file.mapped()[:2].tolist() == [tokenizer.bos_id] * 2
    if manifest.doubled_markers or starts_with_two_bos:
        raise _misread_error(prepared, "some documents have BOS or EOS twice")
    source = _unchanged_source(prepared, options)
    if source is None:
        risk = "read the wrong column"
        if manifest.chat:
            risk = "dropped parts of a conversation or trained the wrong ones"
        log.warning(
            f"{prepared.folder} was prepared by an earlier titan, which may have {risk}, or included a folder's test "
            f"split; prepare {manifest.source} again to be sure"
        )
    elif source.other_splits and not _has_train_folder(manifest.source):
        raise _misread_error(prepared, f"it holds the other splits too, such as {source.other_splits[0]}")
    elif isinstance(prepared, PreparedChat):
        assert templates is not None
        _check_conversations(prepared, source, options, tokenizer, templates)
    else:
        _check_columns(prepared, source, options)


def _unchanged_source(prepared: _Prepared, options: ReadOptions) -> Source | None:
    """Returns the local files that the folder was prepared from. None if they have moved or changed since."""
    name = prepared.manifest.source
    if is_dataset_name(name):
        return None
    try:
        source = path_source(name, options.split, options.split_by_name)
    except InputError:
        return None
    if source.kind != "text":
        return None
    newest = max(file.stat().st_mtime_ns for file in (*source.files, *source.other_splits))
    return source if newest <= (prepared.folder / MANIFEST).stat().st_mtime_ns else None


def _has_train_folder(source_name: str) -> bool:
    """Whether the splits are subfolders of the source. Reader version 1 kept splits apart only in that case."""
    subfolders = Path(source_name).expanduser().glob("*/")
    return any(split_of(path.name) == "train" and path.is_dir() for path in subfolders)


def _check_conversations(
    prepared: PreparedChat, source: Source, options: ReadOptions, tokenizer: Tokenizer, templates: Templates
) -> None:
    """Prepares the source again, into the cache, and compares the ids and the loss masks."""
    try:
        fresh = open_prepared_chat(pending_chat(source, options, tokenizer, templates).cached(), source.name)
    except InputError as error:
        raise _misread_error(prepared, f"its source is now refused ({error})") from None
    if fresh.manifest.sha256 != prepared.manifest.sha256 or fresh.facts.trained_sha256 != prepared.facts.trained_sha256:
        raise _misread_error(prepared, "its source now gives other tokens or labels")


def _check_columns(prepared: PreparedText, source: Source, options: ReadOptions) -> None:
    """Reads the first records again, to find a column that reader version 1 guessed and this one does not."""
    file = source.files[0]
    passages = reader_for(file).passages(TextColumn(options.column, options.split_by_name), "file")
    try:
        with closing(passages):
            list(itertools.islice(passages, 1 if file.suffix in PLAIN_FORMATS else _SAMPLE_RECORDS))
    except UnconfirmedColumn as error:
        raise _misread_error(prepared, f"its source is now refused ({error})") from None
    except InputError:
        # Reader version 1 refused this too, so the user must have named the column when preparing it.
        return


def _misread_error(prepared: _Prepared, fault: str) -> InputError:
    return InputError(
        f"{prepared.folder} was prepared by an earlier titan, and {fault}; prepare {prepared.manifest.source} again"
    )
