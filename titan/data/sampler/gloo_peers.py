"""`Peers` over a gloo process group.

It avoids all-gather and all-to-all, for which each rank would send a message to every other rank.
"""

import pickle
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.distributed import ProcessGroup

from titan.data.sampler.peers import Peers, T


class GlooPeers(Peers):
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()

    def scatter(self, values: Sequence[T], root: int) -> T:
        if self.rank != root:
            size = np.empty(1, np.int64)
            self.exchange({}, {root: size})
            data = np.empty(size[0], np.uint8)
            self.exchange({}, {root: data})
            return pickle.loads(data.data)
        packed = {rank: _pickled(value) for rank, value in enumerate(values) if rank != root}
        self.exchange({rank: np.array([len(data)], np.int64) for rank, data in packed.items()}, {})
        self.exchange(packed, {})
        return values[root]

    def gather(self, count: int, root: int) -> list[int]:
        counts = np.empty((self.size if self.rank == root else 0, 1), np.int64)
        self.exchange({root: np.array([count], np.int64)}, dict(enumerate(counts)))
        return counts.ravel().tolist()

    def broadcast(self, value: T, root: int) -> T:
        data = _pickled(value if self.rank == root else None)
        size = torch.tensor([len(data)])
        self._group.broadcast(size, root).wait()
        data = data if self.rank == root else np.empty(int(size), np.uint8)
        self._group.broadcast(_bytes_of(data), root).wait()
        return value if self.rank == root else pickle.loads(data.data)

    def exchange(self, outgoing: Mapping[int, np.ndarray], incoming: Mapping[int, np.ndarray]) -> None:
        super().exchange(outgoing, incoming)
        works = []
        # All ranks use the same order, because gloo may connect on first use, and then a call waits for its peer.
        for rank in sorted({*incoming, *outgoing} - {self.rank}):
            if rank in incoming:
                works.append(self._group.recv([_bytes_of(incoming[rank])], rank, 0))
            if rank in outgoing:
                works.append(self._group.send([_bytes_of(outgoing[rank])], rank, 0))
        for work in works:
            work.wait()


def _pickled(value: object) -> np.ndarray:
    return np.frombuffer(bytearray(pickle.dumps(value)), np.uint8)


def _bytes_of(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8))
