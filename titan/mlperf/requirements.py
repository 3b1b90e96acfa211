"""Refuses, before any work starts, a job whose log could not be written or that lacks the task's data."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from titan.mlperf.task import DATA_FILES, DATA_URL, RULESET, USAGE, names_data_file
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.load import setting_of
from titan.spec.paths import is_url

LOG_KEY = "metrics.enable_mlperf_log"


def require_package(user: str) -> None:
    """Raises unless `mlperf-logging` is installed and knows the rules. `user` is the key or command that needs it."""
    spec = importlib.util.find_spec("mlperf_logging")
    if spec is None or spec.origin is None:
        raise InputError(
            f"{user} needs mlperf-logging, which titan's `mlperf` extra brings",
            remedy="run `pip install mlperf-logging`",
        )
    if not Path(spec.origin).with_name("compliance_checker").joinpath(f"{USAGE}_{RULESET}").is_dir():
        raise InputError(
            f"{user} needs the rules of MLPerf Training {RULESET}, which the installed mlperf-logging lacks",
            remedy="run `pip install --upgrade mlperf-logging`",
        )


def check_log_settings(config: JobConfig) -> None:
    """Refuses the log for a job that it cannot describe. A setting that only breaks a rule is logged as it is."""
    if not config.metrics.enable_mlperf_log:
        return
    validation = config.validation
    for is_met, need, remedy in (
        (validation.enable, "reports validation losses", "set validation.enable=true"),
        (validation.target_loss is not None, "times a run to a target", "set validation.target_loss"),
        (not config.is_chat, "counts whole sequences of text", 'set training.dataset_format="text"'),
    ):
        if not is_met:
            raise ConfigError(f"{LOG_KEY} is on, and MLPerf's log {need}", remedy=f"{remedy}, or {LOG_KEY}=false")


def check_task_data(config: JobConfig, exists: Callable[[str], object], trains: bool) -> None:
    """Says how to get the task's data, if the job would read a file of it that is not there."""
    is_read = {"training.dataset_path": trains, "validation.dataset_path": config.validation.enable or not trains}
    missing = []
    for key in DATA_FILES:
        path = setting_of(config, key)
        if is_read[key] and names_data_file(key, path) and not (is_url(path) or exists(path)):
            missing.append(path)
    if missing:
        settings = " and ".join(f"{key}=FOLDER/{name}" for key, name in DATA_FILES.items())
        raise InputError(
            f"MLPerf's data is missing: there is no .bin and .idx file at {' or '.join(missing)}",
            remedy=f"download the preprocessed C4 data set for Llama 3.1 8B from {DATA_URL}, and set {settings}",
        )
