"""Extracts samples from training records: throughput, scaling, stragglers and energy."""

from statistics import median

from titan.results.cluster_records import Samples
from titan.spec.record import RunRecord

STRAGGLER_STEPS = 5  # training needs this many steady steps to name a straggler


def window_rates(record: RunRecord) -> list[float]:
    """Returns the throughput of each log window after the warm-up."""
    speeds = [window.get("tokens_per_s_per_device") for window in record.windows if window.get("steady")]
    return [speed for speed in speeds if speed]


def training_series(record: RunRecord, smallest: RunRecord) -> list[Samples]:
    """Returns a launch's samples. Scaling is relative to `smallest`, the launch on the fewest ranks."""
    ranks, rates = list(range(record.environment["world_size"])), window_rates(record)
    series = [Samples(measure="throughput", ranks=ranks, values=rates)]
    if len(ranks) > smallest.environment["world_size"]:
        alone = median(window_rates(smallest))
        series.append(Samples(measure="scaling", ranks=ranks, values=[rate / alone for rate in rates]))
    if joules := record.summary.get("joules_per_token"):
        series.append(Samples(measure="energy", ranks=ranks, values=[joules]))
    return series


def straggler_series(record: RunRecord) -> list[Samples]:
    """Returns each rank's relative speed. A run names only clearly slow ranks, so the others count as 1."""
    if record.summary["steady_steps"] < STRAGGLER_STEPS or record.summary.get("straggler_detection") is False:
        return []
    speeds = {one["rank"]: 1 / one["ratio"] for one in record.summary["stragglers"]}
    ranks = range(record.environment["world_size"])
    return [Samples(measure="stragglers", ranks=[rank], values=[speeds.get(rank, 1.0)]) for rank in ranks]
