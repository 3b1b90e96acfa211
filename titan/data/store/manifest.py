"""The manifest of a prepared folder: what the folder holds, and the hashes of its files."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from titan.data.sources.resolve import MANIFEST
from titan.data.store.migrations import upgrade_manifest
from titan.spec.errors import InputError
from titan.spec.files import parse_format, read_json_object, write_atomically

FORMAT_VERSION = 1
# Conversations have their own version, so that a release that knows only text cannot train on their prompts.
CHAT_FORMAT_VERSION = 2
# Raise this when the same source would give other ids, or would be refused. `old_reader.py` checks older folders.
READER_VERSION = 2

TOKENS_FILE = "tokens.bin"
DOCUMENTS_FILE = "documents.bin"  # an index entry for each document or conversation
LOSS_MASK_FILE = "trained.bin"  # only for conversations: one byte for each id
TOKENIZER_FOLDER = "tokenizer"


class ChatFacts(BaseModel):
    """The part of the manifest that only a folder of conversations has."""

    trained_tokens: int  # the tokens whose loss mask is true
    trained_sha256: str  # of the loss mask file
    end_marker: str
    stop_ids: list[int]  # the special tokens that end answers, the most frequent first


class TokenManifest(BaseModel):
    """The content of `titan_tokens.json`."""

    format_version: Annotated[int, Field(ge=1)]
    source: str
    dtype: Literal["<u2", "<u4"]
    tokens: int
    documents: int
    empty_documents: int
    unknown_tokens: int
    sha256: str  # of the token file
    tokenizer_name: str
    tokenizer_fingerprint: str
    documents_sha256: str | None  # None if the folder has no index of its documents
    adds_bos: bool
    adds_eos: bool
    reader_version: int
    doubled_markers: int  # the documents to which reader version 1 added a second BOS or EOS
    chat: ChatFacts | None

    def write(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST, self.model_dump_json(indent=2) + "\n")


def read_manifest(folder: Path) -> TokenManifest:
    """Reads the manifest of a prepared folder of any release."""
    file, remedy = folder / MANIFEST, damaged_folder_remedy(folder)
    if not file.is_file():
        raise InputError(f"{file} is missing; {remedy}")
    fields = upgrade_manifest(read_json_object(file, remedy))
    return parse_format(TokenManifest, CHAT_FORMAT_VERSION, fields, file, remedy)


def damaged_folder_remedy(folder: Path) -> str:
    return f"delete {folder} and prepare the data again"


def counted(count: int, noun: str) -> str:
    """Returns "1 row" or "1,000 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_text_size(documents: int, tokens: int) -> str:
    return f"{counted(documents, 'document')}, {tokens:,} tokens"
