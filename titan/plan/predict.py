"""Joins the memory and time models into one prediction, with the figures that a run's record has."""

from dataclasses import dataclass, field
from functools import cached_property

from titan.plan.cluster import Cluster
from titan.plan.job import BYTES, PlannedJob
from titan.plan.memory import PlannedMemory, rank_memory
from titan.plan.module_times import Seconds
from titan.plan.speed import step_seconds
from titan.spec.errors import ConfigError, InputError
from titan.spec.hardware import utilization

# The memory of Python and PyTorch themselves, which is part of a CPU rank's resident size.
PROCESS_BYTES = 350 * 2**20


@dataclass(frozen=True)
class Prediction:
    """A job's predicted speed and memory on a cluster. Each is computed when it is first read."""

    job: PlannedJob
    cluster: Cluster
    _by_rank: dict[int, PlannedMemory] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def seconds(self) -> Seconds:
        return step_seconds(self.job, self.cluster)

    @cached_property
    def memory(self) -> PlannedMemory:
        """The memory of the rank that needs the most."""
        return max(map(self._rank_memory, self.job.pipeline_ranks), key=self._peak_bytes)

    def _rank_memory(self, pipeline_rank: int) -> PlannedMemory:
        if pipeline_rank not in self._by_rank:
            self._by_rank[pipeline_rank] = rank_memory(self.job, pipeline_rank)
        return self._by_rank[pipeline_rank]

    def _peak_bytes(self, memory: PlannedMemory) -> int:
        process = 0 if self.cluster.gpu else PROCESS_BYTES
        return process + round(self.cluster.constants.allocator * sum(memory.parts.values()))

    @property
    def step_time_s(self) -> float:
        return sum(self.seconds)

    @property
    def tokens_per_s_per_device(self) -> float:
        return self.job.layout.tokens_per_step / self.job.layout.world_size / self.step_time_s

    def mfu(self, causal: bool = False) -> float:
        layout = self.job.layout
        peak = self.cluster.peak_flops_per_s * self.cluster.share(layout.world_size)
        return utilization(self.job.flops_per_token(causal), self.tokens_per_s_per_device, peak)

    @property
    def peak_memory_bytes(self) -> int:
        """The peak as a record gives it: reserved memory on a GPU, and resident memory on a CPU."""
        return self._peak_bytes(self.memory)

    @property
    def memory_parts(self) -> dict[str, int]:
        return self.memory.parts | {"overhead": self.peak_memory_bytes - sum(self.memory.parts.values())}

    @property
    def fits(self) -> bool:
        usable = self.cluster.usable_bytes(self.job.layout.world_size)
        return all(self._peak_bytes(self._rank_memory(rank)) <= usable for rank in self.job.pipeline_ranks)


def predict(job: PlannedJob, cluster: Cluster) -> Prediction:
    """Returns the job's prediction. Raises `InputError` if the cluster lacks a rate that the job needs."""
    ranks = job.layout.world_size
    if cluster.dtype is not None and BYTES[cluster.dtype] != job.sizes.dtype_bytes:
        raise InputError(
            f"the matmul rate of {cluster.name} is for {cluster.dtype}",
            remedy=f"set training.mixed_precision_param="
            f'"{cluster.dtype}", or give the other type\'s rate in --peak-tflops',
        )
    if job.has_float8 and not job.config.quantize.linear.float8.emulate and not cluster.float8_speedup:
        raise InputError(
            f"{cluster.name} has no known float8 rate",
            remedy="remove float8 from model.converters, or give --float8-tflops",
        )
    for link, needed, flag, where in (
        (cluster.link, min(ranks, cluster.ranks_per_domain) > 1, "--link-gb-per-s", "within a node"),
        (cluster.network, ranks > cluster.ranks_per_domain, "--network-gbit-per-s", "between nodes"),
    ):
        if needed and link is None:
            raise InputError(
                f"{ranks} ranks of {cluster.name} need the speed of the links {where}",
                remedy=f"give {flag}, or --calibrate with a record of `titan machine` that used them",
            )
    if job.config.parallelism.enable_async_tensor_parallel and (
        cluster.ranks_per_node % job.layout.tp or not cluster.gpu
    ):
        raise ConfigError(
            f"parallelism.enable_async_tensor_parallel needs each group of {job.layout.tp} ranks on the GPUs of one "
            "node",
            remedy="turn it off or change the degree",
        )
    return Prediction(job, cluster)
