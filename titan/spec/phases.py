"""`training.phases`: the steps at which a run's data changes, with their checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import tomli
from pydantic import BeforeValidator, SerializerFunctionWrapHandler, ValidationError, model_serializer

from titan.spec.errors import InputError, error_from
from titan.spec.key_types import Count, Names, Section

DATA_KEYS = ("dataset_path", "dataset", "mixture")
_EXAMPLE = '[{from_step = 1000, dataset_path = "data"}]'


class Phase(Section):
    """The data from one step on. Its keys mean what those of `[training]` do, and exactly one of them is set."""

    from_step: Count
    dataset_path: str | None = None
    dataset: str | None = None
    mixture: Names = ()

    @property
    def data_settings(self) -> dict[str, Any]:
        """The values that the keys of `[training]` would have for this data."""
        return {"dataset_path": self.dataset_path, "dataset": self.dataset or "builtin", "mixture": self.mixture}

    @model_serializer(mode="wrap")
    def _without_unset_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the other kinds of data, since TOML has no null."""
        return {key: value for key, value in serialize(self).items() if value}


def _read_phases(value: Any) -> tuple[Phase, ...]:
    """Reads an array of tables. On the command line it is written as in TOML, and an empty text means no phases."""
    if isinstance(value, str):
        try:
            value = tomli.loads(f"phases = {value.strip() or '[]'}")["phases"]
        except (ValueError, RecursionError):
            raise ValueError(f"should be an array of TOML tables, as in '{_EXAMPLE}'") from None
    if not isinstance(value, list | tuple) or not all(isinstance(table, dict | Phase) for table in value):
        raise ValueError(f"should be an array of tables; write each under [[training.phases]], or as '{_EXAMPLE}'")
    phases = tuple(_read_phase(table, number) for number, table in enumerate(value, 1))
    for earlier, later in pairwise(phase.from_step for phase in phases):
        if earlier == later:
            raise ValueError(f"has two phases with from_step={later}; keep one, or join their data in a mixture")
        if earlier > later:
            raise ValueError(f"has from_step={later} after from_step={earlier}; list the phases in rising order")
    return phases


def _read_phase(table: dict[str, Any] | Phase, number: int) -> Phase:
    keys = "a phase has from_step, and one of dataset_path, dataset and mixture"
    try:
        phase = Phase.model_validate(table)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")  # a typo explains the others
        key, reason = problem["loc"][0], problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "extra_forbidden":
            raise ValueError(f"has the unknown key {key} in phase {number}; {keys}") from None
        if problem["type"] == "missing":
            raise ValueError(f"has no {key} in phase {number}; {keys}") from None
        raise ValueError(f"has {key}={problem['input']!r} in phase {number}, which {reason}") from None
    if len(given := [key for key in DATA_KEYS if getattr(phase, key)]) != 1:
        raise ValueError(f"has {' and '.join(given) or 'no data'} in phase {number}; {keys}")
    return phase


Phases = Annotated[tuple[Phase, ...], BeforeValidator(_read_phases)]


@contextmanager
def naming_phase(phase: Phase) -> Iterator[None]:
    """Adds the phase to the message of bad input."""
    try:
        yield
    except InputError as error:
        cause = f"in the phase from step {phase.from_step} of training.phases: {error.cause}"
        raise error_from(replace(error.failure, cause=cause)) from None
