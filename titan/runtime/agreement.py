"""Checks that all ranks of a job have the same settings and files, and says how they differ. No torch."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from titan.spec.errors import InputError
from titan.spec.lists import join_limited, name_ranks
from titan.spec.load import flatten
from titan.spec.paths import READ_PATHS, WRITTEN_PATHS

Facts = Mapping[str, Any]

# Every other key must be the same on all ranks, so a new key is safe until it is listed here.
_PER_NODE = {
    *WRITTEN_PATHS,
    "job.description",
    "job.print_config",
    "metrics.enable_tensorboard",
    "metrics.enable_wandb",
    "metrics.disable_color_printing",
    "comm.trace_buf_size",
}
# These may differ too. The files or devices that they name are compared instead.
_BY_CONTENT = {"job.device", "training.phases", *READ_PATHS}
_SHOWN_KEYS, _SHOWN_VALUES = 6, 3


class Disagreement(InputError):
    """The ranks cannot run one job together. Every rank raises the same error."""


class Ranks:
    """The ranks that decide something together. This base class is a single rank and needs no torch; `World` is all."""

    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]


SINGLE_RANK = Ranks()


def shared_settings(config: BaseModel) -> Facts:
    """Returns the settings that must be equal on all ranks."""
    settings = flatten(config.model_dump(mode="json"))
    shared = {key: value for key, value in settings.items() if key not in _PER_NODE and key not in _BY_CONTENT}
    return shared | {"from_step in training.phases": [one["from_step"] for one in settings.get("training.phases", ())]}


def require_same(by_rank: Sequence[Facts], remedy: str) -> None:
    """Raises `Disagreement` unless all ranks have the same facts. The message says which rank has which value."""
    found = []
    for key in dict.fromkeys(key for facts in by_rank for key in facts):
        holders: dict[str, list[int]] = {}
        for rank, facts in enumerate(by_rank):
            value = json.dumps(facts[key], ensure_ascii=False) if key in facts else "absent"
            holders.setdefault(value, []).append(rank)
        if len(holders) > 1:
            sides = [f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items()]
            found.append(f"{key} is {join_limited(sides, _SHOWN_VALUES, ' but ')}")
    if found:
        raise Disagreement(f"the ranks disagree: {join_limited(found, _SHOWN_KEYS, '; ')}. {remedy}")
