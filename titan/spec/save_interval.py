"""The time between saves that loses least, if failures come at random at a steady rate.

The model is Daly's (2006): an interval of work and its save, with a restart after each failure, takes
M e^(R/M) (e^((T+C)/M) - 1) on average. M is the mean time between failures, T the interval, C a save and R a restart.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SaveAdvice:
    mtbf_s: float  # the mean time between failures of the whole job
    save_s: float  # how long a save holds up training
    restart_s: float  # from a failure to the next step

    @property
    def interval_s(self) -> float:
        """Finds where the derivative of `goodput_at` is zero, by bisection. That is always below `mtbf_s`."""
        low, high = 0.0, 1.0
        for _ in range(50):
            share = (low + high) / 2
            is_short = math.log1p(-share) + share + self.save_s / self.mtbf_s > 0
            low, high = (share, high) if is_short else (low, share)
        return high * self.mtbf_s

    def goodput_at(self, interval_s: float) -> float:
        exposed = (interval_s + self.save_s) / self.mtbf_s
        survival = math.exp(-exposed - self.restart_s / self.mtbf_s)
        return interval_s / self.mtbf_s * survival / -math.expm1(-exposed)

    def figures(self) -> dict[str, float]:
        return {
            "mtbf_hours": self.mtbf_s / 3600,
            "save_s": self.save_s,
            "restart_s": self.restart_s,
            "interval_minutes": self.interval_s / 60,
            "predicted_goodput": self.goodput_at(self.interval_s),
        }
