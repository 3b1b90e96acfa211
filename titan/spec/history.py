"""What a run remembers of its earlier steps. A checkpoint's manifest holds these fields, so they outlive a launch."""

from pydantic import BaseModel

from titan.spec.spike import Spike


class History(BaseModel):
    recent_losses: list[float] = []  # so that a loss spike right after a resume is detected
    loss_spikes: list[Spike] = []  # of the whole run so far
