"""Reads a sweep file, and expands it into checked cases."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from titan.bench.job import BenchJob
from titan.bench.seeds import SEED, check_rank_by, check_seeds_are_listed, repeats_of_seeds, require_metric
from titan.results.compare import selected
from titan.results.quality import QUALITY_METRICS
from titan.spec.config import Count, JobConfig, Positive
from titan.spec.errors import ConfigError, InputError
from titan.spec.idle import idle_overrides
from titan.spec.load import check_keys, flatten
from titan.spec.micro import Benchmark, MicroConfig, OptimizerConfig
from titan.spec.overrides import override_words, setting_text
from titan.spec.toml import find_toml, presets_folder, read_toml

log = logging.getLogger(__name__)

MOST_CASES, MOST_REPEATS = 10_000, 10_000
_LAUNCH_KEYS = ("config", "nproc", "nodes")


class Launching(BaseModel):
    """The keys that a case can set besides those of its config."""

    config: str | None
    nproc: Count = 1
    nodes: Count = 1


class Sweep(BaseModel):
    """The top-level keys of a sweep file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    description: str = ""
    benchmark: Benchmark = "train"
    config: str | None = None
    nproc: Count = 1
    nodes: Count = 1
    repeats: Annotated[Count, Field(le=MOST_REPEATS)] = 5
    seeds: (
        Annotated[list[Annotated[int, Field(strict=True, ge=0, lt=2**63)]], Field(max_length=MOST_REPEATS)] | None
    ) = None
    rank_by: str | None = None
    timeout_seconds: Positive = 3600
    verify: bool = False
    launcher: Literal["local", "slurm"] = "local"
    slurm_script: str = "multinode_trainer.slurm"
    slurm_options: list[str] = []
    overrides: dict[str, Any] = {}
    matrix: dict[str, Any] = {}
    cases: list[dict[str, Any]] = []


@dataclass(frozen=True)
class Case:
    name: str
    job: BenchJob

    @cached_property
    def config(self) -> JobConfig | MicroConfig:
        return self.job.check()

    def job_of(self, sweep: Sweep, repeat: int) -> BenchJob:
        """Returns the job of one repeat, with its seed."""
        return (
            replace(self.job, overrides={**self.job.overrides, SEED: sweep.seeds[repeat]}) if sweep.seeds else self.job
        )


def load_sweep(
    name: str, changes: Mapping[str, Any], overrides: Mapping[str, Any], find_device: Callable[[str], str] = str
) -> tuple[Sweep, list[Case]]:
    """Returns a sweep and its cases. `changes` replace top-level keys, and `overrides` apply to every case.

    `find_device` resolves `job.device`, which is part of the name of an optimizer's case.
    """
    path = find_toml(name, presets_folder() / "sweeps")
    in_file = read_toml(path)
    data = in_file | dict(changes)
    for key in data:
        if key in JobConfig.model_fields:
            raise ConfigError(
                f"{path} has a job's section [{key}], which a sweep does not; put such settings under [overrides], "
                "or write a sweep whose `config` names this file"
            )
    check_keys(data, f" in the sweep {path}", Sweep.model_fields, "a launch's settings go under [overrides]")
    try:
        check_seeds_are_listed(data.get("seeds"))
        sweep = Sweep.model_validate(data)
        _check_launcher(sweep)
        if sweep.rank_by is not None:
            check_rank_by(sweep.rank_by, sweep.benchmark)
        if sweep.seeds is not None:
            if sweep.benchmark != "train":
                raise ConfigError(f'seeds are for training, not for benchmark = "{sweep.benchmark}"; use repeats')
            repeats = repeats_of_seeds(sweep.seeds, in_file.get("repeats"), changes.get("repeats"))
            sweep = sweep.model_copy(update={"repeats": repeats})
        cases = [_case(sweep, path, settings, overrides, find_device) for settings in _case_settings(sweep)]
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"sweep {path}: {problem['loc'][0]}: {problem['msg']}; see docs/commands.md") from None
    except ConfigError as error:
        raise ConfigError(f"sweep {path}: {error}") from None
    if twice := [name for name, count in Counter(case.name for case in cases).items() if count > 1]:
        raise ConfigError(f"sweep {path} has the case {twice[0]!r} twice; remove one, or give it another name")
    return sweep, cases


