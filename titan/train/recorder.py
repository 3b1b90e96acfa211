"""`Recorder` writes everything that a launch reports: its run record, its metrics and the console output."""

import logging
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

from titan.metrics.aggregator import Aggregator
from titan.metrics.console import ConsoleSink, StandInConsoleSink, stand_in_lines, summary_lines, target_lines
from titan.metrics.environment import describe_environment
from titan.metrics.goodput import Goodput
from titan.metrics.meter import Meter
from titan.metrics.optional_output import OptionalOutput
from titan.metrics.sinks import JsonLinesSink, Sink, TensorBoardSink, WandbSink
from titan.metrics.sources import launch_sources
from titan.mlperf.log_file import wants_log, write_log
from titan.parallel.async_tp import AsyncTP
from titan.runtime.watchdog import print_failure
from titan.runtime.world import World
from titan.spec.config import JobConfig
from titan.spec.errors import InputError, WriteError
from titan.spec.failure import Failure
from titan.spec.history import History, Reached
from titan.spec.progress import PROGRESS_NAME
from titan.spec.record import RECORD_NAME, RUN_ID_VARIABLE, RunRecord, new_run_id, read_record, run_folder
from titan.spec.record_fields import GoodputFigures, OperatorDigest, Summary, ValidationFigures, WindowRow
from titan.spec.secrets import redact_values
from titan.spec.spike import LeftOut
from titan.spec.stand_in import is_stand_in, only_counts
from titan.train.clock import RunClock, start_clock
from titan.train.describe import applied_settings, opening_lines
from titan.train.progress_file import ProgressFile
from titan.train.trainer import Trainer

log = logging.getLogger(__name__)


