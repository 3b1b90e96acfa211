"""Writes and reads tensors in the files of PyTorch's distributed checkpoint (DCP).

DCP writes the files, so PyTorch's tools can read them. But DCP's reader would unpickle `.metadata` and a header for
each tensor, which can run code. So the same index is also written as JSON, and the reader here uses only that and the
tensors' raw bytes.
"""

import io
import json
import os
import struct
import warnings
import zipfile
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX, FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from titan.checkpoint.manifest import Checkpoint, Checksum, new_digest
from titan.runtime.dtypes import dtype_name
from titan.runtime.progress import note_progress
from titan.runtime.remote import Url
from titan.spec.errors import InputError, TitanError
from titan.spec.files import read_json_object
from titan.torch_private import StorageInfo
from titan.torch_private.patches import local_corner

INDEX_NAME = "tensors.json"
_REMEDY = "restore the checkpoint from a copy, or use another step"
_FLOATS = ("float64", "float32", "bfloat16", "float16", "complex64", "complex128")
DTYPES = {name: getattr(torch, name) for name in (*_FLOATS, "uint8", "int8", "int16", "int32", "int64", "bool")}


# Takes a file's name, and yields a function that appends bytes to it.
Upload = Callable[[str], AbstractContextManager[Callable[[Any], None]]]


class Piece(NamedTuple):
    """A rectangular part of a tensor: its values, its offsets in the whole, and the whole's shape."""

    values: Tensor
    corner: tuple[int, ...]
    whole: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Returns this rank's part of `tensor`, sharing its memory."""
        if isinstance(tensor, DTensor):
            return cls(tensor.to_local(), local_corner(tensor), tuple(tensor.shape))
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def box(self) -> tuple[slice, ...]:
        """Where the piece lies in the whole."""
        return tuple(slice(start, start + size) for start, size in zip(self.corner, self.values.shape, strict=True))


def write_pieces(
    pieces: Mapping[str, Piece],
    folder: Path,
    group: dist.ProcessGroup,
    dtype: torch.dtype | None = None,
    upload: Upload | None = None,
    exact: Collection[str] = (),
) -> dict[str, Checksum]:
    """Writes the pieces, and returns the checksums of this rank's files. All ranks of `group` must call it.

    A piece that several ranks hold is written once. One piece at a time is copied to host memory, and converted to
    `dtype` if that is given and `exact` does not name it. With `upload`, the tensors go there, and only the indexes
    go into `folder`.
    """
    files = _SummingFiles(upload)
    writer = _Writer(folder, overwrite=False, sync_files=False)  # `_synced` does that
    writer.fs = files
    dcp.save({}, storage_writer=writer, planner=_Planner(pieces, dtype, exact), process_group=group)
    return files.checksums


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece], dtype: torch.dtype | None, exact: Collection[str]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces, self._dtype, self._exact = pieces, dtype, exact

    def _type_of(self, name: str) -> torch.dtype:
        own = self._pieces[name].values.dtype
        return self._dtype if self._dtype and own.is_floating_point and name not in self._exact else own

    def create_local_plan(self) -> SavePlan:
        held = ((name, piece) for name, piece in self._pieces.items() if piece.values.numel())
        return SavePlan([_write_item(name, piece, self._type_of(name)) for name, piece in held])

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        piece = self._pieces[write_item.index.fqn]
        values = piece.values.detach().to("cpu", self._type_of(write_item.index.fqn)).contiguous()
        # For a view, `torch.save` would write the whole underlying storage.
        return values if values.untyped_storage().nbytes() == values.nbytes else values.clone()


def _write_item(name: str, piece: Piece, dtype: torch.dtype) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(piece.corner), piece.values.shape)
    data = TensorWriteData(chunk, TensorProperties(dtype), torch.Size(piece.whole))
    return WriteItem(MetadataIndex(name, piece.corner), WriteItemType.SHARD, tensor_data=data)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """Writes the same file as DCP. DCP's own loop keeps every tensor's host copy until the file is complete."""
        name, results = f"{plan.storage_data.prefix}0{DEFAULT_SUFFIX}", []
        with self.fs.create_stream(Path(self.path) / name, "wb") as file:
            for item in plan.items:
                offset = file.tell()
                torch.save(planner.resolve_data(item), cast(IO[bytes], file))
                length = file.tell() - offset
                results.append(WriteResult(item.index, length, StorageInfo(name, offset, length)))
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        places = {result.index: result.storage_data for of_a_rank in results for result in of_a_rank}
        index = {
            name: {
                "dtype": dtype_name(tensor.properties.dtype),
                "shape": tensor.size,
                "pieces": [
                    [chunk.offsets, chunk.sizes, place.relative_path, place.offset, place.length]
                    for chunk in tensor.chunks
                    for place in [places[MetadataIndex(name, chunk.offsets)]]
                ],
            }
            for name, tensor in metadata.state_dict_metadata.items()
        }
        with self.fs.create_stream(Path(self.path) / INDEX_NAME, "wb") as file:
            file.write(json.dumps(index, separators=(",", ":")).encode())


