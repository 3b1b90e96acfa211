"""The SFT side of opening a corpus: chooses the chat template, checks what is left out, and packs the conversations."""

import logging
import math
from typing import NamedTuple

import numpy as np

from titan.data.sampler.holdout import Holdout
from titan.data.sampler.packing import PACKING_ENTRY, PackedConversations
from titan.data.sft.answer_spans import STOP_REMEDY
from titan.data.sft.templates import AUTO, Templates, named_templates, own_templates, templates_in
from titan.data.sources.resolve import Source
from titan.data.store.manifest import TOKENIZER_FOLDER, counted
from titan.data.store.prepared import PreparedChat, open_prepared_chat
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError

log = logging.getLogger(__name__)


class Packing(NamedTuple):
    """Conversations packed into rows of `training.seq_len`, with statistics."""

    rows: PackedConversations
    conversations: int
    tokens: int  # the positions that are not padding
    labels: int  # the tokens whose loss mask is true
    too_long: int  # the conversations that were left out
    padding: float  # as a share of all positions

    def describe(self) -> str:
        text = (
            f"{counted(self.conversations, 'conversation')}, {self.tokens:,} tokens, {self.labels:,} trained; "
            f"{counted(self.rows.n_rows, 'sequence')}, {self.padding:.1%} padding"
        )
        return f"{text}; {self.too_long:,} too long" if self.too_long else text


def choose_templates(config: JobConfig, sources: list[Source], tokenizer: Tokenizer) -> Templates:
    """Returns the job's chat templates: the named ones, else those of prepared data, else the tokenizer's."""
    named = config.training.chat_template
    if named and named != AUTO:
        return named_templates(named)
    for source in sources:
        if source.kind == "prepared" and (stored := templates_in(source.files[0] / TOKENIZER_FOLDER, source.name)):
            _check_against_initial_weights(stored, config, tokenizer)
            return stored
    return own_templates(tokenizer, or_plain=named == AUTO)


def _check_against_initial_weights(stored: Templates, config: JobConfig, tokenizer: Tokenizer) -> None:
    """Refuses the template of prepared data if the initial weights were trained with another one."""
    weights = config.checkpoint.initial_load_path
    if not (weights and config.checkpoint.initial_load_weights and tokenizer.path):
        return
    known = templates_in(tokenizer.path.parent, tokenizer.name)
    if known and known.sources != stored.sources:
        raise InputError(
            f"{stored.origin} was prepared with another chat template than that of {weights}; prepare it again for "
            f"that model, or to replace its template set training.chat_template to {stored.origin}/{TOKENIZER_FOLDER}"
        )


def open_with_templates(source: Source, templates: Templates) -> PreparedChat:
    """Opens a folder that the user prepared, and refuses it unless it was rendered with the job's `templates`."""
    folder = source.files[0]
    prepared = open_prepared_chat(folder, source.name)
    stored = templates_in(folder / TOKENIZER_FOLDER, source.name)
    if stored is None or stored.sources != templates.sources:
        raise InputError(
            f"{source.name} was prepared with another chat template than that of {templates.origin}; prepare it again, "
            f"or set training.chat_template to {folder / TOKENIZER_FOLDER}"
        )
    return prepared


def check_stop_ids(prepared: PreparedChat, name: str, templates: Templates, tokenizer: Tokenizer) -> None:
    """Refuses data from which a model could not learn to stop."""
    if not prepared.facts.stop_ids:
        raise InputError(
            f"no answer of {name} ends with a special token of tokenizer {tokenizer.name} under the chat template of "
            f"{templates.origin}, so the model would have no id to stop at; prepare it again, and {STOP_REMEDY}"
        )


def sufficient_seq_len(prepared: PreparedChat, config: JobConfig) -> int:
    """Returns the shortest length, at least the job's, that leaves out no more than `training.max_left_out`."""
    lengths = np.sort(_lengths(prepared))
    allowed_too_long = max(_max_left_out(prepared, config) - prepared.manifest.empty_documents, 0)
    longest_kept = lengths[max(len(lengths) - 1 - allowed_too_long, 0)]
    return max(config.training.seq_len, int(longest_kept))


