"""A loss spike, and the batches that were left out because of one, as records and checkpoints hold them.

A batch is the global batch of one step. Batches are numbered from 1 in the order of the data, so step k trains on batch
k until a rollback leaves some out.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Self, cast

from pydantic import BaseModel

from titan.spec.record_fields import LeftOutFigures, SpikeFigures


class Spike(BaseModel):
    step: int
    loss: float
    usual_loss: float

    def figures(self) -> SpikeFigures:
        return {"step": self.step, "loss": self.loss, "usual_loss": self.usual_loss}

    def describe(self) -> str:
        return f"loss spike at step {self.step}: {self.loss:.4g}, from about {self.usual_loss:.4g}"


class LeftOut(BaseModel):
    """One skipped update, or one rollback."""

    action: Literal["skip", "rollback"]
    why: Literal["loss_spike", "not_finite"]
    step: int  # at which the spike or the NaN was seen
    loss: float | None  # None for NaN
    usual_loss: float | None
    first_step: int  # the updates from here up to `step` were undone or never made
    first_batch: int
    last_batch: int

    @classmethod
    def of(
        cls,
        action: Literal["skip", "rollback"],
        step: int,
        spike: Spike | None,
        first_step: int,
        batches: tuple[int, int],
    ) -> Self:
        """Without a `spike`, the loss or the gradient was not finite."""
        return cls(
            action=action,
            why="loss_spike" if spike else "not_finite",
            step=step,
            loss=spike.loss if spike else None,
            usual_loss=spike.usual_loss if spike else None,
            first_step=first_step,
            first_batch=batches[0],
            last_batch=batches[1],
        )

    def figures(self) -> LeftOutFigures:
        return cast(LeftOutFigures, self.model_dump())

    def cause(self) -> str:
        if self.loss is None or self.usual_loss is None:
            return f"the loss or the gradient became NaN or infinite at step {self.step}"
        return Spike(step=self.step, loss=self.loss, usual_loss=self.usual_loss).describe()

    def describe(self) -> str:
        if self.action == "skip":
            return f"{self.cause()}; its update is skipped"
        first, last = self.first_batch, self.last_batch
        batches = f"batch {first}" if first == last else f"batches {first} to {last}"
        return f"{self.cause()}; the run goes on from step {self.first_step} without {batches}"


def batch_gaps(left_out: Sequence[LeftOut]) -> Counter[int]:
    """Returns, by step, how many batches rollbacks have left out just before that step's own batch."""
    rollbacks = [one for one in left_out if one.action == "rollback"]
    batches = sorted({batch for one in rollbacks for batch in range(one.first_batch, one.last_batch + 1)})
    return Counter(batch - earlier for earlier, batch in enumerate(batches))


def batch_of(step: int, left_out: Sequence[LeftOut]) -> int:
    """Returns the number of the batch that `step` trains on."""
    return step + sum(count for before, count in batch_gaps(left_out).items() if before <= step)
