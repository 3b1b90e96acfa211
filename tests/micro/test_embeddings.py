import importlib.util
import time

import pytest
import torch
import torch.nn.functional as F

from tests.ranks import run_ranks
from titan.runtime.world import join_world
from titan.spec.micro import Embeddings, load_micro

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs scripts/install_torchrec.sh"),
]

SMALL = {"max_rows": 37, "dim": 24, "local_batch_size": 5, "ids_per_bag": 3}
CASES = [(sharding, kernel) for sharding in ("table_wise", "row_wise", "column_wise") for kernel in ("fused", "dense")]
PAUSE_S = 0.05


def one_step(world, sharding, kernel):
    from titan.micro.embeddings import ShardedTables, random_batch

    settings = Embeddings(sharding=sharding, kernel=kernel, **SMALL)
    torch.manual_seed(world.rank)
    tables = ShardedTables(settings, world)
    generator = torch.Generator(world.device).manual_seed(world.rank)
    batch = random_batch(settings, generator)
    gradient = torch.randn(5, 26 * 24, generator=generator, device=world.device)

    def shards():
        return [(name, offsets, weights.to("cpu", copy=True)) for name, offsets, weights in tables.local_shards()]

    before = shards()
    pooled = tables.step(batch, gradient)
    inputs = {"ids": batch.ids.cpu(), "lengths": batch.lengths.cpu(), "gradient": gradient.cpu()}
    return {
        "before": before,
        "after": shards(),
        "pooled": pooled.values().detach().cpu(),
        "order": pooled.keys(),
        **inputs,
    }


def timed_with_a_slow_rank(world):
    """The summary, and this rank's own readings of the clock around each step. The last rank pauses after each."""
    from titan.micro.embeddings import ShardedTables, measure_embeddings

    step, clock = ShardedTables.step, []

    def watched(*args):
        began = time.perf_counter()
        step(*args)
        time.sleep(PAUSE_S * (world.rank == world.size - 1))
        clock.append((began, time.perf_counter()))

    ShardedTables.step = watched
    config = load_micro("embeddings", None, {"embeddings": SMALL, "timing.seconds": 0.3}, world.size)
    return measure_embeddings(config, world).summary, clock, time.perf_counter()


def all_cases(world):
    return {case: one_step(world, *case) for case in CASES} | {"timed": timed_with_a_slow_rank(world)}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(all_cases, 2)


def whole_tables(results, when):
    """Put together from the ranks' pieces, which must cover every element once."""
    pieces = [piece for result in results for piece in result[when]]
    tables = []
    for number in range(26):
        own = [(offsets, weights) for name, offsets, weights in pieces if name == f"table_{number}"]
        table = torch.full((max(offsets[0] + len(weights) for offsets, weights in own), 24), torch.nan)
        for (row, column), weights in own:
            table[row : row + weights.shape[0], column : column + weights.shape[1]] = weights
        assert sum(weights.numel() for _, weights in own) == table.numel() and not table.isnan().any()
        tables.append(table)
    return tables


def check_against_plain_torch(results):
    tables = [table.requires_grad_() for table in whole_tables(results, "before")]
    assert sorted(map(len, tables)) == [3, 4, 10, 14, 35] + [37] * 21
    for result in results:
        lengths = result["lengths"].view(26, -1).long()
        by_table = zip(result["ids"].split(lengths.sum(1).tolist()), tables, lengths.cumsum(1) - lengths, strict=True)
        bags = [F.embedding_bag(ids, table, starts, mode="sum") for ids, table, starts in by_table]
        pooled = torch.cat([bags[int(name.removeprefix("table_"))] for name in result["order"]], 1)
        torch.testing.assert_close(result["pooled"], pooled, atol=1e-6, rtol=0)
        ((pooled * result["gradient"]).sum() / len(results)).backward()
    for table, after in zip(tables, whole_tables(results, "after"), strict=True):
        assert (after - table).abs().max() > 1e-3
        torch.testing.assert_close(after, table - 0.02 * table.grad, atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_after_a_step_the_weights_equal_the_unsharded_reference(ranks, case):
    check_against_plain_torch([rank[case] for rank in ranks])


@pytest.mark.parametrize(
    ("sharding", "tables", "largest"),
    [("table_wise", 13, (37, 24)), ("row_wise", 26, (19, 24)), ("column_wise", 26, (37, 12))],
)
def test_the_tables_are_sharded_as_configured(ranks, sharding, tables, largest):
    shapes = [tuple(weights.shape) for _, _, weights in ranks[0][sharding, "fused"]["after"]]
    assert (len(shapes), max(shapes)) == (tables, largest)


def test_the_rate_is_all_ranks_samples_over_the_slowest_ranks_wall_time(ranks):
    summary = ranks[0]["timed"][0]
    _, clock, returned = ranks[1]["timed"]
    timed = clock[3:]
    samples = len(timed) * 2 * 5
    assert summary["samples"] == samples
    # The timed span holds all of the slow rank's steps, and lies between its warm-up and its return.
    longest, shortest = returned - clock[2][1], sum(end - began for began, end in timed)
    assert samples / longest <= summary["samples_per_s"] <= samples / shortest
    assert summary["samples_per_s"] == pytest.approx(2 * 5 / summary["step_time_s"])


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_step_on_one_device_equals_the_reference(case, device):
    world = join_world(device, 60)
    try:
        check_against_plain_torch([one_step(world, *case)])
    finally:
        world.close()
