"""Goodput: splits a launch's wall time into productive steps and the causes that lost the rest."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from titan.metrics.meter import PROFILED, STEADY, WARMUP
from titan.spec.record_fields import GoodputFigures

CAUSES = (
    *("startup", "restore", WARMUP, "data", "straggler", "checkpoint", "validation", PROFILED),
    *("corruption_check", "redone", "spike", "other"),
)


class Goodput:
    """One rank's accounting. The ranks move in step, so it is also the whole job's."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._before_s: dict[str, float] = defaultdict(float)
        self.restored = False  # if not, the search for a checkpoint counts as start-up
        self.steps_to_redo = 0  # how many steps past the checkpoint an earlier launch had got
        self.steps_left_out = 0  # how many of this launch's steps a skip or a rollback has cost

    @contextmanager
    def restoring(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._before_s["restore"] += time.perf_counter() - start

    def end_startup(self, moment: float) -> None:
        self._before_s["restore"] *= self.restored
        self._before_s["startup"] = moment - self._began - self._before_s["restore"]

    def summary(
        self, seconds: Mapping[str, float], steps: Mapping[str, int], waits_s: Mapping[str, float]
    ) -> GoodputFigures:
        """Returns the figures up to now."""
        total_s = time.perf_counter() - self._began
        return account(total_s, {**self._before_s, **seconds}, steps, waits_s, self.steps_to_redo, self.steps_left_out)


def account(
    total_s: float,
    seconds: Mapping[str, float],
    steps: Mapping[str, int],
    waits_s: Mapping[str, float],
    redo: int,
    left_out: int = 0,
) -> GoodputFigures:
    """`seconds` and `steps` are by kind of work. `waits_s` is the time that the steady steps lost, by cause."""
    lost = dict.fromkeys(CAUSES, 0.0) | dict(seconds)
    productive = lost.pop(STEADY, 0.0)
    for cause, waited in waits_s.items():
        lost[cause] = min(waited, productive)
        productive -= lost[cause]
    step_s = productive / max(steps.get(STEADY, 0), 1)
    for kind in (WARMUP, PROFILED):  # these steps train too, so only their extra time is lost
        useful = min(lost[kind], step_s * steps.get(kind, 0))
        lost[kind], productive = lost[kind] - useful, productive + useful
    all_steps = max(sum(steps.values()), 1)
    undone_s = productive * min(left_out / all_steps, 1)
    lost["spike"] += undone_s
    lost["redone"] = min(productive * min(redo / all_steps, 1), productive - undone_s)
    productive = productive - undone_s - lost["redone"]
    lost["other"] += max(total_s - productive - sum(lost.values()), 0)
    return {"fraction": productive / total_s, "total_s": total_s, "productive_s": productive, "lost_s": lost}