class _SummingFiles(FileSystem):
    """Computes each file's checksum while it is written, so that nothing has to be read back."""

    def __init__(self, upload: Upload | None) -> None:
        self.checksums: dict[str, Checksum] = {}
        self._upload = upload

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[io.IOBase, None, None]:
        name = Path(path).name
        with self._upload(name) if self._upload and name.endswith(DEFAULT_SUFFIX) else _synced(path) as write:
            file = _SummingFile(write)
            try:
                yield file
            except RuntimeError as error:  # torch.save hides a failed write behind an error of its own
                raise file.failure or error from None
        self.checksums[name] = Checksum(file.size, file.digest.hexdigest())

    def rename(self, path: Any, new_path: Any) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


@contextmanager
def _synced(path: Path) -> Generator[Callable[[Any], object], None, None]:
    with open(path, "wb") as file:
        yield file.write
        file.flush()
        os.fsync(file.fileno())


class _SummingFile(io.RawIOBase):
    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self.digest, self.size = new_digest(), 0
        self.failure: Exception | None = None

    def write(self, data: Any, /) -> int:
        try:
            self._write(data)
        except (OSError, TitanError) as error:
            self.failure = error
            raise
        self.digest.update(data)
        written = memoryview(data).nbytes
        self.size += written
        return written

    def tell(self) -> int:
        return self.size


class TensorReader:
    """Reads any part of any tensor, however it was sharded when it was saved."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._index = read_json_object(checkpoint.local_folder([INDEX_NAME]) / INDEX_NAME, _REMEDY)

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        with self._explained(INDEX_NAME):
            return {name: tuple(entry["shape"]) for name, entry in self._index.items() if name.startswith(prefix)}

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def read(self, name: str) -> Tensor:
        with self._explained(name):
            whole = torch.empty(self._index[name]["shape"], dtype=DTYPES[self._index[name]["dtype"]])
        self.fill(name, Piece.of(whole))
        return whole

    def fill(self, name: str, target: Piece) -> None:
        with self._explained(name):
            entry, filled = self._index[name], 0
            if tuple(entry["shape"]) != target.whole:
                raise ValueError(f"its shape is {entry['shape']}, not {list(target.whole)}")
            for corner, sizes, file, offset, length in entry["pieces"]:
                shared = [
                    range(max(a, b), min(a + m, b + n))
                    for a, m, b, n in zip(corner, sizes, target.corner, target.values.shape, strict=True)
                ]
                if all(shared):
                    stored = self._values(file, offset, length, DTYPES[entry["dtype"]]).view(sizes)
                    part = target.values[_within(shared, target.corner)]
                    filled += part.copy_(stored[_within(shared, corner)]).numel()
                    note_progress()
            if filled != target.values.numel():
                raise ValueError("its pieces do not cover it")

    def _values(self, file: str, offset: int, length: int, dtype: torch.dtype) -> Tensor:
        """Reads one piece. `torch.save` wrote an uncompressed zip archive, whose member `data/0` is the tensor's
        memory.
        """
        if file not in self._checkpoint.manifest.files:
            raise ValueError(f"{file} is not among the checkpoint's files")
        if isinstance(path := self._checkpoint.folder / file, Url):
            archive = path.read_bytes(offset, offset + length)
        else:
            with path.open("rb") as stream:
                stream.seek(offset)
                archive = stream.read(length)
        (member,) = (m for m in zipfile.ZipFile(io.BytesIO(archive)).infolist() if m.filename.endswith("/data/0"))
        # The bytes follow a 30-byte header, which ends with the lengths of two fields that lie between.
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", archive, member.header_offset + 26))
        with warnings.catch_warnings(action="ignore"):  # that the buffer is read-only
            return torch.frombuffer(archive, dtype=dtype, offset=start, count=member.file_size // dtype.itemsize)

    @contextmanager
    def _explained(self, name: str) -> Generator[None, None, None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, zipfile.BadZipFile) as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"cannot read {name} from {self._checkpoint.folder} ({cause}); {_REMEDY}") from None


def _within(box: list[range], corner: Any) -> tuple[slice, ...]:
    return tuple(slice(span.start - origin, span.stop - origin) for span, origin in zip(box, corner, strict=True))
