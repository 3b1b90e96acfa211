"""`titan compare --run`: launches two configs, commits or Pythons alternately, until the comparison is decided."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from titan.bench.interleave import compare_until_decided
from titan.bench.job import BenchJob
from titan.bench.measure import measure_job
from titan.bench.worktrees import Worktrees, resolve_commit
from titan.micro.torchrec_install import check_torchrec
from titan.results.compare import Comparison, Rules, check_selection
from titan.results.loss import LOSS
from titan.results.read import LATENCIES, MEMORY, speed_metric
from titan.spec.errors import InputError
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
            for job in jobs:
                job.check()
        elif request.what == "pythons":
            jobs = [replace(job, python=_find_python(name)) for job, name in zip(jobs, request.names, strict=True)]
        else:
            repository = request.repository or Path()
            commits = [resolve_commit(repository, name) for name in request.names]
            trees = stack.enter_context(Worktrees(repository, request.build, request.out))
            jobs = [replace(job, checkout=trees.checkout(commit)) for job, commit in zip(jobs, commits, strict=True)]
        log.info(f"launches are kept in {request.out}")
        measure_a = partial(measure_job, jobs[0], "A", request.out, request.timeout_s)
        measure_b = partial(measure_job, jobs[1], "B", request.out, request.timeout_s)
        return compare_until_decided(measure_a, measure_b, rules, request.max_repeats)


def _check(request: LiveComparison, rules: Rules) -> None:
    if request.what == "configs" and request.config:
        raise InputError("with --run configs, A and B are the configs; leave out --config")
    if request.what != "configs" and request.benchmark == "train" and not request.config:
        raise InputError("--run commits and --run pythons need --config; name the job that both sides train")
    if request.what != "commits" and (request.repository or request.build):
        raise InputError("--repo and --build apply only to --run commits; leave them out")
    metrics = [speed_metric(request.benchmark), MEMORY]
    if request.benchmark == "train":
        metrics += [*LATENCIES, LOSS]
    check_selection(rules.metrics, [("", metric) for metric in metrics])
    if request.benchmark == "embeddings" and request.what != "pythons":
        check_torchrec()


def _find_python(name: str) -> str:
    if found := shutil.which(Path(name, "bin", "python")) or shutil.which(name):
        return str(found)
    raise InputError(f"{name} is not a Python; give an interpreter or a virtual environment that has titan installed")
