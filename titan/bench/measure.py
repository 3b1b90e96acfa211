"""Takes one sample, from a titan job or from a user's command, for `compare --run` and `bisect`."""

import logging
import time
from pathlib import Path

from titan.bench.job import LOG_NAME, BenchJob, describe_outcome, launch_job, require_real_device
from titan.bench.launcher import run_process
from titan.results.read import Results, add_record, load_results
from titan.results.trained_runs import ending_of, validates
from titan.spec.errors import InputError, TitanError
from titan.spec.record import RunRecord, new_run_id
from titan.spec.stand_in import is_stand_in

WALL_TIME = "wall_s"

log = logging.getLogger(__name__)


class DoesNotRun(TitanError):
    """A build or a launch failed, so there is no sample."""


def measure_job(job: BenchJob, label: str, out: Path, timeout_s: float, keep_misses: bool = False) -> Results:
    """Launches `job` once into a new folder below `out`. Raises `DoesNotRun` if the launch fails.

    With `keep_misses`, a run that diverged or that ran out of time before its target is returned, as unfinished.
    """
    folder = out / label / new_run_id()
    path, record = launch_job(job, folder, timeout_s)
    require_real_device(record)
    is_miss = validates(record) and ending_of(record) != "unusable"
    if record.status not in ("ok", "skipped") and not (keep_misses and is_miss):
        raise DoesNotRun(f"{label}: {describe_outcome(record, folder)}")
    log.info(f"{label}: {describe_outcome(record, folder)}")
    results = Results()
    add_record(results, path, record)
    return results


def measure_command(command: str, metric: str, checkout: Path, out: Path, timeout_s: float) -> tuple[float, Results]:
    """Runs a shell command. Returns its wall time or a metric of its result, and what it wrote under $TITAN_OUT."""
    if is_stand_in("cuda"):
        raise InputError(
            "the command would run on the stand-in GPU, where no time means anything; run titan without it"
        )
    label = checkout.name
    folder = out / label / new_run_id()
    began = time.perf_counter()
    exited = run_process(command, folder / LOG_NAME, timeout_s, {"TITAN_OUT": str(folder.resolve())}, checkout)
    value = time.perf_counter() - began
    if exited.failure:
        raise DoesNotRun(f"{label}: {exited.failure}; see {exited.log}")
    try:
        results = load_results(folder)
    except InputError:
        if metric != WALL_TIME:
            raise DoesNotRun(f"{label}: the command wrote no run.json or metrics-*.json under $TITAN_OUT") from None
        results = Results()
    if metric != WALL_TIME:
        value = only_value(results, metric)
    log.info(f"{label}: {metric} {value:.6g}")
    return value, results


def only_record(results: Results) -> RunRecord:
    if not results.launches:
        raise DoesNotRun("; ".join([*(problem.message for problem in results.problems), *results.skips]))
    return results.launches[0].record


def only_value(results: Results, metric: str) -> float:
    values = [launch.metrics[metric] for launch in results.launches if metric in launch.metrics]
    if len(values) != 1:
        names = sorted({name for launch in results.launches for name in launch.metrics})
        causes = "".join(f"; {problem.message}" for problem in results.problems[:3])
        raise DoesNotRun(f"a launch gave {len(values)} values of {metric}, not one (it has {names[:10]}){causes}")
    return values[0]
