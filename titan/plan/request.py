"""Answers one call of `titan plan`: it finds the model, the hardware and the batch size, and then the layouts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from titan.plan.choices import GLOBAL_BATCH, SCHEDULE, Settings
from titan.plan.hardware import ManualSpecs
from titan.plan.job import check_plannable
from titan.plan.layouts import FoundLayouts, cluster_for_job, find_layouts, predict_own_layout
from titan.plan.records import calibrated_cluster
from titan.spec.config import JobConfig
from titan.spec.load import changed, setting_of
from titan.spec.shapes import DecoderShape
from titan.train.resume.start import find_start, first_start

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanRequest:
    config: JobConfig
    fixed: Sequence[str]  # the keys that the user overrode, which the search must not change
    ranks: int
    device: str | None
    specs: ManualSpecs
    calibration: Sequence[Path]
    search: bool  # otherwise only the config's own layout is predicted
    top: int


@dataclass(frozen=True)
class PlanAnswer:
    config: JobConfig  # with the global batch size of the checkpoint, if the job would resume
    given: Settings  # the fixed keys with their values
    layouts: FoundLayouts


def answer(request: PlanRequest) -> PlanAnswer:
    """Returns the layouts for `request`. Raises `InputError` if the planner has no model of the job or the hardware."""
    config, ranks = request.config, request.ranks
    uses_schedule = SCHEDULE in request.fixed if request.search else config.parallelism.pipeline_parallel_degree > 1
    check_plannable(config, uses_schedule)
    start = first_start(config, thorough=False)
    config, shape = start.config, start.shape  # an adapter in lora.initial_load_path completes the LoRA settings
    assert isinstance(shape, DecoderShape)
    cluster = cluster_for_job(calibrated_cluster(request.device, request.specs, request.calibration), config, ranks)
    given = {key: "" if setting_of(config, key) is None else setting_of(config, key) for key in request.fixed}
    if batch := _resumed_batch(config, ranks):
        config, given = changed(config, {GLOBAL_BATCH: batch}), given | {GLOBAL_BATCH: batch}
    if request.search:
        return PlanAnswer(config, given, find_layouts(config, shape, cluster, ranks, given, request.top))
    return PlanAnswer(config, given, predict_own_layout(config, shape, cluster, ranks))


def _resumed_batch(config: JobConfig, ranks: int) -> int | None:
    """Returns the global batch of the checkpoint that the job would resume from, if the config does not set one."""
    if not config.checkpoint.enable or config.training.global_batch_size > 0:
        return None
    # Any batch size will do here. Without one, the config's own layout would have to suit `ranks`.
    checkpoint = find_start(changed(config, {GLOBAL_BATCH: 1}), ranks, thorough=False).resumed
    if not checkpoint:
        return None
    rows = checkpoint.manifest.global_batch_size
    log.info(f"the job would resume from {checkpoint.folder}, so the plan keeps its global batch of {rows}")
    return rows