def select_cases(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """Returns the cases that match one of `patterns`, or all of them if there is no pattern."""
    for pattern in patterns:
        if not any(selected([pattern], case.name) for case in cases):
            raise InputError(f"--case {pattern!r} matches no case; use one of {[case.name for case in cases]}")
    return [case for case in cases if selected(patterns, case.name)]


def warn_of_useless_settings(sweep: Sweep, cases: Sequence[Case]) -> None:
    """Warns before any launch, whose own warnings go only to its log.

    A setting that all cases share may be meant for some of them, so it passes if it acts in one.
    """
    if sweep.rank_by in QUALITY_METRICS and not sweep.seeds:
        log.warning(f"a winner by {sweep.rank_by} needs several seeds; add seeds = [0, 1, 2, 3, 4] to the sweep")
    if sweep.benchmark != "train":
        return
    shared = {
        key: value
        for key, value in cases[0].job.overrides.items()
        if all(case.job.overrides.get(key) == value for case in cases)
    }
    for message in _idle(cases[0], shared):
        if all(message in _idle(case, shared) for case in cases):
            log.warning(message)
    for case in cases:
        for message in _idle(case, {key: value for key, value in case.job.overrides.items() if key not in shared}):
            log.warning(f"case {case.name!r}: {message}")


def _idle(case: Case, settings: Mapping[str, Any]) -> list[str]:
    assert isinstance(case.config, JobConfig)
    return list(idle_overrides(case.config, override_words(settings)))


def _check_launcher(sweep: Sweep) -> None:
    if sweep.verify and sweep.launcher == "slurm":
        raise ConfigError("verify runs on this node, not through Slurm; turn it off and run `titan verify` on a node")
    if sweep.benchmark != "train" and sweep.verify:
        raise ConfigError(f'verify checks the trainer, not benchmark = "{sweep.benchmark}"; turn it off')
    if sweep.benchmark != "train" and sweep.launcher == "slurm":
        raise ConfigError(
            f'launcher = "slurm" starts the trainer, not benchmark = "{sweep.benchmark}"; run the sweep on one node, '
            "or `titan micro` under torchrun on several"
        )


def _case_settings(sweep: Sweep) -> list[dict[str, Any]]:
    """Returns each combination of the matrix, then the single cases. With neither, the base config is the one case."""
    matrix = flatten(sweep.matrix)
    for key, values in matrix.items():
        if not isinstance(values, list) or not values:
            raise ConfigError(f"matrix key {key} needs a list of values, as in [1, 2]; fixed ones go under [overrides]")
    count = len(sweep.cases) + (math.prod(map(len, matrix.values())) if matrix else 0)
    if count > MOST_CASES:
        raise ConfigError(
            f"its {count:,} cases are past the limit of {MOST_CASES:,}; shorten the matrix's lists, or split the sweep"
        )
    combinations = [dict(zip(matrix, values, strict=True)) for values in itertools.product(*matrix.values())]
    singles = [{key.removeprefix("overrides."): value for key, value in flatten(one).items()} for one in sweep.cases]
    return (combinations if matrix or not singles else []) + singles


def _case(
    sweep: Sweep, path: Path, settings: dict[str, Any], on_top: Mapping[str, Any], find_device: Callable[[str], str]
) -> Case:
    own = {key: value for key, value in settings.items() if key != "name"}
    name = str(settings.get("name") or ", ".join(f"{k}={setting_text(v)}" for k, v in own.items()) or path.stem)
    if sweep.benchmark == "train" and not (own.get("config") or sweep.config):
        raise ConfigError('no config is named; add a line such as config = "debug_model" at the top')
    launching = Launching.model_validate({key: own.pop(key, getattr(sweep, key)) for key in _LAUNCH_KEYS})
    config = launching.config
    for suffix in ("", ".toml"):  # a file in the sweep's folder comes before a preset
        file = path.parent / f"{launching.config}{suffix}"
        if launching.config and file.is_file() and not file.samefile(path):
            config = str(file)
            break
    overrides = flatten(sweep.overrides) | own | dict(on_top)
    job = BenchJob(config, overrides, launching.nproc, launching.nodes, benchmark=sweep.benchmark)
    if job.nodes > 1 and sweep.launcher != "slurm":
        raise ConfigError(f'case {name!r} asks for {job.nodes} nodes; set launcher = "slurm", or nodes = 1')
    if sweep.seeds and SEED in overrides:
        raise ConfigError(f"case {name!r} sets {SEED}, which seeds sets for each repeat; remove one of the two")
    try:
        checked = job.check()
        if isinstance(checked, JobConfig) and sweep.rank_by in QUALITY_METRICS:
            require_metric(checked, sweep.rank_by)
    except ConfigError as error:
        raise ConfigError(f"case {name!r}: {error}") from None
    if isinstance(checked, OptimizerConfig) and not settings.get("name"):
        device = find_device(checked.job.device)
        return Case(checked.case_name(device, job.nproc), replace(job, overrides=overrides | {"job.device": device}))
    return Case(name, job)
