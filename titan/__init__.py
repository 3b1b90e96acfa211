"""A distributed LLM training benchmark. `docs/commands.md` lists the public names, which are imported on demand."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from titan.bench.call import run
    from titan.spec.config import JobConfig
    from titan.spec.errors import ConfigError, InputError, TitanError
    from titan.spec.load import load_config
    from titan.spec.record import RunRecord, read_record
    from titan.workloads.custom.stock import build_decoder

__all__ = [
    "ConfigError",
    "InputError",
    "JobConfig",
    "RunRecord",
    "TitanError",
    "build_decoder",
    "load_config",
    "read_record",
    "run",
]
_HOMES = {
    "run": "bench.call",
    "build_decoder": "workloads.custom.stock",
    "JobConfig": "spec.config",
    "load_config": "spec.load",
    **dict.fromkeys(("RunRecord", "read_record"), "spec.record"),
    **dict.fromkeys(("ConfigError", "InputError", "TitanError"), "spec.errors"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'titan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"titan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
