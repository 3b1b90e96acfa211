"""Times training steps of TorchRec's sharded `EmbeddingBagCollection`: lookup, exchange, backward pass and SGD."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from titan.micro.steps import Measurement, summarize, time_windows, warm_up
from titan.micro.updates import UpdateCheck
from titan.runtime.world import World
from titan.spec.micro import Embeddings, EmbeddingsConfig

# The 26 categorical features of DLRM on Criteo's terabyte log, as TorchRec's training benchmark sizes them.
DLRM_ROWS = (
    *(4833188, 36746, 17245, 7413, 20243, 3, 7114, 1441, 62, 29275261, 1572176, 345138, 10),
    *(2209, 11267, 128, 4, 974, 14, 48937457, 11316796, 40094537, 452104, 12606, 104, 35),
)
LEARNING_RATE = 0.02
_BATCHES = 16  # generated in advance and used in turn; with a single batch, its rows would stay in the caches


def table_rows(settings: Embeddings) -> dict[str, int]:
    return {f"table_{number}": min(rows, settings.max_rows) for number, rows in enumerate(DLRM_ROWS)}


@dataclass(frozen=True)
class Bags:
    """One rank's samples. Bags are ordered by table, then by sample."""

    ids: Tensor
    lengths: Tensor


def random_batch(settings: Embeddings, generator: torch.Generator) -> Bags:
    rows, device = table_rows(settings).values(), generator.device
    size = (len(rows), settings.local_batch_size)
    lengths = torch.randint(2 * settings.ids_per_bag + 1, size, generator=generator, device=device, dtype=torch.int32)
    counts = zip(rows, lengths.sum(1).tolist(), strict=True)
    ids = [torch.randint(limit, (count,), generator=generator, device=device) for limit, count in counts]
    return Bags(torch.cat(ids), lengths.flatten())


class ShardedTables:
    def __init__(self, settings: Embeddings, world: World) -> None:
        self._names = list(rows := table_rows(settings))
        configs = [
            EmbeddingBagConfig(num_embeddings=count, embedding_dim=settings.dim, name=name, feature_names=[name])
            for name, count in rows.items()
        ]
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        if settings.kernel == "fused":
            apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": LEARNING_RATE})
        sharder = EmbeddingBagCollectionSharder()
        # The plan is written out, as TorchRec's planner refuses row-wise sharding on a CPU.
        plan = sharding_plan.construct_module_sharding_plan(
            tables, _placements(settings, world.size), sharder, device_type=world.device.type
        )
        self._model = DistributedModelParallel(
            tables, device=world.device, plan=ShardingPlan({"": plan}), sharders=[sharder], init_data_parallel=False
        )
        # It must hold the sharded model's parameters: those of `tables` are never looked up.
        dense = list(self._model.parameters()) if settings.kernel == "dense" else []
        self._optimizer = torch.optim.SGD(dense, lr=LEARNING_RATE) if dense else None

    def step(self, batch: Bags, gradient: Tensor) -> KeyedTensor:
        """Returns the pooled rows, [batch, tables * dim], with the tables in an order that depends on the sharding.

        `gradient` is that of this rank's loss with respect to them. The ranks' losses are averaged.
        """
        # A new object for each step, because it caches what it has computed from its lengths.
        features = KeyedJaggedTensor(self._names, batch.ids, lengths=batch.lengths)
        pooled = self._model(features).wait()
        pooled.values().backward(gradient)
        if self._optimizer:
            self._optimizer.step()
            self._optimizer.zero_grad()
        return pooled

    def local_shards(self) -> list[tuple[str, list[int], Tensor]]:
        """Returns the table name, the first row and column, and the live weights of each shard on this rank."""
        return [
            (key.split(".")[-2], shard.metadata.shard_offsets, shard.tensor.detach())
            for key, table in self._model.state_dict().items()
            for shard in table.local_shards()
        ]


def _placements(settings: Embeddings, ranks: int) -> dict[str, sharding_plan.ParameterShardingGenerator]:
    rows, kernel = table_rows(settings), settings.kernel
    if settings.sharding == "row_wise":
        return {name: sharding_plan.row_wise(compute_kernel=kernel) for name in rows}
    if settings.sharding == "column_wise":
        return {name: sharding_plan.column_wise(list(range(ranks)), compute_kernel=kernel) for name in rows}
    # Round-robin, largest first. Every table gets the same number of lookups, so this balances work and memory.
    by_size = sorted(rows, key=rows.__getitem__, reverse=True)
    return {name: sharding_plan.table_wise(at % ranks, compute_kernel=kernel) for at, name in enumerate(by_size)}


def measure_embeddings(config: EmbeddingsConfig, world: World) -> Measurement:
    settings, rows = config.embeddings, table_rows(config.embeddings)
    torch.manual_seed(world.rank)
    tables = ShardedTables(settings, world)
    generator = torch.Generator(world.device).manual_seed(world.rank)
    batches = itertools.cycle([random_batch(settings, generator) for _ in range(_BATCHES)])
    # This stands for the gradient that the dense layers of a real model would send back.
    gradient = torch.randn(
        settings.local_batch_size, len(rows) * settings.dim, generator=generator, device=world.device
    )
    gradient /= settings.local_batch_size
    shards = tables.local_shards()

    def step() -> None:
        tables.step(next(batches), gradient)

    def row_sums() -> dict[str, Tensor]:
        sums = [weights.sum(1).cpu() for _, _, weights in shards]
        return {f"the tables of rank {world.rank}": torch.cat(sums)} if sums else {}

    warmup_s, steps = warm_up(step, world, config.timing)
    check_updated = UpdateCheck(row_sums)
    windows = time_windows(step, steps, world, config.timing)
    check_updated()
    summary = summarize(windows, warmup_s, world)
    global_batch = settings.local_batch_size * world.size
    summary |= {
        "parameters": sum(rows.values()) * settings.dim,
        "samples": summary["steps"] * global_batch,
        "samples_per_s": summary["steps"] * global_batch / summary["seconds"],
        "table_bytes_by_rank": world.gather(sum(weights.nbytes for _, _, weights in shards)),
    }
    shape = {"tables": len(rows), "rows": sum(rows.values()), "dim": settings.dim, "ids_per_bag": settings.ids_per_bag}
    layout = {"sharding": settings.sharding, "global_batch_size": global_batch}
    return Measurement({"shape": shape, "layout": layout}, summary, windows)
