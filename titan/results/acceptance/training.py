"""What training launches say of a cluster: speed, scaling, stragglers and energy."""

from statistics import median

from titan.results.read import THROUGHPUT
from titan.spec.measures import Samples
from titan.spec.record import RunRecord

STRAGGLER_STEPS = 5  # in fewer, training names no rank


def window_rates(record: RunRecord) -> list[float]:
    return [window[THROUGHPUT] for window in record.windows if window.get("steady") and window.get(THROUGHPUT)]


def training_series(record: RunRecord, smallest: RunRecord) -> list[Samples]:
    """`smallest` is the launch on the fewest ranks, which scaling is relative to."""
    ranks, rates = list(range(record.environment["world_size"])), window_rates(record)
    series = [Samples(measure="throughput", ranks=ranks, values=rates)]
    if len(ranks) > smallest.environment["world_size"]:
        alone = median(window_rates(smallest))
        series.append(Samples(measure="scaling", ranks=ranks, values=[rate / alone for rate in rates]))
    if joules := record.summary.get("joules_per_token"):
        series.append(Samples(measure="energy", ranks=ranks, values=[joules]))
    return series


def straggler_series(record: RunRecord) -> list[Samples]:
    """A run names only ranks that are clearly slow; the others count as level."""
    if record.summary["steady_steps"] < STRAGGLER_STEPS:
        return []
    speeds = {one["rank"]: 1 / one["ratio"] for one in record.summary["stragglers"]}
    ranks = range(record.environment["world_size"])
    return [Samples(measure="stragglers", ranks=[rank], values=[speeds.get(rank, 1.0)]) for rank in ranks]
