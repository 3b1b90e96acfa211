"""Groups the launches that repeat each other, and finds what differs between two groups.

A record's facts are its config, its `applied` settings and its environment, as text under dotted keys.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from titan.results.read import Launch, is_number
from titan.spec.load import flatten
from titan.spec.record import RunRecord

# Two runs are comparable only if they agree in all facts that start with one of the prefixes in HARDWARE and WORK.
HARDWARE = ("environment.device_name", "environment.cpu", "environment.world_size", "applied.device")
_SHAPE, _LORA = "applied.shape.", "applied.lora."
WORK = (
    "kind",
    _SHAPE,
    "applied.work.",  # of a qualification's training
    "debug.moe_force_load_balance",
    _LORA,
    "applied.dtype",
    "applied.weights_dtype",
    "applied.layout.seq_len",
    "applied.layout.global_batch_size",
    "training.seq_len",
    "training.dataset_format",
    "optimizer.name",
)
# The part of WORK that leaves two runs comparable in quality.
RECIPE = ("applied.dtype", "applied.weights_dtype", "applied.layout.global_batch_size", "optimizer.name", _LORA)
_INCIDENTAL = ("job.dump_folder", "job.description", "job.print_config")


@dataclass
class Group:
    """Launches that repeat each other."""

    label: str
    launches: list[Launch]

    @property
    def record(self) -> RunRecord:
        return self.launches[0].record

    @property
    def case(self) -> str:
        return self.launches[0].case

    @cached_property
    def samples(self) -> dict[str, list[float]]:
        """The values of each metric, one from each launch that has it."""
        samples = defaultdict(list)
        for launch in self.launches:
            for name, value in launch.metrics.items():
                samples[name].append(value)
        return dict(samples)

    def values(self, key: str) -> list[float]:
        """Returns the positive numbers that the launches' summaries hold under `key`."""
        found = [launch.record.summary.get(key, 0) for launch in self.launches]
        return [value for value in found if is_number(value) and value > 0]

    @cached_property
    def facts(self) -> dict[str, str]:
        """The facts of the launches. Where the launches disagree, all their values are listed."""
        values: dict[str, set[str]] = defaultdict(set)
        for launch in self.launches:
            for key, value in facts_of(launch.record).items():
                values[key].add(value)
        return {key: ", ".join(sorted(seen)) for key, seen in values.items()}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def facts_of(record: RunRecord) -> dict[str, str]:
    """Returns the facts of a record that `migrate_record` has brought up to date."""
    facts = flatten(record.config)
    facts |= flatten({"kind": record.kind, "applied": record.applied, "environment": record.environment})
    if record.applied.get("device") == "cuda":
        # GPU runs on different host processors are comparable, so the processor goes under a key outside HARDWARE.
        facts["environment.host_cpu"] = facts.pop("environment.cpu", None)
    return {key: as_text(value) for key, value in facts.items() if key not in _INCIDENTAL and value not in (None, {})}


def group_launches(
    launches: Iterable[Launch], also_by: Sequence[str] = (), trust_names: bool = False, work: Sequence[str] = WORK
) -> list[Group]:
    """Groups the launches that share their case, hardware, work and config. Seeds and versions may differ.

    Facts that start with a prefix in `also_by` separate groups too. With `trust_names`, a named case stays one group
    when its config changes.
    """
    identifying = (*HARDWARE, *work, "applied.trainer", *also_by)
    members: dict[tuple[str, frozenset[tuple[str, str]]], list[Launch]] = defaultdict(list)
    for launch in launches:
        by_config = not (trust_names and launch.case)
        identity = frozenset(
            (key, value)
            for key, value in facts_of(launch.record).items()
            if key.startswith(identifying)
            or (by_config and not key.startswith(("applied.", "environment.", "debug.seed")))
        )
        members[launch.case, identity].append(launch)
    identities_by_case = defaultdict(list)
    for case, identity in members:
        identities_by_case[case].append(dict(identity))
    labels = {case: iter(_labels(case, identities)) for case, identities in identities_by_case.items()}
    return [Group(next(labels[case]), launches) for (case, _), launches in members.items()]


def _labels(case: str, identities: list[dict[str, str]]) -> list[str]:
    """Returns a label for each group of one case: the case's name, and the fewest settings that tell them apart."""
    keys = {key for identity in identities for key in identity}
    labels = [(case,) if case else ()] * len(identities)
    # Prefer the settings that the user chose to the facts that follow from them.
    for key in sorted(keys, key=lambda key: (key.startswith(("applied.", "environment.")), key)):
        longer = [(*label, f"{key}={one.get(key, 'unset')}") for label, one in zip(labels, identities, strict=True)]
        if len(set(longer)) > len(set(labels)):
            labels = longer  # type: ignore[assignment]
    return [", ".join(label) for label in labels]


def differences(a: Group, b: Group) -> dict[str, tuple[str, str]]:
    """Returns each fact that differs, with its value in `a` and in `b`."""
    pairs = {key: (a.facts.get(key, "unset"), b.facts.get(key, "unset")) for key in sorted(a.facts | b.facts)}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def took_turns(a: Group, b: Group) -> bool:
    """Whether the groups ran interleaved, so that their n-th launches found the machine in the same state."""
    if len(a.launches) != len(b.launches) or len(a.launches) < 2:
        return False
    rounds = [(x.time, y.time) for x, y in zip(a.launches, b.launches, strict=True)]
    return all(max(earlier) < min(later) for earlier, later in pairwise(rounds))


class GroupMismatch(NamedTuple):
    """The reason why two groups cannot be compared."""

    kind: str  # "hardware" or "work"
    facts: dict[str, tuple[str, str]]


def find_mismatch(a: Group, b: Group, any_model: bool = False) -> GroupMismatch | None:
    """Returns None if both groups did the same work on the same hardware. `any_model` ignores the model's shape."""
    different = {key: pair for key, pair in differences(a, b).items() if not (any_model and key.startswith(_SHAPE))}
    for kind, prefixes in (("hardware", HARDWARE), ("work", WORK)):
        facts = {key: pair for key, pair in different.items() if key.startswith(prefixes)}
        if facts:
            return GroupMismatch(kind, facts)
    return None


def why_incomparable(a: Group, b: Group, any_model: bool = False) -> str:
    """Returns what `find_mismatch` finds as a message, or "" if the groups are comparable."""
    mismatch = find_mismatch(a, b, any_model)
    if mismatch is None:
        return ""
    listed = "; ".join(f"{key} is {x} against {y}" for key, (x, y) in mismatch.facts.items())
    return f"different {mismatch.kind}: {listed}"
