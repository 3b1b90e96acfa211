"""Searches for the fastest layouts that fit in memory, at the config's global batch size.

It is a branch-and-bound search over the settings of `choices.py`. Each way to split the model and the batch gets a
lower bound on its step time. They are examined in that order, until the bound is slower than the candidates found.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from titan.plan.choices import ALL_CHUNKS, CP, EP, MODE, OPTION, PP, REPLICATE, SCHEDULE, SHARD, TP, Choices, Settings
from titan.plan.cluster import Cluster
from titan.plan.job import describe_job, model_state_bytes
from titan.plan.predict import Prediction, predict
from titan.plan.speed import least_seconds
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import changed, setting_of
from titan.spec.shapes import DecoderShape

MOST_RANKS = 2**17
# Among the variants of a layout within this factor of its best time, the one with the least memory wins.
TIE = 1.01
# More loss chunks only add work. The least memory is needed with either the most chunks or none.
_FASTEST_CHUNKS, _SMALLEST_CHUNKS = ALL_CHUNKS[:2], (ALL_CHUNKS[-1], 0)


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    prediction: Prediction


def kind_of(settings: Settings) -> tuple[Any, ...]:
    """Returns a key that is equal for candidates that differ too little to list both."""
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
        """Returns the `count` fastest candidates that fit, at most one of each kind."""
        found: dict[tuple[Any, ...], Candidate] = {}
        slowest, checkpointing_modes = math.inf, self.choices.checkpointing_modes()
        splits = [
            (split, shardings) for split in self.choices.splits() if (shardings := self._possible_shardings(split))
        ]
        bounds = [self._least_seconds(split | shardings[0] | checkpointing_modes[0]) for split, shardings in splits]
        for bound, (split, shardings) in sorted(zip(bounds, splits, strict=True), key=lambda pair: pair[0]):
            if bound >= slowest:
                break
            for mode in checkpointing_modes:
                options = [split | sharding | mode for sharding in shardings]
                if self._least_seconds(options[0]) >= slowest or not self._can_fit(options[0]):
                    continue
                for choice in self._fastest_fitting(options, slowest):
                    kind = kind_of(choice.settings)
                    found[kind] = min(found.get(kind, choice), choice, key=_time)
                    slowest = sorted(map(_time, found.values()))[count - 1] if len(found) >= count else math.inf
        return sorted(map(self._smallest_variant, sorted(found.values(), key=_time)[:count]), key=_time)

    def smallest(self) -> Candidate | None:
        """Returns the candidate with the least memory, even if it does not fit. Returns None if no layout is legal."""
        return min(self._low_memory_candidates(only_possible=False), key=_bytes, default=None)

    def least_ranks(self) -> int | None:
        """Returns the fewest ranks on which the job fits, as a part of one node or as whole nodes, or None."""
        node = self.cluster.ranks_per_node

        def fits(ranks: int) -> bool:
            return any(
                one.prediction.fits for one in replace(self, ranks=ranks)._low_memory_candidates(only_possible=True)
            )

        most = MOST_RANKS if self.cluster.network else self.cluster.ranks_per_domain
        if self.cluster.ranks_per_domain > 1 and not self.cluster.link:
            most = 1
        sizes = [size for size in (*range(1, node), *range(node, most + 1, node)) if size <= most]
        # Doubling shows whether any size fits. Memory does not fall steadily, so all sizes are then tried in order.
        degrees = [setting_of(self.config, key) for key in (TP, CP, PP, REPLICATE, SHARD) if key in self.fixed]
        unit = math.prod(max(degree, 1) for degree in degrees)
        unit = math.lcm(unit, setting_of(self.config, EP) if EP in self.fixed else 1)
        probes = {*range(1, node)} | {base * 2**power for base in (unit, math.lcm(unit, node)) for power in range(18)}
        return next(filter(fits, sizes)) if any(map(fits, sorted(probes & {*sizes}))) else None

    def variants(self, settings: Settings, chunks: Collection[int]) -> Iterator[Candidate]:
        """Yields `settings` with each FSDP policy and number of loss chunks that the trainer would accept."""
        for policies in self.choices.policies(settings, chunks):
            with suppress(ConfigError):
                job = describe_job(changed(self.config, settings | policies), self.shape, self.ranks, self.cluster.gpu)
                yield Candidate(settings | policies, predict(job, self.cluster))

    def _possible_shardings(self, split: Settings) -> list[Settings]:
        """Returns the shardings under which at least the weights, gradients and optimizer state fit."""
        state_bytes = model_state_bytes(self.config, self.shape, self.cluster.gpu)
        most_replicas = self.cluster.usable_bytes(self.ranks) * self.ranks / state_bytes
        return [sharding for sharding in self.choices.shardings(split) if sharding[REPLICATE] < most_replicas]

    def _low_memory_candidates(self, only_possible: bool) -> Iterator[Candidate]:
        """Yields the candidates that may need the least memory. `only_possible` skips those that cannot fit."""
        for split in self.choices.splits():
            for sharding in (self._possible_shardings(split) if only_possible else self.choices.shardings(split))[:1]:
                for mode in self.choices.smallest_checkpointing_modes():
                    yield from self.variants(split | sharding | mode, _SMALLEST_CHUNKS)

    def _least_seconds(self, settings: Settings) -> float:
        jobs = (one.prediction.job for one in self.variants(settings, _FASTEST_CHUNKS))
        return min((least_seconds(job, self.cluster) for job in jobs), default=math.inf)

    def _can_fit(self, settings: Settings) -> bool:
        return any(one.prediction.fits for one in self.variants(settings, _SMALLEST_CHUNKS))

    def _fastest_fitting(self, shardings: list[Settings], limit: float) -> list[Candidate]:
        """Returns the fastest candidate of each kind that fits and takes less than `limit` seconds.

        Memory is slower to predict than time, so it is checked last.
        """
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

    def _smallest_variant(self, candidate: Candidate) -> Candidate:
        """Returns the variant of `candidate` with the least memory, among those that are about as fast."""
        as_fast = (one for one in self.variants(candidate.settings, ALL_CHUNKS) if _time(one) <= TIE * _time(candidate))
        return min(as_fast, key=_bytes)


def _time(candidate: Candidate) -> float:
    return candidate.prediction.step_time_s


def _bytes(candidate: Candidate) -> int:
    return candidate.prediction.peak_memory_bytes
