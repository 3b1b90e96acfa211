"""A loss spike, as records and checkpoints hold it."""

from pydantic import BaseModel

from titan.spec.record_fields import SpikeFigures


class Spike(BaseModel):
    step: int
    loss: float
    usual_loss: float

    def figures(self) -> SpikeFigures:
        return {"step": self.step, "loss": self.loss, "usual_loss": self.usual_loss}

    def describe(self) -> str:
        return f"loss spike at step {self.step}: {self.loss:.4g}, from about {self.usual_loss:.4g}"
