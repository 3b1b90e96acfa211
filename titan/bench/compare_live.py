"""`titan compare --run`: launches two configs, commits or Pythons alternately, until the comparison is decided."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from titan.bench.interleave import compare_until_decided
from titan.bench.job import BenchJob, describe_outcome
from titan.bench.measure import DoesNotRun, measure_job
from titan.bench.seeds import SEED, require_metric
from titan.bench.worktrees import Worktrees, resolve_commit
from titan.micro.torchrec_install import check_torchrec
from titan.results.compare import Comparison, Rules, check_selection
from titan.results.loss import LOSS
from titan.results.quality import QUALITY_METRICS
from titan.results.quality_compare import compare_with_quality, required_quality
from titan.results.read import LATENCIES, MEMORY, Results, speed_metric
from titan.results.trained_runs import trained_runs
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.micro import Benchmark

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveComparison:
    """What the command line asks for."""

    what: Literal["configs", "commits", "pythons"]  # what the two names stand for
    names: tuple[str, str]
    overrides: tuple[Mapping[str, Any], Mapping[str, Any]]
    benchmark: Benchmark
    config: str | None
    nproc: int
    max_repeats: int
    timeout_s: float
    repository: Path | None
    build: str | None
    out: Path


def compare_live(request: LiveComparison, rules: Rules) -> Comparison:
    _check(request, rules)
    configs = request.names if request.what == "configs" else (request.config, request.config)
    jobs = [
        BenchJob(config, overrides, request.nproc, benchmark=request.benchmark)
        for config, overrides in zip(configs, request.overrides, strict=True)
    ]
    with ExitStack() as stack:
        # Another commit or environment has its own config keys, so only its own titan can check its job.
        if request.what == "configs":
            for side, job in zip("AB", jobs, strict=True):
                _check_job(job, side, rules)
        elif request.what == "pythons":
            jobs = [replace(job, python=_find_python(name)) for job, name in zip(jobs, request.names, strict=True)]
        else:
            repository = request.repository or Path()
            commits = [resolve_commit(repository, name) for name in request.names]
            trees = stack.enter_context(Worktrees(repository, request.build, request.out))
            jobs = [replace(job, checkout=trees.checkout(commit)) for job, commit in zip(jobs, commits, strict=True)]
        log.info(f"launches are kept in {request.out}")
        return compare_until_decided(*_measures(jobs, request, rules), rules, request.max_repeats)


def _measures(
    jobs: list[BenchJob], request: LiveComparison, rules: Rules
) -> tuple[Callable[[], Results], Callable[[], Results]]:
    """Runs the first round, and returns for each side a function that gives its next result, from the first on.

    If the verdict rests on quality, each later round takes the next seed, and a run that diverges is a result.
    """
    sides = dict(zip("AB", jobs, strict=True))
    first = {side: measure_job(job, side, request.out, request.timeout_s, True) for side, job in sides.items()}
    by_seed = bool(required_quality(compare_with_quality(first["A"], first["B"], replace(rules, in_turns=True))))
    for side, results in first.items():
        if results.unfinished and not by_seed:
            failed = results.unfinished[0]
            raise DoesNotRun(f"{side}: {describe_outcome(failed.record, failed.path.parents[2])}")
    if by_seed:
        log.info("quality is compared over seeds, so each round takes the next one")

    def rounds(side: str) -> Iterator[Results]:
        yield first[side]
        job, runs = sides[side], trained_runs(first[side])
        for number in count(1):
            seed = {SEED: runs[0].seed + number} if by_seed and runs else {}
            yield measure_job(
                replace(job, overrides={**job.overrides, **seed}), side, request.out, request.timeout_s, by_seed
            )

    return rounds("A").__next__, rounds("B").__next__


def _check_job(job: BenchJob, side: str, rules: Rules) -> None:
    config = job.check()
    for metric in rules.metrics:
        if metric in QUALITY_METRICS and isinstance(config, JobConfig):
            try:
                require_metric(config, metric)
            except ConfigError as error:
                raise ConfigError(f"side {side}: {error}") from None


def _check(request: LiveComparison, rules: Rules) -> None:
    if request.what == "configs" and request.config:
        raise InputError("with --run configs, A and B are the configs; leave out --config")
    if request.what != "configs" and request.benchmark == "train" and not request.config:
        raise InputError("--run commits and --run pythons need --config; name the job that both sides train")
    if request.what != "commits" and (request.repository or request.build):
        raise InputError("--repo and --build apply only to --run commits; leave them out")
    metrics = [speed_metric(request.benchmark), MEMORY]
    if request.benchmark == "train":
        metrics += [*LATENCIES, LOSS, *QUALITY_METRICS]
    check_selection(rules.metrics, [("", metric) for metric in metrics])
    if request.benchmark == "embeddings" and request.what != "pythons":
        check_torchrec()


def _find_python(name: str) -> str:
    if found := shutil.which(Path(name, "bin", "python")) or shutil.which(name):
        return str(found)
    raise InputError(f"{name} is not a Python; give an interpreter or a virtual environment that has titan installed")
