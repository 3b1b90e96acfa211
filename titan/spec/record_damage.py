"""Checks the types of the fields from which a validated run's quality is read."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from titan.spec.record import RunRecord


class _Fields(BaseModel):
    """Any field may be missing, as in the record of an earlier release or of a launch that failed early."""

    model_config = ConfigDict(strict=True)


class _Debug(_Fields):
    seed: int | None = None


class _Validation(_Fields):
    freq: int = 0
    freq_sequences: int | None = None
    target_loss: float | None = None


class _Config(_Fields):
    debug: _Debug = _Debug()
    validation: _Validation = _Validation()
    training: dict[str, Any] = {}
    checkpoint: dict[str, Any] = {}
    metrics: dict[str, Any] = {}


class _Applied(_Fields):
    layout: dict[str, Any] = {}
    dtype: str = ""
    first_step: int = 1


class _RunFigures(_Fields):
    steps: int | None = None
    clock_began_at: float | None = None
    tokens_to_target: float | None = None
    time_to_target_s: float | None = None


class _Window(_Fields):
    validation_loss: float | None = None
    grad_norm: float | None = None


class _ValidatedRun(_Fields):
    config: _Config
    applied: _Applied
    summary: _RunFigures
    windows: list[_Window]


def find_damage_in_validated_run(record: RunRecord) -> str | None:
    """Returns the first field of the wrong type, or None if there is none or the run does not validate."""
    settings = record.config.get("validation", {})
    is_off = isinstance(settings, dict) and not settings.get("enable") and "validation_loss" not in record.summary
    if record.kind != "train" or is_off:
        return None
    try:
        _ValidatedRun.model_validate({name: getattr(record, name) for name in _ValidatedRun.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))} has the wrong type"
    return None
