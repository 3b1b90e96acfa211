"""This process's place in a job, as torchrun's variables give it. No torch."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from titan.spec.errors import InputError

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = None
    node: int | None = None
    nodes: int = 1


@dataclass(frozen=True)
class Nodes:
    count: int
    rank: int
    endpoint: str  # host:port on the first node


def place() -> Place:
    given = zip(Place._fields, map(os.environ.get, VARIABLES), strict=True)
    return Place(**{field: int(value) for field, value in given if value and value.isdecimal()})


def started_this() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_worker(asks_for_ranks: object = False) -> bool:
    """Whether something else has started the ranks, so that the command must not."""
    if not started_this():
        # Some schedulers set RANK and WORLD_SIZE alone, for a process a node that may start ranks of its own.
        return place().size > 1 and not asks_for_ranks
    if asks_for_ranks:
        raise InputError("torchrun has already started the ranks; leave out --nproc and --nnodes, or drop torchrun")
    return True
