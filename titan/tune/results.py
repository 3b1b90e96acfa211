"""The candidates that `titan tune` tried, and their results."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal, NamedTuple

from titan.results.stats import Estimate
from titan.spec.layout import Layout

CandidateStatus = Literal["untried", "measured", "dropped", "oom", "failed", "other_loss"]


class Sample(NamedTuple):
    """The result of one launch. Speeds are in tokens per second and device."""

    speed: float
    best_speed: float  # of its fastest log window
    memory_bytes: float


@dataclass(eq=False)
class Entry:
    """One candidate: its settings, its prediction and its measurements."""

    name: str
    settings: dict[str, Any]  # what it changes in the user's job
    layout: Layout
    recomputation: str
    predicted_speed: float | None = None
    predicted_memory_bytes: float | None = None
    status: CandidateStatus = "untried"
    reason: str = ""
    screening_runs: list[Sample] = field(default_factory=list)  # the launches that chose the finalist
    final: list[Sample] = field(default_factory=list)  # those that came after the choice

    @property
    def speed(self) -> float | None:
        samples = self.final or self.screening_runs
        return median(sample.speed for sample in samples) if samples else None

    @property
    def memory_bytes(self) -> float | None:
        return max((sample.memory_bytes for sample in self.screening_runs + self.final), default=None)


@dataclass(frozen=True)
class Tuning:
    """The result of a whole `titan tune`."""

    current: Entry
    challengers: list[Entry]  # those that were tried
    winner: Entry | None  # None if nothing ran
    finalist: Entry | None = None
    gain: Estimate | None = None  # the finalist's speed divided by that of the current settings, in the final alone
