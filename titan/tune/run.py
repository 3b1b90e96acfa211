"""One `titan tune` from start to end: check the job, measure the candidates, and write the winner."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from titan.checkpoint.manifest import Checkpoint
from titan.plan.choices import GLOBAL_BATCH, LOCAL_BATCH, SEARCHED
from titan.plan.hardware import ManualSpecs
from titan.plan.ranges import fit_warnings
from titan.plan.records import calibrated_cluster
from titan.preflight.fit import check_any_layout_fits
from titan.preflight.job import preflight, refuse_simulation
from titan.report.document import write_output
from titan.results.compare import selected
from titan.runtime import torchrun
from titan.runtime.disks import check_writable
from titan.spec.config import JobConfig
from titan.spec.errors import InputError
from titan.spec.load import changed
from titan.spec.record import new_run_id
from titan.train.resume.adapters import base_named_by
from titan.train.resume.start import Start, find_start
from titan.tune import job_file
from titan.tune.candidates import TunedJob, find_candidates
from titan.tune.report import conclusion
from titan.tune.results import Entry, Tuning
from titan.tune.selection import select_winner
from titan.tune.trials import Trials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneOptions:
    """What the command line asks for."""

    out: Path
    nproc: int | str
    top: int
    keep: Sequence[str]
    max_repeats: int
    timeout_s: float
    calibrate: Sequence[Path]


@dataclass(frozen=True)
class TuneOutcome:
    tuning: Tuning
    notes: list[str]
    job_file: Path  # written only if there is a winner
    command: str  # that trains with it
    launches: Path


def tune(config: JobConfig, options: TuneOptions) -> TuneOutcome:
    best = options.out / job_file.NAME
    if os.path.lexists(best):
        raise InputError(f"{best} exists; move it away, or choose another --out")
    check_writable(options.out, "--out")
    cluster = calibrated_cluster(None, ManualSpecs(), options.calibrate) if options.calibrate else None
    job, start = _check_job(config, options)
    if cluster and cluster.gpu != (job.device == "cuda"):
        raise InputError(f"--calibrate has records of {cluster.name}, and the job runs on {job.device}; leave it out")
    batch = {GLOBAL_BATCH: job.config.training.global_batch_size, LOCAL_BATCH: job.config.training.local_batch_size}
    as_given = job_file.with_absolute_paths(changed(config, batch), resumes=start.resumed is not None)
    trial_config = _from_checkpoint(job.config, start.resumed) if start.resumed else job.config

    folder = options.out / "launches" / new_run_id()
    log.info(f"launches are kept in {folder}")
    trials = Trials(trial_config, job.ranks, folder, options.timeout_s)
    found = find_candidates(job, options.top, cluster, folder, options.timeout_s)
    tuning = select_winner(found.current, found.challengers, options.top, trials.measure, options.max_repeats)

    notes = fit_warnings(cluster) if cluster else []
    if found.unplanned:
        notes.append(f"there are no predictions, and the candidates are variations of your settings: {found.unplanned}")
    if tuning.winner and os.path.lexists(best):  # it has appeared meanwhile
        best = folder / job_file.NAME
    command = job_file.launch_line(config, best, job.ranks)
    if winner := tuning.winner:
        if reason := trials.unchecked.get(winner.name):
            notes.append(f"the winner's loss could not be checked against that of your settings: {reason}")
        settings = winner.settings | _same_validation(config, found.current, winner, notes)
        comments = [f"Written by titan tune. {conclusion(tuning)}", command]
        write_output(best, job_file.job_text(changed(as_given, settings), comments))
    return TuneOutcome(tuning, notes, best, command, folder)


def _check_job(config: JobConfig, options: TuneOptions) -> tuple[TunedJob, Start]:
    """Returns the job as `titan train` would start it now."""
    if torchrun.started_this():
        raise InputError("titan tune starts its own ranks, on one node; drop torchrun, and give --nproc")
    refuse_simulation(config.comm.mode, "there is nothing to measure")
    for pattern in options.keep:
        if not any(selected([pattern], key) for key in SEARCHED):
            raise InputError(f"--keep {pattern!r} matches nothing that is tuned; use one of {', '.join(SEARCHED)}")

    from titan.runtime.world import count_local_ranks

    ranks = count_local_ranks(options.nproc, config.job.device)
    start = find_start(config, ranks, thorough=False)
    checked = preflight(start, "measure", ranks, ranks, out=options.out)
    check_any_layout_fits(start.config, start.shape, ranks)
    batch = {GLOBAL_BATCH: checked.layout.global_batch_size, LOCAL_BATCH: checked.layout.local_batch_size}
    fixed = [key for key in SEARCHED if options.keep and selected(options.keep, key)]
    return TunedJob(changed(start.config, batch), start.shape, ranks, checked.device, fixed), start


def _from_checkpoint(config: JobConfig, checkpoint: Checkpoint) -> JobConfig:
    """Returns the config for the trials of a job that has begun. What it began with may be long gone."""
    settings: dict[str, Any] = {"lora.initial_load_path": None}
    if config.checkpoint.initial_load_path:
        settings["checkpoint.initial_load_path"] = str(checkpoint.folder)
        if checkpoint.manifest.lora:  # it holds only the adapters, and their base may have moved
            settings["lora.base_path"] = base_named_by(config, checkpoint)
    return changed(config, settings)


def _same_validation(config: JobConfig, current: Entry, winner: Entry, notes: list[str]) -> dict[str, Any]:
    """Returns the setting with which the winner validates on as many sequences. Adds a note if it cannot exactly.

    `validation.steps` counts batches, and the winner may have another batch size.
    """
    if not config.validation.enable or config.validation.steps <= 0 or config.validation.sequences:
        return {}
    before, after = (entry.layout.dp * entry.layout.local_batch_size for entry in (current, winner))
    sequences = config.validation.steps * before
    steps = math.ceil(sequences / after)
    if steps * after != sequences:
        notes.append(f"validation now reads {steps * after:,} sequences in place of {sequences:,}, in whole batches")
    return {"validation.steps": steps}
