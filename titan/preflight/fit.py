"""Refuses a job that cannot fit its GPUs before its model is built, and warns if GPUs stay idle."""

import logging
from typing import NamedTuple

from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.plan.job import check_plannable, describe_job, model_state_bytes
from titan.plan.predict import Prediction, predict
from titan.spec.check import check_job, needs_mask
from titan.spec.config import JobConfig
from titan.spec.errors import DoesNotFit, InputError
from titan.spec.hardware import GIB
from titan.spec.load import with_overrides
from titan.spec.model import vocabulary_follows_data
from titan.spec.shapes import DecoderShape, Shape

log = logging.getLogger(__name__)

# A refusal must be certain. The planner's count of live tensors is off by less than 5% (docs/performance.md).
_CERTAIN_SHARE = 0.95


class Gpus(NamedTuple):
    """The GPUs that a process sees."""

    number: int
    memory_bytes: int  # of the one that it uses


def visible_gpus(device: str) -> Gpus | None:
    """Returns the GPUs, or None for a job on the CPU. `device` is as in `job.device`."""
    import torch

    from titan.runtime import torchrun
    from titan.runtime.world import device_type

    if device_type(device) != "cuda":
        return None
    own = torch.cuda.get_device_properties(torchrun.place().local_rank)
    return Gpus(torch.cuda.device_count(), own.total_memory)


def warn_of_idle_gpus(config: JobConfig, local_ranks: int, under_torchrun: bool = False) -> None:
    gpus = visible_gpus(config.job.device)
    if gpus is not None and local_ranks < gpus.number:
        option = "torchrun's --nproc-per-node" if under_torchrun else "--nproc"
        log.warning(f"using {local_ranks} of the {gpus.number} visible GPUs; {option} {gpus.number} uses them all")


def check_fit(config: JobConfig, shape: Shape, local_ranks: int, world_size: int) -> None:
    """Raises `DoesNotFit` if the config's own layout cannot fit. A job that passes can still run out of memory."""
    gpus = visible_gpus(config.job.device)
    if gpus is None or not _is_countable(config, shape):
        return
    assert isinstance(shape, DecoderShape)
    replicas = check_job(config, world_size, shape).dp_replicate
    needed = model_state_bytes(config, shape, gpu=True) * replicas / world_size
    if prediction := _prediction(_with_leanest_attention(config, shape), shape, world_size, gpus):
        needed = max(needed, _CERTAIN_SHARE * prediction.memory.tensors)
    if needed > gpus.memory_bytes:
        raise _refusal(config, shape, needed, gpus, local_ranks, world_size)


def check_any_layout_fits(config: JobConfig, shape: Shape, ranks: int) -> None:
    """Raises `DoesNotFit` if no layout can fit. It is for `titan tune`, which may change the layout."""
    gpus = visible_gpus(config.job.device)
    if gpus is None or not _is_countable(config, shape):
        return
    assert isinstance(shape, DecoderShape)
    if (needed := model_state_bytes(config, shape, gpu=True) / ranks) > gpus.memory_bytes:
        raise _refusal(config, shape, needed, gpus, ranks, ranks)


def _is_countable(config: JobConfig, shape: Shape) -> bool:
    """Whether the size of the model's state on the GPUs is known before the model is built."""
    is_known = isinstance(shape, DecoderShape) and not vocabulary_follows_data(config)
    return is_known and not config.training.enable_cpu_offload


def _with_leanest_attention(config: JobConfig, shape: DecoderShape) -> JobConfig:
    """Replaces "auto" with a kernel that does not pad narrow values. The planner would allow for one that does."""
    if config.training.attention_backend != "auto" or shape.value_head_dim == shape.head_dim:
        return config
    return with_overrides(config, {"training.attention_backend": "flex" if needs_mask(config, shape) else "cudnn"})


def _prediction(config: JobConfig, shape: DecoderShape, ranks: int, gpus: Gpus) -> Prediction | None:
    """Returns the planner's prediction, or None if it has no model of the job or may overstate its memory."""
    overstates = (
        config.parallelism.pipeline_parallel_degree > 1
        or config.activation_checkpoint.mode == "memory_budget"
        or config.is_chat  # positions without a label get no logits
    )
    if overstates:
        return None
    # Only memory is asked of the prediction, so any rate will do.
    rates = dict.fromkeys(("peak_tflops", "float8_tflops", "memory_gb_per_s", "link_gb_per_s", "network_gbit_per_s"), 1)
    cluster = describe_cluster(
        "this GPU", ManualSpecs(**rates, gpus_per_node=ranks, memory_gib=gpus.memory_bytes / GIB)
    )
    try:
        check_plannable(config, pipelined=False)
        return predict(describe_job(config, shape, ranks, gpu=True), cluster)
    except InputError:
        return None


def _refusal(
    config: JobConfig, shape: DecoderShape, needed: float, gpus: Gpus, local_ranks: int, world_size: int
) -> DoesNotFit:
    """Returns the error, with the simplest change that would make the job fit."""
    ranks = "1 rank" if world_size == 1 else f"{world_size} ranks"
    cause = (
        f"the job would run out of memory: with {ranks} it needs at least {needed / GIB:,.1f} GiB a GPU, and has "
        f"{gpus.memory_bytes / GIB:,.1f} GiB"
    )
    search = "`titan plan --gpus N --device NAME` finds the settings that fit N GPUs"
    if local_ranks >= gpus.number:
        reshard = "parallelism.fsdp_reshard_after_forward"
        if _fits(with_overrides(config, {reshard: "default"}), shape, world_size, gpus):
            return DoesNotFit(f"{cause}; give --{reshard} default, with which it is predicted to fit")
        return DoesNotFit(f"{cause}; use more GPUs (--nproc on each of --nnodes), or other settings: {search}")
    most_ranks = world_size // local_ranks * gpus.number
    if model_state_bytes(config, shape, gpu=True) / most_ranks > gpus.memory_bytes:
        return DoesNotFit(
            f"{cause}; all {gpus.number} visible GPUs are not enough either, so use more (--nproc on each of "
            f"--nnodes): {search}"
        )
    remedy = f"give --nproc {gpus.number} to use all the visible GPUs"
    if _fits(config, shape, most_ranks, gpus):
        return DoesNotFit(f"{cause}; {remedy}, on which it is predicted to fit")
    return DoesNotFit(f"{cause}; {remedy}. It may need more than that: {search}")


def _fits(config: JobConfig, shape: DecoderShape, ranks: int, gpus: Gpus) -> bool:
    prediction = _prediction(config, shape, ranks, gpus)
    return prediction is not None and prediction.fits
