"""Opens a prepared folder: checks its files against the manifest, and maps them into memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from titan.data.encoding.encoded import CONVERSATION_ENTRY, DOCUMENT_ENTRY
from titan.data.file_hashes import content_hash
from titan.data.store.manifest import (
    DOCUMENTS_FILE,
    LOSS_MASK_FILE,
    TOKENS_FILE,
    ChatFacts,
    TokenManifest,
    damaged_folder_remedy,
    read_manifest,
)
from titan.data.store.token_files import TokenFile
from titan.spec.errors import InputError


@dataclass(frozen=True)
class PreparedText:
    """A prepared folder of documents, for pre-training."""

    folder: Path
    manifest: TokenManifest
    token_file: TokenFile
    documents: np.ndarray | None  # a `DOCUMENT_ENTRY` for each; the earliest folders have no index


@dataclass(frozen=True)
class PreparedChat:
    """A prepared folder of conversations, for SFT."""

    folder: Path
    manifest: TokenManifest
    token_file: TokenFile
    documents: np.ndarray  # a `CONVERSATION_ENTRY` for each
    loss_mask: np.ndarray
    facts: ChatFacts


def open_prepared_text(folder: Path, name: str) -> PreparedText:
    """Opens a folder of documents. Errors call it `name`."""
    manifest = read_manifest(folder)
    token_file = _token_file(folder, manifest)
    if manifest.chat:
        raise InputError(f'{name} was prepared from conversations; set training.dataset_format="chat"')
    documents = None
    if manifest.documents_sha256:
        documents = _mapped(folder / DOCUMENTS_FILE, manifest.documents_sha256, DOCUMENT_ENTRY)
    return PreparedText(folder, manifest, token_file, documents)


def open_prepared_chat(folder: Path, name: str) -> PreparedChat:
    """Opens a folder of conversations. Errors call it `name`."""
    manifest = read_manifest(folder)
    token_file = _token_file(folder, manifest)
    if manifest.chat is None:
        raise InputError(f'{name} was prepared from text, not from conversations; set training.dataset_format="text"')
    loss_mask = _mapped(folder / LOSS_MASK_FILE, manifest.chat.trained_sha256, np.dtype(np.bool_))
    documents = _mapped(folder / DOCUMENTS_FILE, manifest.documents_sha256, CONVERSATION_ENTRY)
    return PreparedChat(folder, manifest, token_file, documents, loss_mask, manifest.chat)


def _token_file(folder: Path, manifest: TokenManifest) -> TokenFile:
    path = folder / TOKENS_FILE
    _check_hash(path, manifest.sha256)
    return TokenFile(path, manifest.dtype, 0, path.stat().st_size // np.dtype(manifest.dtype).itemsize)


def _mapped(path: Path, sha256: str | None, dtype: np.dtype) -> np.ndarray:
    _check_hash(path, sha256)
    return np.memmap(path, dtype, "r").view(np.ndarray)


def _check_hash(path: Path, sha256: str | None) -> None:
    if not path.is_file() or content_hash(path) != sha256:
        raise InputError(f"{path} is missing, cut short or changed; {damaged_folder_remedy(path.parent)}")
