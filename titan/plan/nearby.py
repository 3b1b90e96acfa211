"""Suggests settings for `titan tune` to measure when the planner has no model of the job."""

import math
from collections.abc import Collection

from titan.plan.choices import CHUNKS, EP, KEEP_GRADIENTS, LOCAL_BATCH, MODE, REPLICATE, RESHARD, SHARD, SKIP, Settings
from titan.spec.config import JobConfig
from titan.spec.families import FLAVORS
from titan.spec.layout import Layout
from titan.spec.shapes import divisors


def nearby_settings(config: JobConfig, layout: Layout, fixed: Collection[str], n_experts: int = 0) -> list[Settings]:
    """Returns settings that trade memory for speed, the boldest first, then some that save memory.

    The trainer may refuse some of them.
    """
    sizes, current = divisors(layout.global_batch_size // layout.dp), layout.local_batch_size
    larger = min((size for size in sizes if size > current), default=current)
    smaller = max((size for size in sizes if size < current), default=current)
    no_checkpointing: Settings = {MODE: "none"}
    largest_batch: Settings = {LOCAL_BATCH: sizes[-1]}
    no_reshard: Settings = {RESHARD: "never", KEEP_GRADIENTS: True}
    replicated: Settings = {REPLICATE: layout.dp, SHARD: -1, RESHARD: "default"}
    chunks: list[Settings] = [{CHUNKS: 1}, {CHUNKS: 32}] if config.model.name in FLAVORS else [{}, {}]
    degrees = divisors(math.gcd(n_experts, layout.expert_shards * layout.ep)) if n_experts else []
    every: list[Settings] = [
        no_checkpointing | largest_batch | no_reshard | chunks[0],
        no_checkpointing | largest_batch | replicated,
        no_checkpointing | largest_batch,
        no_checkpointing | {LOCAL_BATCH: larger},
        no_checkpointing,
        largest_batch,
        {LOCAL_BATCH: larger},
        no_reshard,
        *({EP: degree} for degree in reversed(degrees)),
        {LOCAL_BATCH: smaller},
        {MODE: "full"},
        {MODE: "full", SKIP: 0, LOCAL_BATCH: 1, REPLICATE: 1, SHARD: -1, RESHARD: "always"} | chunks[1],
    ]
    return [{key: value for key, value in settings.items() if key not in fixed} for settings in every]
