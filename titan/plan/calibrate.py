"""Fits the planner's constants to measured runs.

The constants of the time model come from a least-squares fit of log step times, with a prior that holds each near its
default. The allocator's overhead is measured memory divided by predicted memory.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from pydantic import TypeAdapter

from titan.plan.cluster import Cluster, Constants
from titan.plan.hardware import positive
from titan.plan.job import PlannedJob, check_plannable, describe_job
from titan.plan.predict import PROCESS_BYTES, Prediction, predict
from titan.spec.config import JobConfig
from titan.spec.errors import InputError
from titan.spec.hardware import GIB
from titan.spec.load import with_overrides
from titan.spec.record import RunRecord
from titan.spec.shapes import DecoderShape

# The priors: the expected distance of each constant from its default, as a logarithm. With few cases, they keep a
# constant at its default if the cases say nothing about it.
_PRIOR_WIDTHS = {"matmul": 0.3, "attention": 0.5, "pointwise": 0.5, "streaming": 0.3, "links": 0.5, "lockstep": 0.1}
_PRIOR_WIDTHS |= {"operator_us": 1.0}
# Nothing beats the best matmul by more than its measurement error. Without a bound, the fit trades it against traffic.
_CEILINGS = {"matmul": 1.05, "attention": 1.05, "lockstep": 1.001}
_NOISE = 0.03  # the expected distance of a measured time from the model's, as a logarithm
# Below these sizes of tensors, a peak is mostly workspaces and libraries, which do not grow with the job.
_LEAST_TENSOR_BYTES_GPU, _LEAST_TENSOR_BYTES_CPU = 2 * GIB, GIB // 8


@dataclass(frozen=True)
class Observation:
    """One measured job, with the medians over its launches."""

    job: PlannedJob
    step_time_s: float
    peak_memory_bytes: float | None = None
    ranks_per_node: int | None = None
    cores: int | None = None  # of a CPU node, that the run used
    run: str = ""  # the id of one launch

    def prediction(self, cluster: Cluster) -> Prediction:
        """Returns the prediction for this job on the part of `cluster` that the run used."""
        used = self.cores / cluster.cores if self.cores and cluster.cores else 1.0
        as_run = replace(
            cluster,
            ranks_per_node=self.ranks_per_node or cluster.ranks_per_node,
            matmul_flops_per_s=cluster.matmul_flops_per_s * used,
            memory_bytes_per_s=cluster.memory_bytes_per_s * used,
        )
        try:
            return predict(self.job, as_run)
        except InputError as error:
            raise _cannot_calibrate(self.run, error) from None


def _cannot_calibrate(run: str, error: InputError) -> InputError:
    """Returns `error` with another remedy, because its own is for a job that has not run yet."""
    return InputError(f"the run {run} cannot calibrate: {error.cause}", remedy="leave it out")


def observe(records: Sequence[RunRecord]) -> list[Observation]:
    """Groups the records of training runs by their job, and returns one observation for each job."""
    cases: dict[str, list[Observation]] = defaultdict(list)
    for record in records:
        one = _observation(record)
        work = one.job.config.model_dump(mode="json", include=_DECIDES_THE_WORK, exclude={"training": {"steps"}})
        work["adapters"] = [(block.adapters, block.adapter_dropout) for block in one.job.blocks]
        work["balanced"] = one.job.config.debug.moe_force_load_balance
        cases[json.dumps([work, one.job.layout.world_size, one.ranks_per_node, one.cores])].append(one)
    return [
        replace(
            launches[0],
            step_time_s=median(one.step_time_s for one in launches),
            peak_memory_bytes=median(one.peak_memory_bytes or 0 for one in launches),
        )
        for launches in cases.values()
    ]


_DECIDES_THE_WORK = {"model", "training", "optimizer", "parallelism", "activation_checkpoint", "compile", "quantize"}


def _observation(record: RunRecord) -> Observation:
    try:
        config = JobConfig.model_validate(record.config)
        if config.is_chat:
            raise InputError("it is an SFT run, which skips work that the planner counts")
        check_plannable(config, pipelined=config.parallelism.pipeline_parallel_degree > 1)
        # On a GPU without bfloat16, "auto" was float32.
        config = with_overrides(config, {"training.mixed_precision_param": record.applied["dtype"]})
        shape = TypeAdapter(DecoderShape).validate_python(record.applied["shape"])
        ranks, gpu = record.environment["world_size"], record.applied["device"] != "cpu"
        local, job = positive(ranks // record.environment["nodes"]), describe_job(config, shape, ranks, gpu)
        seconds = job.layout.tokens_per_step / ranks / record.summary["tokens_per_s_per_device"]
        cores = None if gpu else local * positive(record.environment["threads"])
        peak = record.summary.get("peak_memory_bytes")
        return Observation(job, seconds, positive(peak) if peak else None, local, cores, record.id)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise InputError(f"the run {record.id} cannot calibrate: it is damaged ({cause}); remove it") from None
    except InputError as error:
        raise _cannot_calibrate(record.id, error) from None


def calibrate(cluster: Cluster, observations: Sequence[Observation]) -> Cluster:
    """Returns `cluster` with its constants fitted to `observations`."""
    from scipy.optimize import least_squares

    defaults = Constants()

    def with_constants(steps: Sequence[float]) -> Cluster:
        values = {
            name: getattr(defaults, name) * math.exp(spread * step)
            for (name, spread), step in zip(_PRIOR_WIDTHS.items(), steps, strict=True)
        }
        return replace(cluster, constants=replace(defaults, **values))

    def residuals(steps: Sequence[float]) -> list[float]:
        trial = with_constants(steps)
        return [
            *(math.log(one.prediction(trial).step_time_s / one.step_time_s) / _NOISE for one in observations),
            *steps,
        ]

    most = [
        math.log(_CEILINGS.get(name, 1e6) / getattr(defaults, name)) / spread for name, spread in _PRIOR_WIDTHS.items()
    ]
    fitted = with_constants(least_squares(residuals, [-0.1] * len(_PRIOR_WIDTHS), bounds=(-20, most)).x)
    process = 0 if cluster.gpu else PROCESS_BYTES
    pairs = [
        (one.peak_memory_bytes - process, sum(one.prediction(cluster).memory.parts.values()))
        for one in observations
        if one.peak_memory_bytes
    ]
    if not any(pair[1] >= (_LEAST_TENSOR_BYTES_GPU if cluster.gpu else _LEAST_TENSOR_BYTES_CPU) for pair in pairs):
        return fitted
    # The ratio of the sums, so that a tiny job, whose memory is all overhead, has little weight.
    ratio = sum(pair[0] for pair in pairs) / sum(pair[1] for pair in pairs)
    return replace(fitted, constants=replace(fitted.constants, allocator=max(ratio, 1.0)))
