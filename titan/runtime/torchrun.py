"""Reads this process's place in a job from torchrun's environment variables. No torch."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from titan.spec.errors import InputError

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")


class Place(NamedTuple):
    """The values of `VARIABLES`, in the same order. The defaults are those of a process on its own."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = None
    node: int | None = None
    nodes: int = 1

    @property
    def node_rank(self) -> int:
        """The number of this node, also under a scheduler that only sets RANK and WORLD_SIZE."""
        return self.rank // (self.local_size or 1) if self.node is None else self.node

    @property
    def node_count(self) -> int:
        return self.size // (self.local_size or 1) if self.node is None else self.nodes


@dataclass(frozen=True)
class Nodes:
    """This node's place in a job of several nodes."""

    count: int
    rank: int
    endpoint: str  # host:port on the first node


def place() -> Place:
    given = zip(Place._fields, map(os.environ.get, VARIABLES), strict=True)
    return Place(**{field: int(value) for field, value in given if value and value.isdecimal()})


def started_this() -> bool:
    """Whether torchrun, or titan's launcher, started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_worker(asks_for_ranks: object = False) -> bool:
    """Whether this process already is one of a job's ranks, so that the command must not start any.

    `asks_for_ranks` is true if the command line has --nproc or --nnodes.
    """
    if not started_this():
        # Some schedulers set only RANK and WORLD_SIZE, for one process on each node that may start ranks of its own.
        return place().size > 1 and not asks_for_ranks
    if asks_for_ranks:
        raise InputError("torchrun has already started the ranks; leave out --nproc and --nnodes, or drop torchrun")
    return True