def check_left_out(prepared: PreparedChat, name: str, config: JobConfig) -> None:
    """Raises if too many conversations are too long or have no answer.

    It looks at the whole source, so that a small holdout is not refused by chance.
    """
    lengths, seq_len, empty = _lengths(prepared), config.training.seq_len, prepared.manifest.empty_documents
    too_long, total = int(np.count_nonzero(lengths > seq_len)), len(lengths) + empty
    if too_long == len(lengths):
        raise _none_fits_error(name, seq_len, lengths)
    if too_long + empty <= _max_left_out(prepared, config):
        return
    causes, remedies = [], []
    if too_long:
        causes.append(f"{too_long:,} too long for training.seq_len={seq_len}")
        enough = sufficient_seq_len(prepared, config)
        for_all = f" ({lengths.max():,} holds all)" if enough < lengths.max() else ""
        remedies.append(f"raise training.seq_len to {enough:,}{for_all}")
    if empty:
        causes.append(f"{empty:,} with no answer that has text and is not rejected or marked as untrained")
        remedies.append("remove the records without an answer to train")
    share = math.ceil(100 * (too_long + empty) / total) / 100
    raise ConfigError(
        f"{name}: {too_long + empty:,} of {total:,} conversations would be left out, more than training.max_left_out="
        f"{config.training.max_left_out:g} allows: {', and '.join(causes)}; {' and '.join(remedies)}, or set "
        f"training.max_left_out={share:g} to train on the rest"
    )


def pack_conversations(prepared: PreparedChat, name: str, config: JobConfig, holdout: Holdout | None) -> Packing:
    """Packs the conversations on this side of the `holdout` into rows. Those that are too long are left out."""
    check_left_out(prepared, name, config)
    documents, seq_len = prepared.documents, config.training.seq_len
    entries = np.empty(len(documents), PACKING_ENTRY)
    entries["length"], entries["trained"] = _lengths(prepared), documents["trained"]
    entries["start"] = documents["end"].astype(np.int64) - entries["length"] - 1
    # Neighbours in a file may be about one topic. Sorting by hash keeps them from sharing a row.
    order = np.argsort(documents["hash"], kind="stable")
    if holdout:
        order = order[holdout.select(documents["hash"], name)[order]]
        name = f"{name} ({holdout.describe()})"
    entries = entries[order]

    kept = entries[entries["length"] <= seq_len]
    if not len(kept):
        raise _none_fits_error(name, seq_len, entries["length"])
    too_long = len(entries) - len(kept)
    if too_long:
        log.warning(
            f"{name}: {too_long:,} of {len(entries):,} conversations are left out as too long for "
            f"training.seq_len={seq_len}; the longest needs {entries['length'].max():,}"
        )
    ids = prepared.token_file.mapped()
    rows = PackedConversations(name, ids, prepared.loss_mask, kept, seq_len, config.packs_conversations)
    tokens = int(kept["length"].sum())
    return Packing(rows, len(kept), tokens, int(kept["trained"].sum()), too_long, 1 - tokens / (rows.n_rows * seq_len))


def _lengths(prepared: PreparedChat) -> np.ndarray:
    """Returns the positions that each conversation takes in a row. Its last id is only a label, and takes none."""
    return np.diff(prepared.documents["end"].astype(np.int64), prepend=0) - 1


def _max_left_out(prepared: PreparedChat, config: JobConfig) -> int:
    total = len(prepared.documents) + prepared.manifest.empty_documents
    return math.floor(round(config.training.max_left_out * total, 6))


def _none_fits_error(name: str, seq_len: int, lengths: np.ndarray) -> ConfigError:
    return ConfigError(
        f"no conversation of {name} fits training.seq_len={seq_len}; raise it to {lengths.max():,} for all (the "
        f"shortest needs {lengths.min():,})"
    )
