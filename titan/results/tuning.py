"""What `titan tune` tried, and what came of it."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal, NamedTuple

from titan.results.stats import Estimate
from titan.spec.layout import Layout

Fate = Literal["untried", "measured", "dropped", "oom", "failed", "other_loss"]


class Sample(NamedTuple):
    """Of one launch. Speeds are tokens a second a device."""

    speed: float
    best_speed: float  # of its fastest log window
    memory_bytes: float


@dataclass(eq=False)
class Entry:
    name: str
    settings: dict[str, Any]  # what it changes in the user's job
    layout: Layout
    recomputation: str
    predicted_speed: float | None = None
    predicted_memory_bytes: float | None = None
    fate: Fate = "untried"
    reason: str = ""
    heats: list[Sample] = field(default_factory=list)  # the launches that chose the finalist
    final: list[Sample] = field(default_factory=list)  # those that came after the choice

    @property
    def speed(self) -> float | None:
        samples = self.final or self.heats
        return median(sample.speed for sample in samples) if samples else None

    @property
    def memory_bytes(self) -> float | None:
        return max((sample.memory_bytes for sample in self.heats + self.final), default=None)


@dataclass(frozen=True)
class Tuning:
    current: Entry
    challengers: list[Entry]  # those that were tried
    winner: Entry | None  # None: nothing ran
    finalist: Entry | None = None
    gain: Estimate | None = None  # the finalist's speed over the current settings', from the final alone