class Recorder:
    """Only rank 0 writes while the run goes well. Every rank keeps the whole record, so any of them can write a
    failure.
    """

    clock: RunClock  # from `start_clock` on

    def __init__(self, config: JobConfig, world: World, command: list[str], began: float | None = None) -> None:
        began = time.perf_counter() if began is None else began
        self.goodput = Goodput(began)
        self.progress = ProgressFile(time.time() - (time.perf_counter() - began), partial(self._goodput_so_far, 2))
        self._waits_found_at = 0.0
        self._validation_began_s = 0.0
        self._waits_s: dict[str, float] = {}
        self._meter: Meter | None = None
        self._world = world
        self._is_dry_run = world.simulated
        self._writes = world.rank == 0 or world.simulated
        self._sinks: list[Sink] = []
        self._aggregator: Aggregator | None = None
        self._extras: list[OptionalOutput] = []
        self._async_tp: AsyncTP | None = None
        self._graph_breaks: set[str] = set()
        self.record = RunRecord(
            id=world.gather(os.environ.pop(RUN_ID_VARIABLE, "") or new_run_id())[0],
            simulated=world.simulated,
            stand_in=is_stand_in(world.device.type),
            command=command,
            config=config.model_dump(mode="json"),
            environment=describe_environment(world.device),
        )
        self.folder = run_folder(config.job.dump_folder, self.record.id)

    def open(self) -> None:
        if self._writes and self.record.kind == "train":
            self.progress.open(self.folder / PROGRESS_NAME, is_measured=not self.record.stand_in)
        if self._writes:
            self.record.write(self.folder / RECORD_NAME)

    def start_clock(self, resumed: History | None) -> None:
        """Call this just before the data is opened. It writes the record, where a restart can find the clock."""
        self.clock = start_clock(self._world, resumed, self.folder)
        if not self.record.stand_in:
            self.record.summary["clock_began_at"] = self.clock.began_at
        if self._writes:
            self.record.write(self.folder / RECORD_NAME)

    def describe(self, trainer: Trainer) -> None:
        self.record.config = trainer.config.model_dump(mode="json")
        self.record.applied |= applied_settings(trainer)
        self._async_tp = trainer.model.async_tp
        self._graph_breaks = trainer.model.graph_breaks
        for line in opening_lines(trainer, self.record):
            log.info(line)

    def begin(self, trainer: Trainer, aggregator: Aggregator, series: str | None = None) -> None:
        """Writes the record and opens the metric sinks. `series` names the TensorBoard run that a resumed launch
        continues.
        """
        config, record, series = trainer.config, self.record, series or self.record.id
        self._aggregator = aggregator
        self.describe(trainer)
        counts = trainer.counts
        record.summary |= aggregator.summary() | {
            "flops_source": counts.source,
            "flops_per_token_counted": counts.counted_flops,
        }
        if counts.frozen_parameters:
            record.summary["trained_parameters"] = counts.parameters - counts.frozen_parameters
        if record.stand_in:
            record.drop_measurements()
        if not self._writes:
            return
        self.progress.start_from(trainer.step)
        record.write(self.folder / RECORD_NAME)
        self._sinks.append(JsonLinesSink(self.folder / "metrics.jsonl"))
        console = StandInConsoleSink if record.stand_in else ConsoleSink
        has_target = config.validation.active_target is not None
        self._sinks.append(console(config.training.steps, not config.metrics.disable_color_printing, has_target))
        settings = redact_values(record.config)
        if config.metrics.enable_tensorboard:
            folder = Path(config.job.dump_folder) / config.metrics.save_tb_folder / series
            self._extras.append(curves := OptionalOutput("TensorBoard's curves", folder))
            self._sinks.append(TensorBoardSink(curves, settings, trainer.step + 1))
        if config.metrics.enable_wandb:
            self._extras.append(uploads := OptionalOutput("Weights & Biases", self.folder))
            self._sinks.append(WandbSink(uploads, settings, record.id, series))

    def follow(self, meter: Meter) -> None:
        """Call this when the meter has just started, which is the end of start-up."""
        self._meter = meter
        self.goodput.end_startup(meter.began)

    def begin_validation(self) -> None:
        self._validation_began_s = self.clock.elapsed_s()

    def write(self, row: WindowRow, validation: ValidationFigures, elapsed_s: float) -> None:
        """Logs a window, with the figures of the validation that ended it, if one did, and the run's clock."""
        if not self.record.windows:
            self._note_async_tp()
        self._note_graph_breaks()
        row = {**row, **validation, "elapsed_s": elapsed_s}
        if validation:
            row["validation_s"] = elapsed_s - self._validation_began_s
        if self.record.stand_in:
            row = only_counts(row)
        else:
            self.record.summary |= {**validation}
        self.record.windows.append(row)
        self.progress.note_step(row["step"])
        for sink in self._sinks:
            sink.write(row)

    def go_back(self, step: int) -> None:
        """Takes back the windows after `step`, which a rollback has undone."""
        self.record.windows = [row for row in self.record.windows if row["step"] <= step]
        self.record.applied["first_step"] = min(self.record.applied["first_step"], step + 1)
        self.progress.start_from(step)
        for sink in self._sinks:
            sink.go_back(step)

    def _goodput_so_far(self, waits_may_lag_s: float = 0) -> GoodputFigures | None:
        """Returns the launch's goodput. Waits for data and stragglers are slow to compute, so they may be this old."""
        if self._aggregator is None or self._meter is None:
            return None
        if time.monotonic() - self._waits_found_at >= waits_may_lag_s:
            self._waits_s, self._waits_found_at = self._aggregator.stragglers().waits_s, time.monotonic()
        return self.goodput.summary(self._meter.total_s, self._meter.total_steps, self._waits_s)

    def note_target(self, reached: Reached | None) -> None:
        """Records what the target took. Until it is reached, the figures are null, which is how a miss reads."""
        self.record.summary |= {
            "tokens_to_target": reached.tokens if reached else None,
            "time_to_target_s": reached.seconds if reached else None,
            "joules_to_target": reached.joules if reached else None,
        }

    def note_left_out(self, left_out: list[LeftOut]) -> None:
        """Writes the record at once, so that it says what was left out even if the job is killed."""
        if not left_out:
            return
        self.record.summary["left_out"] = [one.figures() for one in left_out]
        if self._writes:
            self.record.model_copy(update={"windows": []}).write(self.folder / RECORD_NAME)

    def note_operators(self, digest: OperatorDigest | None) -> None:
        """Writes the record at once, so that the profile and the figures so far can be read while the job runs on."""
        if digest is None or self.record.stand_in:
            return
        assert self._aggregator is not None
        self.record.summary |= self._aggregator.summary() | {"operators": digest}
        if self._writes:
            try:
                self.record.model_copy(update={"windows": self.record.windows[-1:]}).write(self.folder / RECORD_NAME)
            except WriteError as error:
                log.warning(f"{error.cause}; the profile's operators are written when the run ends")

    def _note_async_tp(self) -> None:
        """The counts are known once the first step has compiled the blocks."""
        if self._async_tp is not None and (counts := self._async_tp.counts):
            self.record.applied["async_tp"] = counts
            log.info(f"async TP fused {counts['fused']} of the compiled blocks' {counts['collectives']} collectives")

    def _note_graph_breaks(self) -> None:
        if self._graph_breaks and "graph_breaks" not in self.record.applied:
            self.record.applied["graph_breaks"] = reasons = sorted(self._graph_breaks)
            log.warning(
                f"torch.compile found graph breaks in the layers ({'; '.join(reasons)}). The code between the breaks "
                "is compiled, except under activation checkpointing; TORCH_LOGS=graph_breaks shows where they are"
            )

    def write_start(self, figures: ValidationFigures) -> None:
        """Logs the validation before the first step, which belongs to no window."""
        if self.record.stand_in:
            return
        self.record.summary |= cast(Summary, {f"initial_{key}": value for key, value in figures.items()})
        for sink in self._sinks:
            sink.write_start(figures)

    def note_lost_outputs(self, world: World, *extras: OptionalOutput) -> None:
        """Records the optional outputs that any rank gave up. Rank 0 warns about those of the other ranks."""
        own = {extra.name: extra.lost for extra in (*self._extras, *extras) if extra.lost}
        lost = dict(own) if self._writes else {}
        for rank, theirs in enumerate(world.gather(own)):
            for name in sorted(theirs.keys() - lost.keys()):
                lost[name] = f"rank {rank} {theirs[name]}"
                log.warning(f"{lost[name]}; it went on without {name}")
        if lost:
            self.record.summary["lost_outputs"] = lost

    def end(self, stopped: Failure | None = None) -> None:
        """Finishes the record of a run that reached its last step, or that a signal `stopped` after a step."""
        try:
            self._finish(stopped, write=self._writes, has_ended_well=True)
        finally:  # if the record cannot be written, these lines are all that is left of the result
            lines_of = stand_in_lines if self.record.stand_in else summary_lines
            target_loss = self.record.config["validation"]["target_loss"]
            lines = [*lines_of(self.record.summary), *target_lines(self.record.summary, target_loss, bool(stopped))]
            for line in lines if self._writes else ():
                print(line, flush=True)
        if self._writes:
            print(f"record: {self.folder / RECORD_NAME}", flush=True)

    def fail(self, failure: Failure, first: bool) -> None:
        """Finishes the record with `failure`. The rank that failed `first` also prints it."""
        print_failure(failure, first)
        try:
            self._finish(failure, write=self._recorded_failure() in (None, failure))
        except OSError as error:
            if failure.kind != "write_error":  # otherwise the failure itself has said it
                log.warning(f"the record is not finished: {error}")

    def _recorded_failure(self) -> Failure | None:
        """Returns the failure that another node has written. A node that wakes up late must not replace it."""
        with suppress(InputError):
            record = read_record(self.folder / RECORD_NAME)
            return None if record.status == "interrupted" else record.failure
        return None

    def _finish(self, failure: Failure | None, write: bool, has_ended_well: bool = False) -> None:
        if self._aggregator is not None:
            self.record.summary |= self._aggregator.summary()
        if goodput := self._goodput_so_far():
            self.record.summary["goodput"] = goodput
        self.progress.close(goodput if has_ended_well else None)  # after a failure, it goes past the last known step
        if sources := launch_sources(self.record.windows):
            self.record.summary["sources"] = sources
        if self._is_dry_run and "peak_memory_rank" in self.record.summary:
            self.record.summary["peak_memory_rank"] = self.record.config["comm"]["simulated_rank"]
        if self.record.stand_in:
            self.record.drop_measurements()
        if failure is None:
            self.record.finish("ok")
        else:
            self.record.fail(failure)
        if write:
            try:
                self.record.write(self.folder / RECORD_NAME)
            except WriteError:
                if failure is None:
                    raise
                # The disk may have room for the cause without the windows, which metrics.jsonl also has.
                self.record.model_copy(update={"windows": []}).write(self.folder / RECORD_NAME)
        while self._sinks:
            self._sinks.pop().close()
        if write and wants_log(self.record):
            write_log(self.folder)
