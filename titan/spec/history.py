"""What a run remembers of its earlier steps. A checkpoint's manifest holds these fields, so they outlive a launch."""

from pydantic import BaseModel

from titan.spec.spike import LeftOut, Spike


class History(BaseModel):
    recent_losses: list[float] = []  # so that a loss spike right after a resume is detected
    usual_loss: float | None = None  # the lowest running median since the last spike
    loss_spikes: list[Spike] = []  # those of the whole run so far that it trained through
    left_out: list[LeftOut] = []  # the skipped updates and the rollbacks of the whole run so far
