"""The fastest layouts that fit, at the config's global batch."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from titan.plan.choices import ALL_CHUNKS, CP, EP, MODE, OPTION, PP, REPLICATE, SCHEDULE, SHARD, TP, Choices, Settings
from titan.plan.cluster import Cluster
from titan.plan.job import BYTES, describe_job
from titan.plan.predict import Prediction, predict
from titan.plan.speed import least_seconds
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import changed, setting_of
from titan.spec.shapes import DecoderShape

MOST_RANKS = 2**17
# Of a layout's variants that are this near its best speed, the smallest wins: the rest buy noise with memory.
TIE = 1.01
# Further chunks only add work; and the least memory lies at one end or the other.
_FASTEST_CHUNKS, _SMALLEST_CHUNKS = ALL_CHUNKS[:2], (ALL_CHUNKS[-1], 0)


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    prediction: Prediction


def kind_of(settings: Settings) -> tuple[Any, ...]:
    """Candidates of one kind differ too little to be worth listing both."""
    return settings[REPLICATE] > 1, *map(settings.get, (TP, CP, PP, EP, SCHEDULE, MODE, OPTION))


@dataclass(frozen=True)
class Search:
    config: JobConfig
    shape: DecoderShape
    cluster: Cluster
    ranks: int
    fixed: Collection[str] = ()  # keys that stay as the config has them

    @cached_property
    def choices(self) -> Choices:
        return Choices(self.config, self.shape, self.ranks, self.cluster.ranks_per_node, self.fixed)

    def best(self, count: int) -> list[Candidate]:
        """The fastest that fit, one of each kind. Whatever cannot beat the last of them is left unexamined."""
        found: dict[tuple[Any, ...], Candidate] = {}
        slowest, recomputations = math.inf, self.choices.recomputations()
        cuts = [(cut, shardings) for cut in self.choices.cuts() if (shardings := self._possible_shardings(cut))]
        bounds = [self._least_seconds(cut | shardings[0] | recomputations[0]) for cut, shardings in cuts]
        for bound, (cut, shardings) in sorted(zip(bounds, cuts, strict=True), key=lambda pair: pair[0]):
            if bound >= slowest:
                break
            for recomputation in recomputations:
                options = [cut | sharding | recomputation for sharding in shardings]
                if self._least_seconds(options[0]) >= slowest or not self._can_fit(options[0]):
                    continue
                for choice in self._fastest_fitting(options, slowest):
                    kind = kind_of(choice.settings)
                    found[kind] = min(found.get(kind, choice), choice, key=_time)
                    slowest = sorted(map(_time, found.values()))[count - 1] if len(found) >= count else math.inf
        return sorted(map(self._smallest_twin, sorted(found.values(), key=_time)[:count]), key=_time)

    def smallest(self) -> Candidate | None:
        """The one that takes the least memory, whether or not it fits. None if no layout is legal."""
        return min(self._lean(only_possible=False), key=_bytes, default=None)

    def least_ranks(self) -> int | None:
        """The smallest job that fits: a part of one node, or whole nodes."""
        node = self.cluster.ranks_per_node

        def fits(ranks: int) -> bool:
            return any(one.prediction.fits for one in replace(self, ranks=ranks)._lean(only_possible=True))

        most = 1 if node > 1 and not self.cluster.link else MOST_RANKS if self.cluster.network else node
        sizes = [size for size in (*range(1, node), *range(node, most + 1, node)) if size <= most]
        # Doubling shows whether any size is enough. Memory does not fall steadily, so then all below it are tried.
        degrees = [setting_of(self.config, key) for key in (TP, CP, PP, REPLICATE, SHARD) if key in self.fixed]
        unit = math.prod(max(degree, 1) for degree in degrees)
        unit = math.lcm(unit, setting_of(self.config, EP) if EP in self.fixed else 1)
        probes = {*range(1, node)} | {base * 2**power for base in (unit, math.lcm(unit, node)) for power in range(18)}
        return next(filter(fits, sizes)) if any(map(fits, sorted(probes & {*sizes}))) else None

    def variants(self, settings: Settings, chunks: Collection[int]) -> Iterator[Candidate]:
        """Those that the trainer would accept."""
        for details in self.choices.details(settings, chunks):
            with suppress(ConfigError):
                job = describe_job(changed(self.config, settings | details), self.shape, self.ranks, self.cluster.gpu)
                yield Candidate(settings | details, predict(job, self.cluster))

    def _possible_shardings(self, cut: Settings) -> list[Settings]:
        """Those under which the weights, their gradients and the optimizer's smallest state alone leave room."""
        optimizer = self.config.optimizer
        moments = (1 if optimizer.name == "Muon" else 2) * BYTES[optimizer.state_dtype]
        lasting = (2 * BYTES[self.config.training.dtype] + moments) * self.shape.parameters
        most_replicas = self.cluster.usable_bytes(self.ranks) * self.ranks / lasting
        return [sharding for sharding in self.choices.shardings(cut) if sharding[REPLICATE] < most_replicas]

    def _lean(self, only_possible: bool) -> Iterator[Candidate]:
        for cut in self.choices.cuts():
            for sharding in (self._possible_shardings(cut) if only_possible else self.choices.shardings(cut))[:1]:
                for recomputation in self.choices.leanest_recomputations():
                    yield from self.variants(cut | sharding | recomputation, _SMALLEST_CHUNKS)

    def _least_seconds(self, settings: Settings) -> float:
        jobs = (one.prediction.job for one in self.variants(settings, _FASTEST_CHUNKS))
        return min((least_seconds(job, self.cluster) for job in jobs), default=math.inf)

    def _can_fit(self, settings: Settings) -> bool:
        return any(one.prediction.fits for one in self.variants(settings, _SMALLEST_CHUNKS))

    def _fastest_fitting(self, shardings: list[Settings], limit: float) -> list[Candidate]:
        """Of each kind, if it takes less than `limit`. Memory costs more to predict than time, so it comes last."""
        timed = [(min(map(_time, self.variants(one, _FASTEST_CHUNKS)), default=math.inf), one) for one in shardings]
        too_many_replicas = math.inf
        best: dict[tuple[Any, ...], Candidate] = {}
        for least, settings in sorted(timed, key=lambda pair: pair[0]):
            kind = kind_of(settings)
            own_limit = _time(best[kind]) if kind in best else limit
            if least >= own_limit or settings[REPLICATE] > too_many_replicas:
                continue
            if not self._can_fit(settings):
                too_many_replicas = settings[REPLICATE]
                continue
            faster = [one for one in self.variants(settings, ALL_CHUNKS) if _time(one) < own_limit]
            if choice := next((one for one in sorted(faster, key=_time) if one.prediction.fits), None):
                best[kind] = choice
        return list(best.values())

    def _smallest_twin(self, candidate: Candidate) -> Candidate:
        twins = (one for one in self.variants(candidate.settings, ALL_CHUNKS) if _time(one) <= TIE * _time(candidate))
        return min(twins, key=_bytes)


def _time(candidate: Candidate) -> float:
    return candidate.prediction.step_time_s


def _bytes(candidate: Candidate) -> int:
    return candidate.prediction.peak_memory_bytes
