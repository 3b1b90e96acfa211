"""Measures one candidate, with a short launch of the user's job that writes only to its own folder."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from titan.bench.job import BenchJob, describe_outcome, launch_job, require_real_device
from titan.results.loss import CannotJudge, loss_gap
from titan.results.migration import migrate_record
from titan.results.read import is_number
from titan.spec.config import JobConfig
from titan.spec.files import write_atomically
from titan.spec.load import changed, for_a_short_run
from titan.spec.record import RunRecord, new_run_id
from titan.spec.toml import as_toml
from titan.tune.results import Entry, Sample
from titan.tune.selection import Disqualified

# A launch is timed for about this many seconds, but for no fewer and no more than these numbers of steps.
TIMED_S, LEAST_STEPS, MOST_STEPS = 2.0, 3, 200
_WINDOWS = 4
_QUIET = (
    "checkpoint.enable",
    "validation.enable",
    "metrics.enable_tensorboard",
    "metrics.enable_wandb",
    "metrics.enable_mlperf_log",
    "metrics.enable_latency",
    "profiling.enable_profiling",
    "profiling.enable_memory_snapshot",
    "job.print_config",
)

log = logging.getLogger(__name__)


@dataclass
class Trials:
    config: JobConfig
    ranks: int
    folder: Path
    timeout_s: float
    unchecked: dict[str, str] = field(default_factory=dict)  # by candidate, why its latest loss could not be judged
    _steps: int | None = None  # the number of timed steps, which the first successful launch decides
    _reference: RunRecord | None = None  # the latest launch of the user's own settings

    def __post_init__(self) -> None:
        own = self.config.metrics.warmup_steps
        self._warmup = 2 if own is None else own
        # All launches get one learning-rate schedule, whatever their length, so that their losses can be compared.
        total = max(self.config.lr_scheduler.total_steps or self.config.training.steps, self._warmup + MOST_STEPS)
        settings = {"lr_scheduler.total_steps": total, "metrics.warmup_steps": self._warmup, "checkpoint.load_step": -1}
        own_work = {"debug.corruption_check_freq": 0, "job.dump_folder": str(self.folder)}
        own_work |= for_a_short_run(self.config)
        quiet = changed(self.config, dict.fromkeys(_QUIET, False) | settings | own_work)
        write_atomically(self.folder / "trial.toml", as_toml(quiet.model_dump(mode="json")))

    def measure(self, entry: Entry) -> Sample:
        """Launches the candidate. Raises `Disqualified` if it does not run, or learns something else."""
        record, outcome = self._launch(entry)
        timed_out = record.failure is not None and record.failure.kind == "timeout"
        if record.status == "failed" and not timed_out:  # one failure can be the machine's fault
            record, outcome = self._launch(entry)
        if record.status == "oom":
            raise Disqualified("oom", "out of memory")
        speed, memory = record.summary.get("tokens_per_s_per_device"), record.summary.get("peak_memory_bytes", 0)
        if record.status != "ok" or not (is_number(speed) and speed > 0 and is_number(memory)):
            raise Disqualified("failed", outcome)
        self._check_loss(entry, record)
        step_s = entry.layout.tokens_per_step / self.ranks / speed
        self._steps = self._steps or min(max(math.floor(TIMED_S / step_s), LEAST_STEPS), MOST_STEPS)
        steady = [row.get("tokens_per_s_per_device") for row in record.windows if row.get("steady")]
        return Sample(speed, max([speed, *filter(is_number, steady)]), memory)

    def _launch(self, entry: Entry) -> tuple[RunRecord, str]:
        steps = self._steps or LEAST_STEPS
        length = {"training.steps": self._warmup + steps, "metrics.log_freq": max(steps // _WINDOWS, 1)}
        job = BenchJob(str(self.folder / "trial.toml"), entry.settings | length, self.ranks)
        folder = self.folder / entry.name / new_run_id()
        path, record = launch_job(job, folder, self.timeout_s)
        record.model_copy(update={"case": entry.name}).write(path)
        require_real_device(record)
        outcome = describe_outcome(record, folder)
        log.info(f"{entry.name}: {'out of memory' if record.status == 'oom' else outcome}")
        return record, outcome

    def _check_loss(self, entry: Entry, record: RunRecord) -> None:
        """Disqualifies a candidate whose loss differs from that of the user's settings, however fast it is."""
        if not entry.settings:
            self._reference = record
        elif self._reference:
            self.unchecked.pop(entry.name, None)
            try:
                if (gap := loss_gap([migrate_record(self._reference)], [migrate_record(record)])).changed:
                    raise Disqualified("other_loss", f"against the current settings, {gap.describe()}")
            except CannotJudge as reason:
                self.unchecked[entry.name] = reason.cause
        else:
            self.unchecked[entry.name] = "your settings did not run"
