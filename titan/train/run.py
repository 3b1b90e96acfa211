"""Runs one rank of a training job: it joins the others, builds the trainer, trains, and reports how it ended."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from titan.data.loader import rows_trained
from titan.kernels.allocator import release_memory, use_allocator, use_cuda_allocator
from titan.metrics.ceiling import find_peak
from titan.metrics.memory import forget_peak
from titan.metrics.profiler import Profiler
from titan.runtime.clock import launch_began
from titan.runtime.dead_job import start_record_helper
from titan.runtime.dtypes import compute_dtype
from titan.runtime.failure_file import has_titan_parent, report_to_parent
from titan.runtime.numa import bind_beside, gpu_folder
from titan.runtime.signals import on_stop_signal
from titan.runtime.supervised import explain_error
from titan.runtime.watchdog import TORCH_TIMEOUT_MARGIN_S, Watchdog, print_traceback
from titan.runtime.world import World, device_type, join_world
from titan.spec.config import JobConfig
from titan.spec.failure import Failure, stopped_by
from titan.spec.record import RECORD_NAME, RunRecord
from titan.train.agreement import agree_on_start, job_facts
from titan.train.build import build_trainer
from titan.train.length import Progress
from titan.train.loop import Loop
from titan.train.recorder import Recorder
from titan.train.resume.redone import steps_to_redo
from titan.train.resume.saving import Saver
from titan.train.resume.start import find_start, saving_store, store_of
from titan.train.resume.state import restore


def run_rank(
    config: JobConfig,
    command: list[str],
    simulated_size: int | None = None,
    instead: Callable[[JobConfig, World, Recorder, Watchdog], None] | None = None,
    kind: str = "train",
    keep: Callable[[RunRecord], None] = lambda _record: None,
    check_memory: Callable[[], None] = lambda: None,
    began: float | None = None,
) -> int:
    """Joins the job, trains, and finishes the record. Returns the exit code.

    Among several ranks, a failure ends the process instead. `instead` replaces the training, as for a validation, and
    `kind` is then the kind of the record. `keep` receives the record. `check_memory` runs once there is a record, so
    that its refusal is written there. `began` is when the launcher began this launch, on `time.perf_counter`.
    """
    began = began or launch_began()
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", str(config.comm.trace_buf_size))
    timeout_s = max(config.comm.init_timeout_seconds, config.comm.train_timeout_seconds) + TORCH_TIMEOUT_MARGIN_S
    device = "cpu" if config.comm.mode == "fake_tensors" else config.job.device
    cuda_allocator = use_cuda_allocator() if device_type(device) == "cuda" else None  # before CUDA starts
    world = join_world(device, timeout_s, simulated_size, config.comm.simulated_rank, job_facts(config))
    forget_peak(world.device)
    recorder = Recorder(config, world, command, began)
    recorder.record.kind = kind
    if cuda_allocator is not None:
        recorder.record.applied["cuda_allocator"] = cuda_allocator
    keep(recorder.record)
    watchdog = Watchdog(world, recorder.fail)
    watchdog.allow(config.comm.init_timeout_seconds, "comm.init_timeout_seconds")
    try:
        with on_stop_signal(_stop_now):  # the loop has its own handler, which waits for the end of the step
            recorder.open()
            if watchdog.active and world.rank == 0 and not has_titan_parent():
                start_record_helper(recorder.folder / RECORD_NAME, watchdog.note)
            check_memory()
            stop_signal = (instead or _train)(config, world, recorder, watchdog)
        failure = stopped_by(stop_signal) if stop_signal else None
        recorder.end(failure)
        world.barrier()
    except BaseException as error:  # PyTorch's checkpoint error is not an Exception
        # The launcher answers a failure with SIGTERM, which must not cut the report short.
        with on_stop_signal(lambda _number: None):
            failure, stack = _explain(error, config, world)
            if watchdog.active:
                watchdog.fail(failure, stack)
            report_to_parent(failure)
            print_traceback(stack)
            recorder.fail(failure, first=True)
    watchdog.stop()
    world.close()
    return failure.exit_code if failure else 0


class _Stopped(BaseException):
    """A signal arrived outside the training loop. The argument is its number."""


def _stop_now(number: int) -> None:
    raise _Stopped(number)


def _train(config: JobConfig, world: World, recorder: Recorder, watchdog: Watchdog) -> int:
    """Builds the trainer and runs the loop. Returns 0, or the number of the signal that stopped it early."""
    if world.device.type == "cpu":
        recorder.record.applied["cpu_allocator"] = use_allocator(config.job.cpu_allocator)
    elif config.job.numa_binding:
        recorder.record.applied["numa_nodes"] = world.gather(bind_beside(gpu_folder(world.device)))
    peak = find_peak(
        world.device, compute_dtype(config.training, world.device.type), config.metrics.peak_tflops, world.gather
    )
    profiler = Profiler(config.profiling, Path(config.job.dump_folder), world.device, world.rank)
    try:
        with ExitStack() as ignoring_signals, ExitStack() as cleanup:
            if config.checkpoint.enable and world.rank == 0:
                cleanup.enter_context(store_of(config).claim())
            with recorder.goodput.restoring():  # finding a checkpoint includes checking its contents
                start = find_start(config, world.size, world, first_node=world.rank == 0)
            keeps_nothing = recorder.record.stand_in and config.keeps_last_weights  # its weights have no values
            store = saving_store(config, recorder.record.id) if config.saves and not keeps_nothing else None
            agree_on_start(start, world, store)
            saved = start.resumed.manifest if start.resumed else None
            done = Progress(saved.step, rows_trained(saved.data_position), saved.data.fingerprint) if saved else None
            recorder.start_clock(saved)
            trainer = build_trainer(start.config, world, start.shape, done)
            cleanup.enter_context(trainer.loader)
            if trainer.workload.is_custom and world.device.type == "cpu":
                # As on a GPU, the full copies of the model that were built for counting are not part of the peak.
                gc.collect()
                release_memory()
                use_allocator(recorder.record.applied["cpu_allocator"])
                forget_peak(world.device)
            with recorder.goodput.restoring():
                restore(trainer, start)
            recorder.goodput.restored = bool(start.resumed or start.initial)
            if start.resumed:
                recorder.goodput.steps_to_redo = world.max(steps_to_redo(start) if world.rank == 0 else 0)
            recorder.record.applied["resumed_from"] = str(start.resumed.folder) if start.resumed else None
            saver = Saver(trainer, start, recorder.record.id, recorder.progress.note_saved) if store else None
            if saver is not None and world.size == 1:  # among several ranks, a failure cannot wait for the others
                cleanup.callback(saver.wait)
            try:
                return Loop(trainer, recorder, watchdog, profiler, peak, saver, saved).run()
            except BaseException:
                if world.size > 1:  # the launcher's SIGTERM follows, and would interrupt closing the loader
                    ignoring_signals.enter_context(on_stop_signal(lambda _number: None))
                raise
    except torch.OutOfMemoryError:
        profiler.snapshot("out_of_memory")
        raise
    finally:
        profiler.close()


def _explain(error: BaseException, config: JobConfig, world: World) -> tuple[Failure, str]:
    """Returns the failure for `error`, and the traceback if the error is an unexpected one."""
    if isinstance(error, _Stopped):
        return stopped_by(error.args[0]), ""
    training = config.training
    memory_remedy = (
        f"lower training.local_batch_size (now {training.local_batch_size}; training.global_batch_size keeps the "
        f'size of a step) or training.seq_len (now {training.seq_len}), set activation_checkpoint.mode="full" (now '
        f'"{config.activation_checkpoint.mode}"), raise training.loss_chunks (now {training.loss_chunks}), set '
        f'parallelism.fsdp_reshard_after_forward="always", or shard over more ranks (now {world.size}; --nproc, '
        "--nnodes, parallelism.data_parallel_shard_degree, parallelism.tensor_parallel_degree)"
    )
    return explain_error(error, world.rank, memory_remedy)
