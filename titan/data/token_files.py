"""Files of token ids, mapped into memory and read as one long sequence."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from titan.data.cache import remembered
from titan.data.peers import ALONE, Peers
from titan.data.sampling import Rows, shuffled_index
from titan.spec.errors import InputError

# llm.c starts a file with 256 int32: a magic number, a version and the token count.
LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
CHUNK_TOKENS = 1 << 20


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: str
    offset: int
    count: int

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)).view(np.ndarray)

    def chunks(self) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.count, CHUNK_TOKENS):
                yield np.fromfile(file, self.dtype, min(CHUNK_TOKENS, self.count - start))


class StoredTokens:
    def __init__(self, name: str, files: Sequence[TokenFile]) -> None:
        self.name = name
        self._files = [file for file in files if file.count]
        self._starts = [0, *itertools.accumulate(file.count for file in self._files)]
        self.count = self._starts[-1]
        # Each map holds a file descriptor, and there may be more files than descriptors.
        self._mapped = functools.lru_cache(maxsize=256)(lambda place: self._files[place].mapped())
        if self.count < 2:
            raise InputError(f"{name} holds {self.count} tokens, too few to predict one; give data that is not empty")

    def read(self, start: int, length: int) -> np.ndarray:
        """`length` tokens from `start` on. After the last token comes the first."""
        parts = []
        while length:
            start %= self.count
            place = bisect.bisect_right(self._starts, start) - 1
            within = start - self._starts[place]
            parts.append(part := self._mapped(place)[within : within + length])
            start, length = start + len(part), length - len(part)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.int64)

    def shuffled(self, seq_len: int, seed: int, peers: Peers = ALONE) -> Rows:
        return _StoredRows(self, seq_len, seed)

    def in_order(self) -> Iterator[np.ndarray]:
        for file in self._files:
            yield from file.chunks()


class _StoredRows(Rows):
    """Cuts rows from the tokens repeated without end, and shuffles those that start in the same epoch.

    An epoch's last row runs on into the next epoch, so no token is dropped or doubled to fill it.
    """

    def __init__(self, tokens: StoredTokens, seq_len: int, seed: int) -> None:
        self._tokens, self._seq_len, self._seed = tokens, seq_len, seed

    def _first_row(self, epoch: int) -> int:
        return -(-epoch * self._tokens.count // self._seq_len)

    def row(self, index: int) -> np.ndarray:
        epoch = index * self._seq_len // self._tokens.count
        first, end = self._first_row(epoch), self._first_row(epoch + 1)
        chosen = first + shuffled_index(index - first, end - first, f"{self._seed} {epoch}")
        return self._tokens.read(chosen * self._seq_len, self._seq_len + 1)

    def repeated(self, count: int) -> list[str]:
        return [self._tokens.name] if count > self._first_row(1) else []


def open_token_file(path: Path) -> TokenFile:
    """A NumPy array of integers, an llm.c file, or nanoGPT's bare uint16."""
    try:
        return _open_npy(path) if path.suffix.lower() == ".npy" else _open_bin(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"{path} is not a whole .npy array of integers ({error}); write it with numpy.save") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}; save the ids as integers in one or two "
            "dimensions, in C order"
        )
    return TokenFile(path, array.dtype.str, array.offset, array.size)


def _open_bin(path: Path) -> TokenFile:
    size = path.stat().st_size
    header = np.fromfile(path, "<i4", 256).tolist()
    if header and header[0] in {magic for magic, _ in LLMC_DTYPES}:
        dtype = LLMC_DTYPES.get(tuple(header[:2]))
        if dtype is None or len(header) < 256 or size != LLMC_HEADER_BYTES + header[2] * np.dtype(dtype).itemsize:
            raise InputError(f"{path} has an llm.c header that does not fit its {size:,} bytes; write it again")
        return TokenFile(path, dtype, LLMC_HEADER_BYTES, header[2])
    if size % 2:
        raise InputError(f"{path} has an odd number of bytes, so it is not uint16 tokens; write it again")
    # Read as uint16, wider ids would pass for tokens with a near-zero between each two.
    if len(header) >= 32 and min(header) >= 0 and 0 < max(header) < 1 << 18:
        raise InputError(f"{path} seems to hold 32- or 64-bit ids, but a bare .bin is uint16; save it as .npy")
    return TokenFile(path, "<u2", 0, size // 2)


def survey(file: TokenFile) -> tuple[str, int]:
    """A hash of the ids, and the largest one."""

    def study() -> tuple[str, int]:
        digest, largest = hashlib.sha256(), 0
        for place, chunk in enumerate(file.chunks()):
            if chunk.min() < 0:
                position = place * CHUNK_TOKENS + int(chunk.argmin())
                raise InputError(f"{file.path}, token {position:,}: the id {chunk.min()} is negative; remove padding")
            digest.update(chunk.astype("<u4").data)
            largest = max(largest, int(chunk.max()))
        return digest.hexdigest(), largest

    digest, largest = remembered(file.path, "token ids", study)
    return digest, largest
