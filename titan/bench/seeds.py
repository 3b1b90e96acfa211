"""Checks the keys of a sweep that compares what its cases learn: `seeds` and `rank_by`."""

from collections import Counter
from collections.abc import Sequence

from titan.results.quality import QUALITY_METRICS, TIME_TO_TARGET, TOKENS_TO_TARGET, VALIDATION_LOSS
from titan.results.read import speed_metric
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError

SEED = "debug.seed"


def repeats_of_seeds(seeds: Sequence[int], in_file: int | None, on_command_line: int | None) -> int:
    """Returns the number of repeats. `--repeats` may cut the list short, for a first look."""
    if not seeds:
        raise ConfigError("seeds is empty; list some, as in seeds = [0, 1, 2, 3, 4], or remove the key")
    if twice := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise ConfigError(f"seeds has {twice[0]} twice, and repeats of one seed count once; replace or remove one")
    if in_file not in (None, len(seeds)):
        raise ConfigError(
            f"repeats = {in_file} disagrees with the {len(seeds)} seeds, one for each repeat; remove repeats"
        )
    if on_command_line and on_command_line > len(seeds):
        raise ConfigError(f"--repeats {on_command_line} needs more than the {len(seeds)} seeds; add some to seeds")
    return on_command_line or len(seeds)


def check_seeds_are_listed(seeds: object) -> None:
    if isinstance(seeds, int):
        raise ConfigError(f"seeds = {seeds} is not a list; name each seed, as in seeds = [0, 1, 2]")


def check_rank_by(metric: str, benchmark: str) -> None:
    usable = [speed_metric(benchmark), *(QUALITY_METRICS if benchmark == "train" else ())]
    if metric not in usable:
        raise ConfigError(f'rank_by = "{metric}" is no metric that ranks this sweep; use one of {usable}')


def require_metric(config: JobConfig, metric: str) -> None:
    """Raises `ConfigError` unless the job will give a value of the quality metric `metric` that can be judged."""
    target = config.validation.target_loss
    if not config.validation.enable:
        keys = "validation.enable" if metric == VALIDATION_LOSS else "validation.enable and validation.target_loss"
        raise ConfigError(f"it has no {metric}, as it does not validate; set {keys}")
    if metric != VALIDATION_LOSS and target is None:
        raise ConfigError(
            f"it has no {metric}, as it has no target; set validation.target_loss, or use {VALIDATION_LOSS}"
        )
    if metric == VALIDATION_LOSS and target is not None:
        raise ConfigError(
            f"it ends at validation.target_loss = {target:g}, so its {metric} says nothing; "
            f"use {TOKENS_TO_TARGET} or {TIME_TO_TARGET}, or unset the target"
        )
