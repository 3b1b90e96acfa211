"""Opens the token files of other trainers: NumPy, Megatron, llm.c, litgpt, NeMo, datatrove and OLMo.

The type and the position of the ids come from the file's header or index, or else from the user.
"""

import csv
import logging
import struct
from collections import deque
from pathlib import Path

import numpy as np

from titan.data.file_hashes import cached_for_files
from titan.data.records.text_files import LFS_POINTER, ZSTD_MAGIC, open_text_file
from titan.data.sources.resolve import indexes_of
from titan.data.store.token_files import TokenFile
from titan.spec.errors import InputError
from titan.spec.files import read_text

log = logging.getLogger(__name__)

DTYPE_SETTING = "training.token_dtype (--token-dtype for `titan prepare`)"
# llm.c starts a file with 256 int32: a magic number, a version and the token count.
LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
NEMO_MAGIC = 278895051  # NeMo Automodel's kind of that header. The fourth number is the bytes of an id.
# Shared by Megatron, GPT-NeoX and litgpt; 9 and 10 are fairseq's. 6 and 7 are floats.
DTYPE_CODES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_FOREIGN_STARTS = {
    "a zip archive, as from torch.save or numpy.savez": (b"PK\x03\x04",),
    "a pickle, as from torch.save": (b"\x80\x02\x8a\x0a", b"\x80\x03cnumpy", b"\x80\x04\x95", b"\x80\x05\x95"),
    "compressed": (b"\x1f\x8b\x08", ZSTD_MAGIC, b"\xfd7zXZ"),
    "an HDF5 file": (b"\x89HDF",),
    "a GGUF file": (b"GGUF",),
    "a Parquet or Arrow file under another extension": (b"PAR1", b"ARROW1"),
}
_CONVERT = "load it with the library that wrote it, and save the ids with numpy.save"


