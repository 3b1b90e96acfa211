"""Gives each prediction a range, from the planner's errors on measured runs. The manual lists those errors."""

from typing import NamedTuple

from titan.plan.cluster import Cluster
from titan.plan.predict import Prediction

Range = tuple[float, float]


class Evidence(NamedTuple):
    """The lowest and highest ratio of predicted to measured speed, rounded outward, and their source."""

    least: float
    most: float
    basis: str


_DATA_PARALLEL = Evidence(0.91, 1.32, "spans the planner's errors on measured runs of this kind")
_OTHER_JOBS = Evidence(
    0.71,
    1.32,
    "also spans three published runs of other trainers, as no run of titan with experts, a sliding window, TP, CP, PP "
    "or over 64 GPUs has checked the planner",
)
_LORA = _OTHER_JOBS._replace(
    basis="is that of full training in any layout, as no run of titan with LoRA has checked the planner"
)
_LATENT_OR_SINKS = Evidence(
    0.59,
    1.32,
    "also spans four published runs of another trainer, as no run of titan with latent attention or sinks has checked "
    "the planner",
)
_CPU = Evidence(0.94, 1.51, "spans the planner's errors on measured CPU runs")
_UNCHECKED = Evidence(
    0.5, 2.0, "is an assumed factor of two, as no run of this kind on this device has checked the planner"
)
_CHECKED_GPUS, _MOST_CHECKED_RANKS = ("A100", "H100", "H200"), 64
_MEMORY = {True: (0.96, 1.12), False: (0.87, 1.04)}  # on a GPU, and on a CPU
_MOE_MEMORY_ON_A_GPU = (0.92, 1.12)  # buffers of routed tokens can take GiB each, and fragment the allocator's memory
_CALIBRATED = 1.15  # the factor in either direction, for jobs that the calibration has not seen
_ENOUGH_CASES = 3
POOR_FIT = 1.25


def misfit(cluster: Cluster) -> float:
    """Returns the largest factor, in either direction, between a calibration case and its prediction."""
    return max((max(ratio, 1 / ratio) for ratio in cluster.fit), default=1.0)


def speed_evidence(prediction: Prediction) -> Evidence:
    """Returns the expected error of a predicted speed.

    A calibration narrows it only for similar jobs: dense runs say little about a MoE model, or about LoRA.
    """
    cluster, published = prediction.cluster, _published_evidence(prediction)
    if not cluster.fit:
        return published
    if prediction.job.kind in cluster.fit_kinds and len(cluster.fit) >= _ENOUGH_CASES:
        most, basis = _CALIBRATED, "spans the planner's errors after a calibration"
    else:
        most, basis = max(published.most, 1 / published.least), published.basis
    if misfit(cluster) > most:
        most, basis = misfit(cluster), "spans the calibration's worst miss"
    return Evidence(1 / most, most, basis)


def _published_evidence(prediction: Prediction) -> Evidence:
    """Returns the expected error without a calibration."""
    shape, layout = prediction.job.shape, prediction.job.layout
    if not prediction.cluster.gpu:
        return _UNCHECKED if shape.n_experts or prediction.job.lora else _CPU
    if prediction.cluster.name not in _CHECKED_GPUS:
        return _UNCHECKED
    if shape.is_latent or shape.attention_sinks:
        return _LATENT_OR_SINKS
    if prediction.job.lora:
        return _LORA
    is_plain = not (shape.n_experts or shape.sliding_window)
    return _DATA_PARALLEL if is_plain and layout.dp == layout.world_size <= _MOST_CHECKED_RANKS else _OTHER_JOBS


def speed_range(prediction: Prediction) -> Range:
    """Returns the lowest and highest expected tokens per second per device."""
    least, most, _ = speed_evidence(prediction)
    return prediction.tokens_per_s_per_device / most, prediction.tokens_per_s_per_device / least


def memory_range(prediction: Prediction) -> Range:
    """Returns the lowest and highest expected peak memory, in bytes."""
    gpu = prediction.cluster.gpu
    least, most = _MOE_MEMORY_ON_A_GPU if gpu and prediction.job.shape.n_experts else _MEMORY[gpu]
    return prediction.peak_memory_bytes / most, prediction.peak_memory_bytes / least


def fit_warnings(cluster: Cluster) -> list[str]:
    """Returns a warning if the calibration predicts its own cases badly."""
    if (factor := misfit(cluster)) <= POOR_FIT:
        return []
    return [
        f"the calibration does not fit: it misses one of its own cases by {factor - 1:.0%}, so neither the speeds nor "
        "their order can be trusted; repeat those runs and `titan machine` on one idle machine, or measure the "
        "layouts with `titan tune`"
    ]
