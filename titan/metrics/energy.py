"""The energy that the GPUs drew: during the steady steps, and in all."""

import time
from collections.abc import Callable
from typing import Any

from titan.metrics.telemetry import NoTelemetry, Telemetry
from titan.spec.record_fields import Summary


class Energy:
    """Measures one GPU's energy. A reading is slow, so it is taken only where steady steps begin or end."""

    def __init__(self, open_card: Callable[[], Telemetry]) -> None:
        self._joules, self._problem = 0.0, None
        try:
            self._card = open_card()
        except NoTelemetry as error:
            self._problem = str(error)
        self._first_joules, self._first_read_at = self._read(), time.monotonic()

    def start(self) -> None:
        self._joules -= self._read()

    def stop(self) -> None:
        self._joules += self._read()

    def _read(self) -> float:
        if self._problem is None:
            try:
                if (joules := self._card.energy_j()) is not None:
                    return joules
                self._problem = "the card has no energy counter"
            except NoTelemetry as error:
                self._problem = str(error)
        return 0.0

    def total(self, gather: Callable[[Any], list[Any]]) -> tuple[float, float] | None:
        """Returns the joules of all ranks and the seconds since this was created. Every rank must call it."""
        own = self._read() - self._first_joules
        ranks = gather(None if self._problem else own)
        return None if None in ranks else (sum(ranks), time.monotonic() - self._first_read_at)

    def summary(self, tokens: int, gather: Callable[[Any], list[Any]]) -> Summary:
        """Every rank must call it. `tokens` are those of all ranks' steady steps."""
        problem = self._problem
        if problem is None and self._joules <= 0:
            problem = "the energy counter did not move; run more steady steps"
        ranks = gather((self._joules, problem))
        if failed := [(rank, problem) for rank, (_, problem) in enumerate(ranks) if problem]:
            rank, problem = failed[0]
            return without_energy(problem if len(failed) == len(ranks) else f"rank {rank}: {problem}")
        return {"joules_per_token": sum(joules for joules, _ in ranks) / tokens, "energy_missing": None}


def without_energy(reason: str) -> Summary:
    return {"joules_per_token": None, "energy_missing": reason}