def open_token_file(path: Path, dtype: str | None = None) -> TokenFile:
    """Finds the ids in a file. `dtype` applies only if the file does not state its own type."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(LLMC_HEADER_BYTES)
        if head.startswith(LFS_POINTER):
            raise InputError(f"{path} is only a Git LFS pointer; fetch the file with `git lfs pull`")
        stated = _from_header(path, head, size) or _from_index(path, size)
        if stated is None:
            return _open_raw(path, head, size, dtype)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}; check its permissions") from None
    if dtype and np.dtype(dtype).itemsize != np.dtype(stated.dtype).itemsize:
        log.warning("%s states %s ids, so token_dtype=%s does not apply to it", path, np.dtype(stated.dtype), dtype)
    return stated


def _checked_size(path: Path, size: int, stated_by: str, dtype: str | None, offset: int, count: int) -> TokenFile:
    """Returns the file as its header or index describes it, and raises if its size disagrees."""
    if dtype is None or size != offset + count * np.dtype(dtype).itemsize:
        raise InputError(f"{path} has {stated_by} that does not fit its {size:,} bytes; copy or write the data again")
    return TokenFile(path, dtype, offset, count)


def _dtype_of_code(path: Path, version: int, code: int) -> str:
    if version != 1:
        raise InputError(f"{path} has format version {version}, and titan reads 1; {_CONVERT}")
    if code not in DTYPE_CODES:
        found = "floating-point numbers" if code in (6, 7) else "an unknown type"
        raise InputError(f"{path} states {found} (code {code}), not token ids; write the ids as integers")
    return DTYPE_CODES[code]


def _int32s(head: bytes) -> list[int]:
    return np.frombuffer(head, "<i4", len(head) // 4).tolist()


def _from_header(path: Path, head: bytes, size: int) -> TokenFile | None:
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _open_npy(path)
    if head.startswith(b"LITPKDS"):
        version, code, count = struct.unpack_from("<QBQ", head.ljust(24, b"\0"), 7)
        return _checked_size(path, size, "a litgpt header", _dtype_of_code(path, version, code), 24, count)
    magic, version, count, width = _int32s(head.ljust(16, b"\0"))[:4]
    if magic == NEMO_MAGIC:
        return _checked_size(path, size, "a NeMo header", {2: "<u2", 4: "<u4"}.get(width), LLMC_HEADER_BYTES, count)
    if magic in {known for known, _ in LLMC_DTYPES}:
        return _checked_size(path, size, "an llm.c header", LLMC_DTYPES.get((magic, version)), LLMC_HEADER_BYTES, count)
    # llm.c and its forks take a date for each new kind of file.
    if 20230000 < magic < 20400000 and head[128:] == bytes(LLMC_HEADER_BYTES - 128):
        raise InputError(
            f"{path} has an llm.c header of another kind than token ids ({magic}); leave it out with a glob"
        )
    return None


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


def _from_index(path: Path, size: int) -> TokenFile | None:
    for index in filter(Path.exists, indexes_of(path)):
        if index.suffix == ".idx":
            return _from_megatron_index(path, size, index)
        try:
            count = _stated_count(index)
        except (ValueError, IndexError, csv.Error):
            raise InputError(f"{index} does not state a count of tokens; restore it or remove it") from None
        dtype = {2 * count: "<u2", 4 * count: "<u4"}.get(size)
        return _checked_size(path, size, f"an index ({index.name}, {count:,} tokens)", dtype, 0, count)
    return None


def _stated_count(index: Path) -> int:
    """Returns the number of tokens that an index of datatrove or dolma states."""
    if index.suffix == ".index":  # datatrove: where each document ends, as uint64
        length = index.stat().st_size
        return int(np.fromfile(index, "<u8", offset=length - 8)[0]) if length else 0
    if index.suffix == ".metadata":  # datatrove: the tokenizer, then the count
        return int(read_text(index).splitlines()[1])

    def last_end() -> int:  # dolma, for OLMo: a row for each document, starting with where it starts and ends
        with open_text_file(index) as file:
            last = deque(filter(None, csv.reader(file)), maxlen=1)
        return int(last[0][1]) if last else 0

    return int(cached_for_files([index], "last end", last_end))


def _from_megatron_index(path: Path, size: int, index: Path) -> TokenFile | None:
    with index.open("rb") as file:
        head, length = file.read(34).ljust(34, b"\0"), index.stat().st_size
        if head.startswith((b"TNTIDX", b"HUFFIDX")):
            # fairseq's lazy files hold each id plus one and Megatron's do not, under the same mark.
            raise InputError(
                f"{index} is a lazy, cached or Huffman index of fairseq or Megatron; write the data with "
                "--dataset-impl mmap"
            )
        if not head.startswith(b"MMIDIDX"):
            return None
        version, code, sequences = struct.unpack_from("<QBQ", head, 9)
        dtype = _dtype_of_code(index, version, code)
        # Next come the lengths (int32) and byte offsets (int64). Only Megatron has a count of documents before them.
        start = 26 if length == 26 + 12 * sequences else 34
        if length < start + 12 * sequences:
            raise InputError(f"{index} is cut short; copy or write it again")
        end = 0
        if sequences:
            file.seek(start + 4 * (sequences - 1))
            end = int.from_bytes(file.read(4), "little") * np.dtype(dtype).itemsize
            file.seek(start + 12 * sequences - 8)
            end += int.from_bytes(file.read(8), "little")
    return _checked_size(path, size, f"an index ({index.name})", dtype, 0, end // np.dtype(dtype).itemsize)


def _open_raw(path: Path, head: bytes, size: int, dtype: str | None) -> TokenFile:
    """Opens a file with no header and no index, after checking that it is not of another known format."""
    if foreign := _foreign_format(path, head, size):
        raise InputError(f"{path} is {foreign}, not bare token ids; {_CONVERT}")
    if not dtype and size and path.suffix.lower() != ".bin":
        raise InputError(
            f"{path} has no header or index that states the type of its ids; give it with {DTYPE_SETTING}: usually "
            "uint16 for a vocabulary of up to 65,536, else uint32"
        )
    kind = np.dtype(dtype or "uint16").newbyteorder("<")
    if size % kind.itemsize:
        found = "an odd number of" if size % 2 else f"{size:,}"
        raise InputError(f"{path} has {found} bytes, so it is not {kind} tokens; copy it again, or set {DTYPE_SETTING}")
    if (wider := _likely_wider_type(head)) and np.dtype(wider).itemsize > kind.itemsize:
        if not dtype:
            raise InputError(f"{path} seems to hold {wider} ids, and does not say; set {DTYPE_SETTING}")
        log.warning("%s seems to hold %s ids, but is read as token_dtype=%s says", path, wider, dtype)
    return TokenFile(path, kind.str, 0, size // kind.itemsize)


def _likely_wider_type(head: bytes) -> str | None:
    """Returns "int32" or "int64" if the first bytes look like ids of that type, with perhaps negative padding.

    Read as a narrower type, such ids would seem to be valid tokens with zeros between them.
    """
    words = _int32s(head)
    if len(words) < 32 or min(words) < -100 or max(words) >= 1 << 18 or not any(words):
        return None
    return "int64" if set(words[1::2]) <= {0, -1} else "int32"


def _foreign_format(path: Path, head: bytes, size: int) -> str | None:
    """Returns the name of the file's format, if it is a known one that does not hold plain ids."""
    if found := next((name for name, starts in _FOREIGN_STARTS.items() if head.startswith(starts)), None):
        return found
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < size:
        return "a safetensors file"
    # These start with a count of samples, then where each starts and where the last one ends, all as uint32.
    samples, first = struct.unpack_from("<II", head.ljust(8, b"\0"))
    is_chunk = samples and 4 * (samples + 2) <= first <= size
    if is_chunk and np.fromfile(path, "<u4", 1, offset=4 * (samples + 1))[0] == size:
        return "a chunk of litdata or a shard of MosaicML Streaming (MDS)"
    return None
