"""What a run remembers of its earlier steps. A checkpoint's manifest holds these fields, so they outlive a launch."""

from pydantic import BaseModel

from titan.spec.spike import LeftOut, Spike


class Reached(BaseModel):
    """What a run took to reach `validation.target_loss`."""

    target_loss: float
    step: int
    tokens: int
    seconds: float  # on the run's clock
    joules: float | None


class History(BaseModel):
    recent_losses: list[float] = []  # so that a loss spike right after a resume is detected
    usual_loss: float | None = None  # the lowest running median since the last spike
    loss_spikes: list[Spike] = []  # those of the whole run so far that it trained through
    left_out: list[LeftOut] = []  # the skipped updates and the rollbacks of the whole run so far
    clock_began_at: float | None = None  # in seconds since 1970; see `titan/train/clock.py`
    joules: float | None = None  # that the GPUs have drawn since then, if it was measured
    lowest_validation_loss: float | None = None
    reached: Reached | None = None  # set if the run ended here, at its target

    def has_reached(self, target_loss: float | None) -> bool:
        """Whether the run ended at this very target."""
        return self.reached is not None and self.reached.target_loss == target_loss
