"""Describes the hardware: its rates, the constants that say how much of them a job reaches, and its collectives.

A collective takes the latency of its steps around a ring, plus its bytes over the slower of the links that it uses:
those within a node and those between nodes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
    cores: int | None = None  # of a CPU node, if they were measured
    link: Link | None = None  # within a node
    network: Link | None = None  # between nodes, for each rank
    constants: Constants = field(default_factory=Constants)
    notes: tuple[str, ...] = ()  # where the figures come from
    fit: tuple[float, ...] = ()  # predicted time / measured time, for each case of the calibration
    fit_has_experts: tuple[bool, ...] = ()  # whether each of those cases is a MoE model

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
        """Returns a collective's seconds. `kinds` names the link entries to use within a node and between nodes."""
        if ranks == 1:
            return 0.0
        ranks_in_node = min(ranks, -(-self.ranks_per_node // stride))
        nodes, (within, between) = -(-ranks // ranks_in_node), kinds
        seconds, latency = [], 0.0
        if ranks_in_node > 1:
            assert self.link is not None
            seconds.append(message_bytes * (ranks - 1) / ranks / self.link.bytes_per_s[within])
            latency += (ranks - nodes) * self.link.latency_s[within]
        if nodes > 1:
            assert self.network is not None
            # A ring leaves each node once, over the adapters of all its ranks. In an all-to-all, every rank sends.
            leaving = 1 - ranks_in_node / ranks if collective == "all_to_all" else (1 - 1 / ranks) / ranks_in_node
            seconds.append(message_bytes * leaving / self.network.bytes_per_s[between])
            latency += nodes * self.network.latency_s[between]
        return (2 if collective == "all_reduce" else 1) * (latency + max(seconds)) / self.constants.links
