"""Describes the hardware: its rates, the constants that say how much of them a job reaches, and its collectives.

A collective takes the latency of its steps around a ring, plus its bytes over the slower of the links that it uses:
those within a domain, and the network between domains. A domain is one node, unless NVLink joins several nodes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from titan.plan.domains import Spread, nodes_in_each_domain, worst_spread

RINGS = ("all_gather", "reduce_scatter", "all_reduce")
# The rest is for the CUDA context and NCCL, or for the operating system, and covers the prediction's error.
_USABLE_GPU_MEMORY, _USABLE_HOST_MEMORY = 0.93, 0.9
# Reserved memory divided by the bytes of the tensors, with the expandable segments that titan turns on for CUDA.
EXPANDABLE_ALLOCATOR = 1.05
# The share of a link's advertised rate that a large collective reaches.
LINK_SHARE = 0.8


@dataclass(frozen=True)
class Constants:
    """The constants that `calibrate.py` fits to measured runs."""

    matmul: float = 0.8  # a model's matmuls, as a share of the device's best one
    attention: float = 0.6  # the attention kernel, as a share of the same
    pointwise: float = 0.75  # kernels on activations, as a share of the memory bandwidth
    streaming: float = 0.8  # the optimizer and FSDP's copies, as a share of the same
    links: float = 1.0  # collectives in a step, as a share of their rate alone
    lockstep: float = 1.0  # the speed of ranks that wait for each other, as a share of that of one alone
    operator_us: float = 10.0  # the host's time for one operator
    allocator: float = 1.13  # reserved memory / bytes of the tensors; a GPU starts from EXPANDABLE_ALLOCATOR


@dataclass(frozen=True)
class Link:
    """The speed of a link, by collective. Only a measured link can have an entry for "all_to_all"."""

    latency_s: Mapping[str, float]  # of one step around a ring
    bytes_per_s: Mapping[str, float]  # bus bandwidth


def advertised_link(gb_per_s: float, across_nodes: bool) -> Link:
    figures = (5e-6 if across_nodes else 2e-6, LINK_SHARE * gb_per_s * 1e9)
    return Link(*(dict.fromkeys(RINGS, figure) for figure in figures))


@dataclass(frozen=True, eq=False)
class Cluster:
    """The hardware of a job. Rates and memory are those of one GPU, or of a whole CPU node."""

    name: str
    gpu: bool
    dtype: str | None  # the dtype that the matmul rates hold for; None means any
    peak_flops_per_s: float  # the denominator of MFU
    matmul_flops_per_s: float
    float8_speedup: float | None  # by the datasheet
    memory_bytes_per_s: float
    memory_bytes: float
    ranks_per_node: int = 8
    nodes_per_domain: int = 1  # the nodes that `link` joins
    placed_ranks: int | None = None  # the size of the job that `placed` has laid out in the domains
    cores: int | None = None  # of a CPU node, if they were measured
    link: Link | None = None  # within a domain
    network: Link | None = None  # between domains, for each rank
    constants: Constants = field(default_factory=Constants)
    notes: tuple[str, ...] = ()  # where the figures come from
    fit: tuple[float, ...] = ()  # predicted time / measured time, for each case of the calibration
    fit_kinds: tuple[str, ...] = ()  # the `PlannedJob.kind` of each of those cases

    @property
    def ranks_per_domain(self) -> int:
        return self.ranks_per_node * self.nodes_per_domain

    def share(self, ranks: int) -> float:
        """Returns the share of the rates and the memory that one of `ranks` ranks gets."""
        return 1.0 if self.gpu else 1 / min(ranks, self.ranks_per_node)

    @property
    def usable_share(self) -> float:
        return _USABLE_GPU_MEMORY if self.gpu else _USABLE_HOST_MEMORY

    def usable_bytes(self, ranks: int) -> float:
        return self.usable_share * self.memory_bytes * self.share(ranks)

    def collective_s(self, collective: str, message_bytes: float, ranks: int, stride: int, fsdp: bool = False) -> float:
        """Returns the seconds of a collective. `message_bytes` is the whole buffer, and the group's ranks are `stride`
        apart.
        """
        return self._seconds(collective, message_bytes, ranks, stride, (self._equivalent_ring(collective, fsdp),) * 2)

    def expert_all_to_all_s(self, message_bytes: float, ranks: int) -> float:
        """Returns the seconds of an all-to-all among adjacent ranks, at its measured rate if a link has one."""
        other, links = self._equivalent_ring("all_to_all", fsdp=False), (self.link, self.network)
        kinds = ["all_to_all" if link and "all_to_all" in link.bytes_per_s else other for link in links]
        return self._seconds("all_to_all", message_bytes, ranks, 1, kinds)

    def _equivalent_ring(self, collective: str, fsdp: bool) -> str:
        """Returns the ring collective whose latency and bandwidth are used for `collective`."""
        if not self.gpu and (fsdp or collective == "all_to_all"):
            return "all_reduce"  # the only one that gloo also runs without extra copies
        return "all_gather" if collective == "all_to_all" else collective

    def _seconds(self, collective: str, message_bytes: float, ranks: int, stride: int, kinds: Sequence[str]) -> float:
        """Returns a collective's seconds. `kinds` names the link entries to use within a domain and between them."""
        if ranks == 1:
            return 0.0
        (together, domains), (within, between) = self._spread(ranks, stride), kinds
        seconds, latency = [], 0.0
        if ranks > domains:
            assert self.link is not None
            seconds.append(message_bytes * (ranks - 1) / ranks / self.link.bytes_per_s[within])
            latency += (ranks - domains) * self.link.latency_s[within]
        if domains > 1:
            assert self.network is not None
            # A ring leaves each domain once, over the adapters of all its ranks. In an all-to-all, every rank sends.
            leaving = 1 - together / ranks if collective == "all_to_all" else (1 - 1 / ranks) / together
            seconds.append(message_bytes * leaving / self.network.bytes_per_s[between])
            latency += domains * self.network.latency_s[between]
        return (2 if collective == "all_reduce" else 1) * (latency + max(seconds)) / self.constants.links

    def _spread(self, ranks: int, stride: int) -> Spread:
        if self.nodes_per_domain > 1:
            return worst_spread(ranks, stride, self.ranks_per_domain, self.placed_ranks or ranks * stride)
        together = min(ranks, -(-self.ranks_per_node // stride))  # a group is taken to begin where a node does
        return Spread(together, -(-ranks // together))


@lru_cache(maxsize=256)
def placed(cluster: Cluster, ranks: int) -> Cluster:
    """Returns the part of `cluster` that a job of `ranks` ranks uses, which may be less than all of each domain."""
    if cluster.nodes_per_domain == 1:
        return cluster
    nodes = nodes_in_each_domain(-(-ranks // cluster.ranks_per_node), cluster.nodes_per_domain)
    return replace(cluster, nodes_per_domain=nodes, placed_ranks=ranks)
