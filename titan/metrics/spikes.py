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

    def __init__(self, recent_losses: list[float], spikes: list[Spike]) -> None:
        """A resumed run passes the losses and spikes that its checkpoint holds."""
        self.recent = deque(recent_losses, HISTORY)
        self.spikes = list(spikes)
        self._usual = math.inf

    def add(self, step: int, loss: float) -> Spike | None:
        """Returns the spike that begins at this step, if there is one."""
        spike = None
        if self.recent and not self._is_recovering(step):
            self._usual = min(self._usual, median(self.recent))
            if loss > self._usual + self._margin():
                self.spikes.append(spike := Spike(step=step, loss=loss, usual_loss=self._usual))
                self._usual = math.inf
        self.recent.append(loss)
        return spike

    def _is_recovering(self, step: int) -> bool:
        """Whether the last spike is recent and the loss has not come back from it."""
        if not self.spikes or (age := step - (last := self.spikes[-1]).step) > HISTORY:
            return False
        return min(list(self.recent)[-age:]) > last.usual_loss + _least_margin(last.usual_loss)

    def _margin(self) -> float:
        if len(self.recent) < _ENOUGH_HISTORY:
            return max(2 * max(self.recent), max(self.recent) + 3) - self._usual
        noise = median(abs(later - earlier) for earlier, later in pairwise(self.recent))
        return max(_least_margin(self._usual), _NOISE_FACTOR * noise)


def _least_margin(usual: float) -> float:
    return max(_LEAST_RISE, _LEAST_SHARE * usual)
