"""Lists the settings that the search may change, and the values that it tries for them.

A candidate is built in four steps: a split of the model and the batch, a sharding of its data-parallel ranks, a mode of
activation checkpointing, and the FSDP policies with the number of loss chunks.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from titan.spec.config import JobConfig, Parallelism
from titan.spec.layout import Layout, keeps_gradients, keeps_weights
from titan.spec.load import setting_of
from titan.spec.shapes import DecoderShape, divisors

Settings = dict[str, Any]
TP, CP, PP, EP = (f"parallelism.{name}_parallel_degree" for name in ("tensor", "context", "pipeline", "expert"))
REPLICATE, SHARD = "parallelism.data_parallel_replicate_degree", "parallelism.data_parallel_shard_degree"
SCHEDULE, MICROBATCH = "parallelism.pipeline_parallel_schedule", "parallelism.pipeline_parallel_microbatch_size"
RESHARD, ASYNC = "parallelism.fsdp_reshard_after_forward", "parallelism.enable_async_tensor_parallel"
LOCAL_BATCH, GLOBAL_BATCH, CHUNKS = "training.local_batch_size", "training.global_batch_size", "training.loss_chunks"
MODE, OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
KEEP_GRADIENTS, SKIP = "parallelism.fsdp_keep_gradients", "activation_checkpoint.skip_last_layers"
SEARCHED: tuple[str, ...] = (TP, CP, PP, EP, REPLICATE, SHARD, SCHEDULE, MICROBATCH, RESHARD, KEEP_GRADIENTS, ASYNC)
SEARCHED += (LOCAL_BATCH, CHUNKS, MODE, OPTION, SKIP)

ALL_CHUNKS = (0, 1, 2, 4, 8, 16, 32, 64)
# Larger micro-batches are no faster, so they are not tried.
_ENOUGH_TOKENS = 2**17
# Longer pipeline rounds are not tried either, because predicting their memory follows every micro-batch.
_ENOUGH_MICROBATCHES = 2**11

_divisors = cache(divisors)


@dataclass(frozen=True)
class Choices:
    config: JobConfig
    shape: DecoderShape
    ranks: int
    ranks_per_node: int
    fixed: Collection[str]  # keys that stay as the config has them

    @property
    def global_batch(self) -> int:
        """The global batch size. If the config does not set it, it follows from the config's own degrees."""
        training = self.config.training
        if training.global_batch_size > 0:
            return training.global_batch_size
        sharing = math.prod(setting_of(self.config, key) for key in (TP, CP, PP))
        return training.local_batch_size * training.default_accumulation * max(1, self.ranks // sharing)

    def splits(self) -> Iterator[Settings]:
        """Yields each way to split the model and the batch: the TP, CP, PP and EP degrees, and the batch sizes."""
        shape, batch = self.shape, self.global_batch
        for tp in self._values(TP, _divisors(shape.n_kv_heads)):
            for cp, pp in itertools.product(
                self._values(CP, _divisors(max(1, shape.n_heads // tp))),
                self._values(PP, [n for n in range(1, shape.n_layers + 1) if self.ranks % n == 0]),
            ):
                dp, left_over = divmod(self.ranks, tp * cp * pp)
                if left_over or batch % dp:
                    continue
                degrees: Settings = {TP: tp, CP: cp, PP: pp, GLOBAL_BATCH: batch}
                if self.config.parallelism.enable_async_tensor_parallel and ASYNC not in self.fixed:
                    degrees[ASYNC] = tp > 1 and self.ranks_per_node % tp == 0
                for experts, batches in itertools.product(self._experts(pp), self._batches(batch // dp, cp, pp)):
                    yield degrees | experts | batches

    def shardings(self, split: Settings) -> list[Settings]:
        """Returns each way to divide the data-parallel ranks into replicas and shards, the most shards first."""
        dp = self.ranks // (split[TP] * split[CP] * split[PP])
        shards = setting_of(self.config, SHARD) if SHARD in self.fixed else -1
        return [
            {REPLICATE: replicas, SHARD: dp // replicas}
            for replicas in self._values(REPLICATE, _divisors(dp))
            if dp % replicas == 0
            and shards in (-1, dp // replicas)
            and self.ranks // split[PP] // replicas % split.get(EP, 1) == 0
        ]

    def checkpointing_modes(self) -> list[Settings]:
        """Returns the modes of activation checkpointing, roughly from the fastest to the one with the least memory."""
        own = self.config.activation_checkpoint.mode
        selective = [{MODE: "selective", OPTION: option} for option in self._values(OPTION, ("pointwise", "op", "2"))]
        budget = [{MODE: own}] if own == "memory_budget" else []
        every: list[Settings] = [{MODE: "none"}, *selective, *budget, {MODE: "full"}]
        unskipped = {SKIP: 0} if setting_of(self.config, SKIP) and SKIP not in self.fixed else {}
        return [one | unskipped for one in every if MODE not in self.fixed or one[MODE] == own]

    def smallest_checkpointing_modes(self) -> list[Settings]:
        """Returns the modes that may need the least memory.

        If "full" is not allowed, it depends on the job whether "op" or every second layer needs less.
        """
        modes = self.checkpointing_modes()
        return modes[-1:] if modes[-1][MODE] == "full" else modes[-2:]

    def policies(self, settings: Settings, chunks: Collection[int]) -> list[Settings]:
        """Returns the combinations of FSDP's reshard policy, its gradient accumulation and the loss chunks."""
        # FSDP's rules read only the degrees of a layout, so any batch size will do.
        tp, cp, pp, ep = settings[TP], settings[CP], settings[PP], settings.get(EP, 1)
        layout = Layout(pp, settings[REPLICATE], settings[SHARD], cp, tp, 1, 1, 1, ep)
        policies = ["default"]
        # With a single shard, FSDP holds only LoRA's factors, and freeing those gains nothing.
        only_factors = self.config.lora.rank > 0 and settings[SHARD] * cp == 1 and not self.shape.n_experts
        if pp == 1 and not only_factors:  # also try the opposite of what the default does
            policies.append("always" if self._fsdp_keeps("default", layout)[0] else "never")
        if tp > 1 and not self.config.parallelism.disable_loss_parallel:
            chunks = sorted({max(count, 1) for count in chunks})  # a vocabulary-parallel loss treats 0 as 1
        return [
            {RESHARD: policy, KEEP_GRADIENTS: keep, CHUNKS: count}
            for policy in self._values(RESHARD, policies)
            for keep in self._values(KEEP_GRADIENTS, self._keep_gradients_values(policy, layout))
            for count in self._values(CHUNKS, chunks)
        ]

    @cached_property
    def _parallelism_by_policy(self) -> dict[str, Parallelism]:
        """The config's parallelism under each reshard policy, with `fsdp_keep_gradients` turned on."""
        return {
            policy: self.config.parallelism.model_copy(
                update={"fsdp_reshard_after_forward": policy, "fsdp_keep_gradients": True}
            )
            for policy in ("default", "always", "never")
        }

    def _fsdp_keeps(self, policy: str, layout: Layout) -> tuple[bool, bool]:
        """Returns whether FSDP keeps gathered weights under `policy`, and whether it can keep unsharded gradients."""
        arguments = (self._parallelism_by_policy[policy], self.config.training, layout, self.shape.n_experts > 0)
        return keeps_weights(*arguments), keeps_gradients(*arguments)

    def _keep_gradients_values(self, policy: str, layout: Layout) -> list[bool]:
        """Returns the values of `fsdp_keep_gradients` to try. Where it has no effect, the config's value stays."""
        _, can_keep_gradients = self._fsdp_keeps(policy, layout)
        if not can_keep_gradients:
            return [self.config.parallelism.fsdp_keep_gradients]
        return [True, False] if policy == "never" else [True]

    def _values(self, key: str, values: Collection[Any]) -> Collection[Any]:
        """Returns `values`, or only the config's value if `key` is fixed."""
        return [setting_of(self.config, key)] if key in self.fixed else values

    def _experts(self, pp: int) -> list[Settings]:
        if not (experts := self.shape.n_experts):
            return [{}]
        return [{EP: degree} for degree in self._values(EP, _divisors(math.gcd(experts, self.ranks // pp)))]

    def _batches(self, rows: int, cp: int, pp: int) -> Iterator[Settings]:
        """Yields the batch sizes and pipeline schedules for a data-parallel rank with `rows` sequences per step."""
        sizes = [n for n in _divisors(rows) if n == 1 or n * self.config.training.seq_len <= _ENOUGH_TOKENS * cp]
        if not {CP, REPLICATE, SHARD} & {*self.fixed}:
            # Splitting two sequences over two ranks is the same as one sequence on each, with communication added.
            sizes = [n for n in sizes if math.gcd(n, cp) == 1]
        if pp == 1:
            yield from ({LOCAL_BATCH: size} for size in self._values(LOCAL_BATCH, sizes))
            return
        schedules = self._values(SCHEDULE, ("1F1B", "Interleaved1F1B"))
        for schedule, size in itertools.product(schedules, self._values(MICROBATCH, sizes)):
            # One long round has the smallest bubble, but needs buffers for every micro-batch. So try shorter ones too.
            usable = [n for n in _divisors(rows) if n % size == 0 and pp <= n // size <= _ENOUGH_MICROBATCHES]
            whole_groups = [n for n in usable if n % (size * pp) == 0]
            for local in self._values(LOCAL_BATCH, sorted({*usable[-3:], *whole_groups[:1], *whole_groups[-1:]})):
                yield {SCHEDULE: schedule, MICROBATCH: size, LOCAL_BATCH: local}
