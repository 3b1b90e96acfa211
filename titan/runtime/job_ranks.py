"""Where the ranks of a job run, and which of them are at fault when some die or stay silent."""

import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from titan.runtime import torchrun
from titan.runtime.crash_notes import KILL_REMEDY, CrashNote, LocalRank
from titan.runtime.world import World
from titan.spec.failure import Failure, FailureKind
from titan.spec.lists import hosts_of, name_places

NODE_REMEDY = "check that node and the network"


class _RankInfo(NamedTuple):
    host: str
    node: int | None  # torchrun's number for it; without torchrun, each host is a node
    pid: int
    started: float
    note_path: str


class JobRanks:
    """One rank's view of all ranks. All ranks create it together."""

    def __init__(self, world: World, note: CrashNote) -> None:
        started = psutil.Process().create_time()
        everyone = world.gather(_RankInfo(socket.gethostname(), torchrun.place().node, os.getpid(), started, note.path))
        self.hosts = [info.host for info in everyone]  # by rank
        self.nodes = [f"{info.host}-{info.node}" for info in everyone]  # by rank; a host can run several nodes
        self.of_first_node = [rank for rank, node in enumerate(self.nodes) if node == self.nodes[0]]
        self.local = _find_local_ranks(world.rank, everyone)

    def name(self, ranks: Sequence[int]) -> str:
        """Returns the ranks and their hosts, for a message."""
        return name_places(ranks, self.hosts)

    def blame(self, kind: FailureKind, ranks: Sequence[int], cause: str, remedy: str) -> Failure:
        return Failure(kind, cause, remedy, ranks, hosts_of(ranks, self.hosts))

    def find_dead_local_rank(self) -> Failure | None:
        dead = [other for other in self.local.values() if not other.is_alive()]
        for other in dead:
            if failure := other.crash() or other.hang():
                return failure
        if not dead:
            return None
        ranks = [other.rank for other in dead]
        cause = f"{self.name(ranks)} died without an error message"
        return self.blame("rank_died", ranks, cause, f"if the launcher reports SIGKILL, {KILL_REMEDY}")

    def crash_stacks(self) -> str:
        """Returns the stacks that a crashed rank of this node left behind, if there is one."""
        return next((other.stacks() for other in self.local.values() if other.crash()), "")

    def silent_nodes(self, answered: Collection[int]) -> Failure | None:
        """Blames the nodes on which no rank answered the roll call."""
        live_nodes = {self.nodes[rank] for rank in answered}
        ranks = [rank for rank, node in enumerate(self.nodes) if node not in live_nodes]
        if not ranks:
            return None
        cause = f"{self.name(ranks)} stopped answering: the whole node died or is cut off"
        return self.blame("node_lost", ranks, cause, NODE_REMEDY)

    def first_node_cut_off(self, answered: Collection[int]) -> Failure | None:
        """Blames the first node if two or more other nodes all stay silent: one fault is likelier than many."""
        if len(set(self.nodes)) < 3 or {self.nodes[rank] for rank in answered} != {self.nodes[0]}:
            return None
        cause = f"no other node answers the first node ({self.name(self.of_first_node)}), so it is probably cut off"
        return self.blame("node_lost", self.of_first_node, cause, NODE_REMEDY)


def _find_local_ranks(own_rank: int, everyone: Sequence[_RankInfo]) -> dict[int, LocalRank]:
    """Returns the other ranks of this node. The start time tells one from a stranger with its id in a container."""
    own, found = everyone[own_rank], {}
    for rank, info in enumerate(everyone):
        if rank != own_rank and (info.host, info.node) == (own.host, own.node):
            with suppress(psutil.Error):
                process = psutil.Process(info.pid)
                if process.create_time() == info.started:
                    found[rank] = LocalRank(rank, process, info.note_path)
    return found
