"""Runs `titan train` or `titan micro` once, in fresh processes, here or through Slurm. There is always a record."""

import math
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from titan.bench.isolation import isolating_overrides
from titan.bench.launcher import ProcessExit, run_process, run_titan
from titan.results.read import is_number, last_line, speed_metric
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.failure import Failure, stopped_by
from titan.spec.idle import refuse_idle_overrides
from titan.spec.load import load_config
from titan.spec.micro import Benchmark, MicroConfig, load_micro
from titan.spec.overrides import override_words
from titan.spec.record import RECORD_NAME, RunRecord, read_record
from titan.spec.stand_in import NOTICE, REMEDY, is_stand_in

LOG_NAME = "launch.log"
_SLURM_NOTICE_MIN = 5  # a job gets a signal this long before its limit, so that it can finish its record
# Killing sbatch does not end the job that it waits for. Its output has a line NUMBER[;CLUSTER] to cancel it by.
_CANCEL = 'number=$(cut -d ";" -f 1 "$1" 2>/dev/null | grep -m 1 -xE "[0-9]+") && scancel "$number"'


@dataclass(frozen=True)
class Slurm:
    script: str = "multinode_trainer.slurm"
    options: Sequence[str] = ()


@dataclass(frozen=True)
class BenchJob:
    """A job to measure: its config, its ranks, and the Python and source tree that run it."""

    config: str | None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    nproc: int = 1  # on each node
    nodes: int = 1
    python: str = sys.executable
    checkout: Path | None = None  # a source tree to import from, ahead of what is installed
    benchmark: Benchmark = "train"

    def check(self) -> JobConfig | MicroConfig:
        """Returns the job's config, or raises `ConfigError` if the job cannot be measured."""
        if "job.dump_folder" in self.overrides:
            raise ConfigError("job.dump_folder is set anew for each launch; remove it, and choose the place with --out")
        if self.benchmark != "train":
            return load_micro(self.benchmark, self.config, self.overrides, self.nproc)
        config = load_config(self.config, self.overrides)
        refuse_idle_overrides(config, override_words(self.overrides))
        if config.comm.mode != "default":
            raise ConfigError(
                f'comm.mode="{config.comm.mode}" only simulates a job, so there is nothing to measure; use "default"'
            )
        if not config.checkpoint.initial_load_path:  # that model's shape is known only at the launch
            check_job(config, self.nproc * self.nodes)
        return config

    @property
    def launch_overrides(self) -> dict[str, Any]:
        """The job's overrides, plus those that keep a launch inside its own folder."""
        if self.benchmark != "train":
            return dict(self.overrides)
        return {**self.overrides, **isolating_overrides(self.config, self.overrides, self.checkout)}

    def command(self, *verb: str) -> list[str]:
        """Returns the arguments of `titan` that pass this job to the command `verb`."""
        config = [f"--config={self.config}"] if self.config else []
        return [*verb, *config, f"--nproc={self.nproc}", *override_words(self.launch_overrides)]

    @property
    def arguments(self) -> list[str]:
        """The arguments of `titan` that measure this job."""
        return self.command("train") if self.benchmark == "train" else self.command("micro", self.benchmark)

    def run(self, arguments: Sequence[str], log: Path, timeout_s: float | None) -> ProcessExit:
        """Runs `titan arguments` with this job's Python and source tree."""
        variables = {}
        if self.checkout or self.python != sys.executable:
            # Python would otherwise prefer a `titan` folder in the working directory to the one under test.
            variables["PYTHONSAFEPATH"] = "1"
        if self.checkout:
            paths = [str(self.checkout), os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return run_titan(arguments, log, timeout_s, variables, self.python)


def launch_job(
    job: BenchJob, folder: Path, timeout_s: float | None, slurm: Slurm | None = None
) -> tuple[Path, RunRecord]:
    """Measures `job` into the new `folder`. Returns the path of its finished record, and that record."""
    dump, log = f"--job.dump_folder={folder}", folder / LOG_NAME
    if slurm:
        failure = _submit(slurm_command(job, slurm, timeout_s), dump, job, log).failure
    else:
        failure = job.run([*job.arguments, dump], log, timeout_s).failure
    path, record = new_record(job, folder)
    if written := sorted(folder.glob(f"runs/*/{RECORD_NAME}")):
        try:
            path, record = written[-1], read_record(written[-1])
        except InputError as error:  # the unreadable record stays, and a new one goes beside it
            failure = Failure("error", error.cause, error.remedy)
    if not slurm and is_stand_in(record.applied.get("device", "")):
        record.drop_measurements()  # the titan of another commit or environment may not know the stand-in
    if slurm and timeout_s and record.failure == stopped_by(signal.SIGUSR1):  # the notice before Slurm's limit
        failure = ProcessExit(None, log, timeout_s).failure
    has_own_cause = record.status in ("failed", "oom")
    is_complete = failure is None and record.status in ("ok", "skipped")
    if not (has_own_cause or is_complete):
        # Whatever the record says, the launch gave no result. For example, a timeout looks like SIGTERM from inside.
        record.fail(failure or Failure("error", "the launch ended without finishing its record"))
    record.write(path)
    return path, read_record(path)


def new_record(job: BenchJob, folder: Path) -> tuple[Path, RunRecord]:
    """Returns a path and an empty record, for a launch that did not get far enough to write its own."""
    record = RunRecord(kind=job.benchmark, command=["titan", *job.arguments])
    return folder / "runs" / record.id / RECORD_NAME, record


def require_real_device(record: RunRecord) -> None:
    """Refuses a launch on the stand-in GPU, so that a search for the fastest job ends at its first launch."""
    if record.stand_in:
        raise InputError(f"the stand-in GPU computes nothing, so launches on it cannot be compared; {REMEDY}")


def describe_outcome(record: RunRecord, folder: Path) -> str:
    """Returns one line for the log: the launch's speed, or why it has none."""
    if record.status == "skipped":
        return f"skipped: {record.error}"
    if record.status != "ok":
        log = folder / LOG_NAME
        see_log = f"; see {log}" if log.exists() else ""
        return f"{record.status}: {last_line(record.error) or 'no cause given'}{see_log}"
    if record.stand_in:
        return f"ok; {NOTICE}"
    value = record.summary.get(metric := speed_metric(record.kind))
    speed = f"{metric} {value:.6g}" if is_number(value) else f"{metric} is missing"
    if is_number(tokens := record.summary.get("tokens_to_target")):
        return f"{speed}, tokens_to_target {tokens:,}"
    if is_number(loss := record.summary.get("validation_loss")):
        missed = ", which misses the target" if "tokens_to_target" in record.summary else ""
        return f"{speed}, validation_loss {loss:.4f}{missed}"
    return speed


def slurm_command(job: BenchJob, slurm: Slurm, timeout_s: float | None) -> list[str]:
    """Returns the sbatch command for `job`. Slurm enforces the time limit, so time in the queue does not count."""
    limit = []
    if timeout_s:
        limit = [f"--time={math.ceil(timeout_s / 60) + _SLURM_NOTICE_MIN}", f"--signal=USR1@{60 * _SLURM_NOTICE_MIN}"]
    size = [f"--nodes={job.nodes}", f"--gpus-per-node={job.nproc}"]
    return [
        "sbatch",
        "--wait",
        "--parsable",
        "--no-requeue",  # a measurement is one launch
        *size,
        *limit,
        *slurm.options,
        slurm.script,
        "--max-restarts=0",
        *override_words(job.launch_overrides),
    ]


def _submit(command: list[str], dump: str, job: BenchJob, log: Path) -> ProcessExit:
    receipt = log.with_name("sbatch.log")
    # Slurm reads % in a file name as the start of a pattern.
    output = f"--output={str(log).replace('%', '%%')}"
    variables = {"CONFIG_FILE": str(job.config), "NGPU": str(job.nproc), "TITAN_PYTHON": job.python}
    cancel = ["sh", "-c", _CANCEL, "sh", str(receipt)]
    exited = run_process([command[0], output, *command[1:], dump], receipt, None, variables, cleanup_command=cancel)
    return ProcessExit(exited.code, log) if log.exists() else exited
