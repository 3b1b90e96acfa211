"""`titan.run`: trains from a program or a notebook, in fresh processes."""

import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from titan.bench.launcher import run_titan
from titan.runtime.dead_job import finish_dead_job
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError, error_from
from titan.spec.failure import Failure
from titan.spec.idle import CHECKPOINT_KEYS, keys_needing_checkpoints
from titan.spec.load import flatten, is_arg, load_config, with_overrides
from titan.spec.overrides import override_words
from titan.spec.record import RUN_ID_VARIABLE, RunRecord, new_run_id, read_record, record_path

_BASE = "debug_model"


def run(
    config: str | Path | JobConfig = _BASE, overrides: Mapping[str, Any] | None = None, nproc: int | str = 1
) -> RunRecord:
    """Trains as `titan train` does, and returns this launch's record. Its output goes to `sys.stderr`.

    Raises `InputError` for bad input, and `TitanError` for a run that fails or is stopped. Its `failure` says why.
    """
    if nproc != "auto" and (type(nproc) is not int or nproc < 1):
        raise InputError(f'nproc={nproc!r} should be a whole number of at least 1, or "auto"')
    if isinstance(config, JobConfig):  # turn it into a command line, which the record can then repeat
        given = flatten(overrides or {})
        overrides = _as_overrides(with_overrides(config, overrides or {}))
        overrides |= {key: given[key] for key in CHECKPOINT_KEYS if key in given}
        config = _BASE
    if not isinstance(config, str | Path):
        raise InputError(f"config should be a TOML file, a preset's name or a JobConfig, not a {type(config).__name__}")
    job = load_config(config, overrides)
    settings = flatten(overrides or {})
    for key, value in settings.items():
        is_written_as_toml = is_arg(key) or key == "training.phases"
        if isinstance(value, list | tuple) and not is_written_as_toml and any("," in str(item) for item in value):
            raise ConfigError(f"an entry of {key} has a comma, which an override cannot carry; put it in a TOML file")
    run_id = new_run_id()
    failure = _launch(["train", f"--config={config}", f"--nproc={nproc}", *override_words(settings)], run_id)
    path = record_path(job.job.dump_folder, run_id)
    if failure is None:
        return read_record(path)
    finish_dead_job(path, failure)
    if path.exists():
        failure = read_record(path).failure or failure
        failure = replace(failure, remedy="; ".join(filter(None, [failure.remedy, f"the record is {path}"])))
    raise error_from(failure)


def _as_overrides(config: JobConfig) -> dict[str, Any]:
    """Returns the overrides that turn the base preset into `config`."""
    wanted, usual = (flatten(one.model_dump(mode="json")) for one in (config, load_config(_BASE)))
    # Unless it is given, the dtype of the optimizer's state follows that of the weights.
    overrides = {key: one for key, one in wanted.items() if one != usual.get(key) or key == "optimizer.state_dtype"}
    if config.checkpoint.enable is None:  # a config file may set these without using them, but an override may not
        unused = keys_needing_checkpoints(config)
        overrides = {key: one for key, one in overrides.items() if key not in unused}
    return overrides


def _launch(words: list[str], run_id: str) -> Failure | None:
    variables = {
        # The ranks import what the caller would: this titan, and a model in the folder of the calling script.
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
        RUN_ID_VARIABLE: run_id,
    }
    with tempfile.TemporaryDirectory(prefix="titan-run-") as folder:
        return run_titan(words, Path(folder, "launch.log"), None, variables, echo=True).failure
