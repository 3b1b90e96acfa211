"""Detects loss spikes from the loss of each step. It does not import torch."""

import math
from collections import deque
from itertools import pairwise
from statistics import median

from titan.spec.spike import Spike

HISTORY = 50  # steps
_ENOUGH_HISTORY = 10  # steps needed to estimate the noise
_LEAST_RISE = 0.5  # in nats
_LEAST_SHARE = 0.2  # as a share of the usual loss
_NOISE_FACTOR = 10  # times the median change from one step to the next; 9.5 standard deviations of normal noise


class SpikeDetector:
    """A spike is a loss far above the usual loss, which is the lowest running median since the last spike.

    Taking the lowest median makes a slow climb count as well as a sudden jump.
    """

    def __init__(self, recent_losses: list[float], spikes: list[Spike], usual: float | None = None) -> None:
        """A resumed run passes the losses, spikes and usual loss that its checkpoint holds."""
        self.recent = deque(recent_losses, HISTORY)
        self.spikes = list(spikes)
        self.usual = usual

    def check(self, step: int, loss: float) -> Spike | None:
        """Returns the spike that this loss would begin, if any. The loss does not become one of the recent ones."""
        if not self.recent or self._is_recovering(step):
            return None
        self.usual = usual = min(math.inf if self.usual is None else self.usual, median(self.recent))
        return Spike(step=step, loss=loss, usual_loss=usual) if loss > usual + self._margin(usual) else None

    def add(self, step: int, loss: float) -> Spike | None:
        """Adds the loss of a step that the run trains through. Returns the spike that begins there, if any."""
        if spike := self.check(step, loss):
            self.spikes.append(spike)
            self.usual = None
        self.recent.append(loss)
        return spike

    def restart(self) -> None:
        """Forgets the level of the loss, because new data may rightly have another."""
        self.recent.clear()
        self.usual = None

    def _is_recovering(self, step: int) -> bool:
        """Whether the last spike is recent and the loss has not come back from it."""
        if not self.spikes or (age := step - (last := self.spikes[-1]).step) > HISTORY:
            return False
        return min(list(self.recent)[-age:]) > last.usual_loss + _least_margin(last.usual_loss)

    def _margin(self, usual: float) -> float:
        if len(self.recent) < _ENOUGH_HISTORY:
            return max(2 * max(self.recent), max(self.recent) + 3) - usual
        noise = median(abs(later - earlier) for earlier, later in pairwise(self.recent))
        return max(_least_margin(usual), _NOISE_FACTOR * noise)


def _least_margin(usual: float) -> float:
    return max(_LEAST_RISE, _LEAST_SHARE * usual)
