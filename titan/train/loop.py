"""The training loop. It calls `Trainer.train_step`, and between steps it logs, validates and saves checkpoints."""

import gc
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn

import torch

from titan.data.store.watch import check_all
from titan.metrics.aggregator import Aggregator
from titan.metrics.ceiling import Peak, matmul_flops_per_s
from titan.metrics.corruption import check_bits
from titan.metrics.memory import take_peak
from titan.metrics.meter import PROFILED, STEADY, WARMUP
from titan.metrics.operator_digest import digest_of
from titan.metrics.profiler import Profiler
from titan.runtime import torchrun
from titan.runtime.progress import note_step
from titan.runtime.signals import PROFILE_SIGNAL, on_stop_signal, take_profile_request
from titan.runtime.watchdog import Watchdog
from titan.spec.errors import TitanError, error_from
from titan.spec.failure import Failure, signal_name
from titan.spec.history import History
from titan.spec.lists import join_limited
from titan.spec.record_fields import ValidationFigures
from titan.spec.shapes import DecoderShape
from titan.train.metering import Metering
from titan.train.rank_info import gather_rank_info
from titan.train.recorder import Recorder
from titan.train.resume.saving import Saver
from titan.train.spike_handler import SpikeHandler
from titan.train.target import Target
from titan.train.trainer import Trainer
from titan.train.validation import Validator

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        recorder: Recorder,
        watchdog: Watchdog,
        profiler: Profiler,
        peak: Peak,
        saver: Saver | None,
        history: History | None,
    ) -> None:
        """`history` is that of the checkpoint that the launch resumes from, or None for a new run."""
        self.trainer, self.recorder, self.watchdog, self.profiler = trainer, recorder, watchdog, profiler
        self.config, self.world, self.saver = trainer.config, trainer.world, saver
        float8 = "float8" in self.config.model.converters and not self.config.quantize.linear.float8.emulate
        on_cpu = self.world.device.type == "cpu"
        shape = trainer.workload.shape
        flops_per_weight = 4 if trainer.workload.lora else 6  # a frozen weight has no gradient
        head_flops = flops_per_weight * shape.head_weights if isinstance(shape, DecoderShape) else 0
        self.aggregator = Aggregator(
            trainer.counts, trainer.layout, peak, float8, gather_rank_info(trainer), on_cpu, head_flops
        )
        self.metering = Metering(trainer, recorder, self.aggregator)
        corpus, loader = trainer.validation_corpus, trainer.validation_loader
        self.validator = Validator(trainer, corpus, loader) if corpus and loader else None
        self.first_step = trainer.step + 1
        self._history = history or History()
        self.target = Target(trainer, recorder, self._history)
        # A spike may come before the first checkpoint is due.
        self._saves_start = history is None and self.config.training.on_spike == "rollback"
        self._saved_step = trainer.step
        self._steps_begun = 0  # in this launch, including those that a rollback has undone
        self._received_signals = [0]
        self._output_error: OSError | None = None
        warmup_steps = self.config.metrics.warmup_steps
        if warmup_steps is None:
            # The first step compiles, and the second is the first that runs with the optimizer's state allocated.
            warmup_steps = 2 if self.config.training.steps - trainer.step > 2 else 1
        self.warmup_steps = warmup_steps

    def run(self) -> int:
        """Trains to the last step or the target loss, and returns 0. After a stop signal, it returns its number."""
        self.recorder.begin(self.trainer, self.aggregator, self.saver.series if self.saver else None)
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            take_peak(self.world.device)
        stop = 0
        profiling = self.profiler.during(range(self.first_step, self.config.training.steps + 1))
        collection = _scheduled_collection(self.config.training.gc_freq)
        with on_stop_signal(self._received_signals.append), collection, profiling, self.metering.running() as meter:
            self.meter = meter
            self.spikes = SpikeHandler(self.trainer, self.recorder, meter, self._history)
            self._before_first_step()
            while not (self._is_finished or stop):
                with self._saving_if_the_data_fails():
                    lr = self._step(self.trainer.step + 1)
                if self._act_on_decision(lr):
                    continue
                stop = self._agree_on_signals()
                self._after_step(self.trainer.step, lr, is_stopping=bool(stop))
        if self._output_error is not None:
            raise self._output_error
        self._set_timeout(long=True)  # for the clean-up, such as closing a shared stream
        self._add_breakdown()
        self.recorder.note_lost_outputs(self.world, self.profiler.traces, self.profiler.snapshots)
        return 0 if self._is_finished else stop

    @property
    def _is_finished(self) -> bool:
        return self.trainer.step >= self.config.training.steps or self.target.reached is not None

    def _before_first_step(self) -> None:
        if self._is_finished:
            return
        if self.validator and self.config.validation.at_start and self.trainer.step == 0:
            self.recorder.write_start(self._validate()[0])
        if self.saver is not None and self._saves_start:
            self._save(self.saver, last=False)

    def _agree_on_signals(self) -> int:
        """Makes all ranks act at the same step on a signal to any of them. Returns the signal that stops the job, or 0.

        One all-reduce carries both: the lowest bit asks for a profile, and any stop signal outranks it.
        """
        step = self.trainer.step
        stop, wants_profile = divmod(self.world.max(2 * max(self._received_signals) + take_profile_request()), 2)
        if stop:
            log.info(f"{signal_name(stop)}: stopping after step {step}")
        elif wants_profile:
            end = self.profiler.request(step + 1 + max(0, self.warmup_steps - self._steps_begun))
            plan = "no step is left to profile" if end is None else f"all ranks write a trace after step {end}"
            log.info(f"{PROFILE_SIGNAL.name}: {plan}")
        return stop

    @contextmanager
    def _saving_if_the_data_fails(self) -> Iterator[None]:
        """Saves a checkpoint before a failure of streamed data ends the job, because the weights are still good."""
        try:
            yield
        except TitanError as error:
            if error.is_on_every_rank and self.saver is not None and self.trainer.step > self._saved_step:
                self._check_before_saving(self.trainer.step)
                self._save(self.saver, last=True)
            raise

    @contextmanager
    def _saving_if_the_output_fails(self) -> Iterator[None]:
        """Delays an error in writing the log, as when `tee` has exited, until the job has stopped and saved."""
        try:
            yield
        except OSError as error:
            if self.saver is None:
                raise
            self._output_error = self._output_error or error
            self._received_signals.append(signal.SIGPIPE)

    def _step(self, step: int) -> float:
        """Loads a batch and trains on it. Returns the learning rate."""
        note_step(step)
        profiled = self.profiler.due(step)
        self._set_timeout(long=not self._steps_begun or profiled)
        is_warmup, counted_steps = self._steps_begun < self.warmup_steps, self.profiler.operators.steps
        if is_warmup:
            self.meter.begin_step(WARMUP)
        else:
            self.meter.begin_step(PROFILED if profiled else STEADY)
        self._steps_begun += 1
        with self.profiler.watch(step, is_warmup) if profiled else nullcontext():
            with self.meter.loading_data(), self._waiting_for_stream():
                batch = next(self.trainer.loader)
            accepts = self.spikes.accepts_update if self.spikes.decides_each_step else None
            result = self.trainer.train_step(batch, self.watchdog.progress, accepts)
        self.meter.end_step(
            *result.loss,
            result.grad_norm,
            result.attention_span,
            result.routing,
            batch.counts,
            result.updated,
            result.sources,
        )
        if self.profiler.operators.steps > counted_steps:
            with self.meter.not_own_time():
                self.recorder.note_operators(digest_of(self.profiler.operators, self.world))
        if self._steps_begun == 1:
            gc.collect()
            gc.freeze()  # the objects from start-up and compilation live on, so later collections can skip them
        elif self.config.training.gc_freq and step % self.config.training.gc_freq == 0:
            gc.collect()
        return result.lr

    def _act_on_decision(self, lr: float) -> bool:
        """Ends the run or rolls it back, if the last step calls for that. Returns whether the run has gone back."""
        decision = self.spikes.take_decision()
        if decision.failure:
            self._log(self.trainer.step, lr, {})
            self._give_up(decision.failure)
        if decision.rolls_back:
            assert self.saver is not None
            with self._aside("spike"):
                self.profiler.discard_trace()
                self.spikes.roll_back(self.saver, self._saved_step)
            self._saved_step = self.trainer.step
        return decision.rolls_back

    def _after_step(self, step: int, lr: float, is_stopping: bool) -> None:
        """Validates, logs, saves a checkpoint and checks for corruption, if each is due."""
        interval = self.config.validation.interval(self.trainer.layout.global_batch_size)
        validate = self.config.validation.enable and (step % interval == 0 or self._is_finished)
        figures, elapsed_s = self._validate() if validate else (ValidationFigures(), None)
        last = is_stopping or self._is_finished
        if validate or last or step == self.first_step or step % self.config.metrics.log_freq == 0:
            self._log(step, lr, figures, elapsed_s)
        if self.saver is not None:
            self.saver.poll()
        freq = self.config.debug.corruption_check_freq
        if self.saver is not None and self.saver.due(step, last):
            self._check_before_saving(step)
            self._save(self.saver, last)
            return
        if last:
            self._check_files()
        if freq and step % freq == 0:
            self._check_bits(step)

    def _check_before_saving(self, step: int) -> None:
        self._check_files()
        if self.config.debug.corruption_check_freq:
            self._check_bits(step)

    def _check_files(self) -> None:
        """Fails if a token file has changed during the run. The loader checks only a few of them for each step."""
        if torchrun.place().local_rank == 0:
            with self.meter.not_own_time():
                check_all(self.trainer.corpus.watched)

    def _check_bits(self, step: int) -> None:
        with self._aside("corruption_check"):
            mismatches = check_bits(self.world, self.trainer.dtype, (self.config.debug.seed + step) % 2**63)
        summary = self.recorder.record.summary
        summary["corruption_checks"] += 1
        if mismatches:
            summary["corruption"] = {"step": step, "mismatches": [mismatch.figures() for mismatch in mismatches]}
            found = join_limited(list(map(str, mismatches)), 8, "; ")
            remedy = "take that hardware out of the job, test it with `titan qualify`, and run again"
            cause = f"silent corruption at step {step}: {found}. Nothing of this step is saved"
            ranks, hosts = {one.rank for one in mismatches}, [one.host for one in mismatches]
            self._give_up(Failure("corruption", cause, remedy, list(ranks), hosts))

    def _save(self, saver: Saver, last: bool) -> None:
        self._require_finite(self.spikes.check_losses())
        began = time.perf_counter()
        with self._aside("checkpoint"):
            self.metering.note_energy()
            self.recorder.progress.before_save(self.trainer.step)
            saver.save(last, self.target.added_to(self.spikes.policy.history()))
        self._saved_step = self.trainer.step
        if last:  # no later window will include its time
            self.recorder.record.summary["last_save_s"] = time.perf_counter() - began

    def _log(self, step: int, lr: float, validation: ValidationFigures, elapsed_s: float | None = None) -> None:
        """`elapsed_s` is the run's clock at the end of the validation, if there was one."""
        broken = self.spikes.check_losses()
        window = self.meter.close_window(step, lr, take_peak(self.world.device))
        elapsed_s = self.recorder.clock.elapsed_s() if elapsed_s is None else elapsed_s
        with self.meter.not_own_time(), self._saving_if_the_output_fails():  # only rank 0 writes
            self.recorder.write(self.aggregator.add(window, self.trainer.tokens_seen), validation, elapsed_s)
        self._require_finite(broken)

    def _require_finite(self, failure: Failure | None) -> None:
        if failure is not None:
            self._give_up(failure)

    def _give_up(self, failure: Failure) -> NoReturn:
        """Ends the job with a failure. Every rank must call it."""
        if self.saver is not None:  # an async save in progress is from before the failure, so let it finish
            with self._aside("checkpoint"):
                self.saver.wait()
        self.world.barrier()  # lets rank 0 write the row first
        raise error_from(failure)

    def _validate(self) -> tuple[ValidationFigures, float]:
        """Returns the figures, and the run's clock when they were known."""
        assert self.validator is not None
        with self._aside("validation"):
            self.recorder.begin_validation()
            figures = self.validator.run(self.watchdog.progress, self.meter.evaluating)
            elapsed_s = self.recorder.clock.elapsed_s()
            self.target.note_validation(figures["validation_loss"], elapsed_s)
        return figures, elapsed_s

    @contextmanager
    def _aside(self, kind: str) -> Iterator[None]:
        self._set_timeout(long=True)
        with self.meter.aside(kind):
            yield

    def _set_timeout(self, long: bool) -> None:
        """Sets how long the watchdog waits for progress before it reports a hang."""
        key = "init_timeout_seconds" if long else "train_timeout_seconds"
        self.watchdog.allow(getattr(self.config.comm, key), f"comm.{key}")

    def _waiting_for_stream(self) -> AbstractContextManager[None]:
        """Allows a long wait for streamed data: `datasets` waits up to 20 minutes for the hub's rate limit."""
        if not self.trainer.corpus.is_streamed:
            return nullcontext()
        return self.watchdog.allowing_at_least(self.config.comm.init_timeout_seconds, "comm.init_timeout_seconds")

    def _add_breakdown(self) -> None:
        if self.profiler.breakdown is not None:
            layout = self.trainer.layout
            flops = self.trainer.counts.flops_per_token(0) * layout.tokens_per_step / layout.world_size
            floor_s = flops / matmul_flops_per_s(self.world.device, self.trainer.dtype)
            self.recorder.record.summary |= {"breakdown": self.profiler.breakdown, "matmul_floor_s": floor_s}


@contextmanager
def _scheduled_collection(frequency: int) -> Iterator[None]:
    """Turns automatic garbage collection off. A pause on one rank stalls all, so all collect at the same steps."""
    was_enabled = gc.isenabled()
    if frequency:
        gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()
