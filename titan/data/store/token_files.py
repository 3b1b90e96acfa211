"""A binary file of token ids, and a scan that hashes and checks its ids."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from titan.data.file_hashes import cached_for_each_file
from titan.runtime.progress import note_progress
from titan.spec.errors import InputError

CHUNK_TOKENS = 1 << 20


@dataclass(frozen=True)
class TokenFile:
    """`count` ids of the type `dtype`, which start at byte `offset` of the file."""

    path: Path
    dtype: str
    offset: int
    count: int

    def mapped(self) -> np.ndarray:
        """Returns the ids as a memory-mapped array."""
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)).view(np.ndarray)

    def chunks(self) -> Iterator[np.ndarray]:
        """Reads the ids in order, in pieces of bounded size."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.count, CHUNK_TOKENS):
                yield np.fromfile(file, self.dtype, min(CHUNK_TOKENS, self.count - start))


def scan_token_files(files: Sequence[TokenFile]) -> list[tuple[str, int]]:
    """Returns the hash of the ids and the largest id of each file, and refuses negative ids. Results are cached."""

    def scan(index: int) -> tuple[str, int]:
        file, digest, largest = files[index], hashlib.sha256(), 0
        for chunk_number, chunk in enumerate(file.chunks()):
            if chunk.min() < 0:
                position = chunk_number * CHUNK_TOKENS + int(chunk.argmin())
                raise InputError(f"{file.path}, token {position:,}: the id {chunk.min()} is negative; remove padding")
            digest.update(chunk.astype("<u4").data)
            largest = max(largest, int(chunk.max()))
            note_progress()
        return digest.hexdigest(), largest

    # The type is part of the cache key, since the same bytes are other ids under another type.
    topics = [f"token ids: {file.count} {file.dtype} from byte {file.offset}" for file in files]
    return [(digest, largest) for digest, largest in cached_for_each_file([file.path for file in files], topics, scan)]
