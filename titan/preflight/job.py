"""The checks before a launch. Every command that runs a job calls `preflight` once, before it starts any rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from titan.data.precheck import check_inputs
from titan.data.sources.resolve import matching_paths
from titan.mlperf.requirements import LOG_KEY, check_log_settings, check_task_data, require_package
from titan.preflight.fit import warn_of_idle_gpus
from titan.runtime import torchrun
from titan.spec.check import check_job
from titan.spec.errors import ConfigError
from titan.spec.layout import Layout
from titan.spec.load import changed
from titan.train.resume.start import Start, check_initial_weights, check_saving
from titan.workloads.custom.importing import find_builder

# "measure" is a short training run that saves nothing, as in `titan tune` and `titan qualify`.
Purpose = Literal["train", "measure", "validate", "verify"]


@dataclass(frozen=True)
class CheckedJob:
    layout: Layout
    device: str  # "cuda" or "cpu"


def preflight(
    start: Start, purpose: Purpose, local_ranks: int, world_size: int, first_node: bool = True, out: Path | None = None
) -> CheckedJob:
    """Raises `InputError` for a job that cannot run on this node. The checks that need no torch come first.

    `out` is the folder that the command writes to, if that is not `job.dump_folder`. Whether the job fits the GPUs is
    checked later, by `check_fit` on the ranks, so that a refusal leaves a record with the status "oom".
    """
    config = start.config
    is_simulated, has_fake_tensors = config.comm.mode != "default", config.comm.mode == "fake_tensors"
    layout = check_job(config, world_size, start.shape)
    if purpose == "train" and config.metrics.enable_mlperf_log:
        check_log_settings(config)
        require_package(LOG_KEY)
    if purpose != "verify" and not has_fake_tensors:  # these two read neither weights nor data
        check_initial_weights(start)
        check_task_data(config, matching_paths, trains=purpose != "validate")
        check_inputs(config, ["validation"] if purpose == "validate" else None)
    if config.model.is_custom:
        find_builder(config.model.name)

    from titan.train.requirements import check_folders, check_machine, check_stand_in

    if has_fake_tensors:
        check_stand_in(config)
        return CheckedJob(layout, "cpu")
    writing = changed(config, {"job.dump_folder": str(out)}) if out else config
    device = check_machine(writing, 1 if is_simulated else local_ranks)
    if purpose == "train":
        check_saving(config.checkpoint, device)
        check_folders(config, first_node)
    if purpose in ("train", "measure") and config.job.numa_binding and device != "cuda":
        raise ConfigError("job.numa_binding binds each rank near its GPU, but this job runs on the CPU; turn it off")
    if not is_simulated and torchrun.place().local_rank == 0:
        warn_of_idle_gpus(config, local_ranks, torchrun.started_this())
    return CheckedJob(layout, device)


def refuse_simulation(mode: str, consequence: str) -> None:
    """Refuses a `comm.mode` that exchanges no data, for a command that needs real results."""
    if mode != "default":
        raise ConfigError(f'comm.mode="{mode}" only simulates a job, so {consequence}; use "default"')
