"""Runs the optimizer or embedding benchmark on one rank: joins the job, measures, and writes the record."""

import importlib.metadata
import os
from collections.abc import Callable
from functools import partial

from titan.metrics.environment import describe_environment
from titan.metrics.memory import forget_peak
from titan.micro.steps import Measurement, Skip
from titan.micro.torchrec_install import how_to_install
from titan.runtime.agreement import shared_settings
from titan.runtime.dead_job import finish_dead_job
from titan.runtime.supervised import explain_error, run_supervised
from titan.runtime.watchdog import print_failure
from titan.runtime.world import World
from titan.spec.errors import InputError, error_from
from titan.spec.failure import Failure
from titan.spec.micro import MicroConfig, OptimizerConfig
from titan.spec.record import RUN_ID_VARIABLE, RunRecord, new_run_id, record_path
from titan.spec.stand_in import is_stand_in

_TIMEOUT_S = 1800  # a rank may wait this long for another to compile


def run_rank(config: MicroConfig, command: list[str]) -> RunRecord:
    """Joins the job and measures. Among several ranks, the watchdog writes a failure into the record."""
    measure = find_benchmark(config)
    record: RunRecord | None = None  # until the ranks have agreed on its id

    def work(world: World) -> RunRecord:
        nonlocal record
        forget_peak(world.device)
        record = new_record(config, command, world)
        record_launch(config, record, world, measure)
        return record

    def report(failure: Failure, first: bool) -> None:
        if record is not None:
            finish_dead_job(record_path(config.job.dump_folder, record.id), failure)
        print_failure(failure, first)

    limit_s = _TIMEOUT_S + config.timing.seconds
    return run_supervised(
        work, config.job.device, shared_settings(config), limit_s, "the time limit in seconds", report
    )


def find_benchmark(config: MicroConfig) -> Callable[[World], Measurement]:
    """Returns the function that measures the benchmark of `config`."""
    if isinstance(config, OptimizerConfig):
        from titan.micro.optimizer import measure_optimizer

        return partial(measure_optimizer, config)
    try:
        from titan.micro.embeddings import measure_embeddings
    except (ImportError, OSError, AttributeError) as error:  # the last two come from kernels for another torch
        raise InputError(f"TorchRec does not load ({error}); {how_to_install()}") from None
    return partial(measure_embeddings, config)


def new_record(config: MicroConfig, command: list[str], world: World) -> RunRecord:
    """Returns a record that has no result yet, with the same id on all ranks."""
    record = RunRecord(
        id=world.gather(os.environ.get(RUN_ID_VARIABLE) or new_run_id())[0],
        kind="optimizer" if isinstance(config, OptimizerConfig) else "embeddings",
        stand_in=is_stand_in(world.device.type),
        command=command,
        config=config.model_dump(mode="json"),
        applied={"device": world.device.type, "dtype": "float32"},
        environment=describe_environment(world.device),
    )
    if record.kind == "embeddings":
        record.environment["torchrec"] = importlib.metadata.version("torchrec")
    return record


def record_launch(
    config: MicroConfig, record: RunRecord, world: World, measure: Callable[[World], Measurement]
) -> None:
    """Runs `measure`, and writes `record` with its result. A single rank also writes its failure there."""
    path = record_path(config.job.dump_folder, record.id)
    if world.rank == 0:
        record.write(path)
    world.barrier()
    try:
        result = measure(world)
        record.applied |= result.applied
        record.summary, record.windows = result.summary, result.windows
        if record.stand_in:
            record.drop_measurements()
        record.finish("ok")
    except Skip as skip:
        record.finish("skipped", str(skip))
    except (KeyboardInterrupt, SystemExit):
        if world.size == 1:  # with several ranks, the launcher finishes the record
            record.fail(Failure("interrupted", "stopped by a signal"))
            record.write(path)
        raise
    except Exception as error:
        smaller = "use a smaller model" if record.kind == "optimizer" else "lower embeddings.max_rows"
        failure, _ = explain_error(error, world.rank, memory_remedy=f"{smaller}, or shard over more ranks")
        if world.size == 1:  # with several ranks, this error may only be the result of another rank's death
            record.fail(failure)
            record.write(path)
        if failure.kind == "out_of_memory":
            raise error_from(failure) from None
        raise
    if world.rank == 0:
        record.write(path)
