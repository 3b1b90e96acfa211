"""The reference points: the curves of healthy runs. `scripts/converge_reference.py` writes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from titan.spec.record_fields import WindowRow

PATH = Path(__file__).with_name("reference.json")

Curve = dict[int, float]  # by step


class RunCurves(NamedTuple):
    """A run's figures at its validations."""

    losses: Curve
    grad_norms: Curve


class ReferencePoints(BaseModel):
    measured_with: dict[str, Any]
    settings: dict[str, Any]  # see `task_settings`
    data_fingerprint: str
    validation_fingerprint: str
    target_loss: float
    tokens_per_step: int
    steps: list[int]
    losses: dict[int, list[float]]  # by seed. These runs went on past the target, to the end of the schedule.
    grad_norms: dict[int, list[float]]

    @property
    def runs(self) -> list[RunCurves]:
        return [
            RunCurves(self._by_step(self.losses[seed]), self._by_step(self.grad_norms[seed])) for seed in self.losses
        ]

    def _by_step(self, values: Sequence[float]) -> Curve:
        return dict(zip(self.steps, values, strict=True))


def load_reference() -> ReferencePoints:
    return ReferencePoints.model_validate_json(PATH.read_bytes())


def curves_of(windows: Sequence[WindowRow]) -> RunCurves:
    """Returns the curves in a run's log windows. A record stores a NaN as null, and such a window is left out."""
    rows = [row for row in windows if None not in (row.get("validation_loss"), row.get("grad_norm"))]
    return RunCurves(
        {row["step"]: row["validation_loss"] for row in rows}, {row["step"]: row["grad_norm"] for row in rows}
    )
