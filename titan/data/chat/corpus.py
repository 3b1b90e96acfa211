"""From a source of conversations to the rows of one split, with an account of what is left out."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from titan.data.chat.packing import PackedConversations
from titan.data.chat.prepared import PreparedChat, open_chat, prepare_chat
from titan.data.chat.templates import Templates, named_templates, own_templates, templates_in
from titan.data.sources import Source
from titan.data.text.hub import HubRecords
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.data.tokens.holdout import Holdout
from titan.data.tokens.prepared import TOKENIZER_FOLDER
from titan.data.tokens.preparing import Reading
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError

log = logging.getLogger(__name__)


class Packing(NamedTuple):
    rows: PackedConversations
    conversations: int
    tokens: int  # the positions that they take
    trained_tokens: int
    too_long: int
    padding: float

    def size(self) -> str:
        return (
            f"{self.conversations:,} conversation{'s' * (self.conversations != 1)}, {self.tokens:,} tokens, "
            f"{self.trained_tokens:,} trained; {self.rows.n_rows:,} row{'s' * (self.rows.n_rows != 1)}, "
            f"{self.padding:.1%} padding" + f"; {self.too_long:,} too long" * bool(self.too_long)
        )


def job_templates(config: JobConfig, sources: list[Source], tokenizer: Tokenizer) -> Templates:
    """The named ones, else those of prepared data, else the tokenizer's."""
    if named := config.training.chat_template:
        return named_templates(named)
    for source in sources:
        if source.kind == "prepared" and (own := templates_in(source.files[0] / TOKENIZER_FOLDER, source.name)):
            return own
    return own_templates(tokenizer)


def open_prepared_chat(
    source: Source,
    reading: Reading,
    tokenizer: Tokenizer,
    templates: Templates,
    out: Path | None = None,
    dataset: HubRecords | None = None,
) -> tuple[Path, PreparedChat]:
    if source.kind != "prepared":
        folder = prepare_chat(source, reading, tokenizer, templates, out, dataset)
        return folder, open_chat(folder, source.name)
    prepared = open_chat(folder := source.files[0], source.name)
    if (own := templates_in(folder / TOKENIZER_FOLDER, source.name)) is None or own.sources != templates.sources:
        raise InputError(
            f"{source.name} was prepared with another chat template than that of {templates.origin}; prepare it again, "
            f"or set training.chat_template to {folder / TOKENIZER_FOLDER}"
        )
    return folder, prepared


def report_losses(prepared: PreparedChat, name: str, templates: Templates, tokenizer: Tokenizer) -> None:
    for loss in prepared.manifest.losses(tokenizer):
        log.warning("%s: %s", name, loss)
    if not prepared.facts.stop_ids:
        log.warning(
            f"the chat template of {templates.origin} ends an answer with {prepared.facts.end_marker!r}, which is no "
            f"special token of tokenizer {tokenizer.name}, so an export would have no id to stop at; use a template "
            'with that tokenizer\'s markers, such as training.chat_template="plain"'
        )


def pack(prepared: PreparedChat, name: str, config: JobConfig, holdout: Holdout | None) -> Packing:
    stored, seq_len = prepared.index, config.training.seq_len
    index = np.empty(len(stored), [("start", np.int64), ("length", np.int64), ("trained", np.int64)])
    ends = stored["end"].astype(np.int64)
    index["start"], index["trained"] = np.concatenate([[0], ends[:-1]]), stored["trained"]
    index["length"] = ends - index["start"] - 1
    # By their hashes, so that a file's neighbours, which may be of one topic, do not meet in a row.
    order = np.argsort(stored["hash"], kind="stable")
    index = index[order[holdout.choose(stored["hash"], name)[order]] if holdout else order]
    lengths, kept = index["length"], index[index["length"] <= seq_len]
    name = f"{name} ({holdout.describe()})" if holdout else name
    if not len(kept):
        raise ConfigError(
            f"no conversation of {name} fits training.seq_len={seq_len}; raise it to {lengths.min():,} for the "
            f"shortest, or to {lengths.max():,} for all"
        )
    if too_long := len(index) - len(kept):
        log.warning(
            f"{name}: {too_long:,} of {len(index):,} conversations are left out as too long for "
            f"training.seq_len={seq_len}; the longest needs {lengths.max():,}"
        )
    rows = PackedConversations(name, prepared.ids, prepared.trained, kept, seq_len, config.packs_conversations)
    tokens = int(kept["length"].sum())
    return Packing(rows, len(kept), tokens, int(kept["trained"].sum()), too_long, 1 - tokens / (rows.n_rows * seq_len))
