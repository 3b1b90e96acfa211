"""Builds the plots of a report on training runs."""

from collections import defaultdict

from titan.report.document import Block, Code, Table
from titan.report.plots import Plot, Series
from titan.results.groups import Group
from titan.results.read import MEMORY, THROUGHPUT, is_number
from titan.results.stats import typical

# Rows that differ only in these lie on one scaling curve.
_SIZE = (
    "parallelism.data_parallel_",
    "training.global_batch_size",
    "applied.layout.dp_",
    "applied.layout.global_batch_size",
    "environment.",
)


def throughput(groups: list[Group]) -> list[Block]:
    bars = _bars(groups, THROUGHPUT, 1)
    return [Plot("throughput", "Throughput", "Tokens per second per device", "", bars)] if len(bars) > 1 else []


def memory(groups: list[Group]) -> list[Block]:
    bars = _bars(groups, MEMORY, 2**-30)
    return [Plot("memory", "Peak memory of the worst rank", "GiB", "", bars)] if bars else []


def _bars(groups: list[Group], metric: str, scale: float) -> list[Series]:
    estimates = {g.label: typical([v * scale for v in g.samples[metric]]) for g in groups if metric in g.samples}
    return [Series(label, [0], [one.value], "bar", [one.interval]) for label, one in estimates.items()]


def scaling(groups: list[Group]) -> list[Block]:
    """Plots throughput against the number of devices, for cases that differ only in their data-parallel size."""
    curves: dict[tuple[object, ...], dict[int, Group]] = defaultdict(dict)
    for group in groups:
        ranks = group.record.environment.get("world_size")
        if isinstance(ranks, int) and ranks > 0 and THROUGHPUT in group.samples:
            kept = frozenset(fact for fact in group.facts.items() if not fact[0].startswith(_SIZE))
            # On a CPU a device is a rank's threads.
            threads = group.facts.get("environment.threads") if group.facts.get("applied.device") == "cpu" else None
            key: tuple[object, ...] = (kept, group.facts.get("environment.device_name"), threads)
            # A second row of the same size, such as DDP beside FSDP, starts a curve of its own.
            while ranks in curves[key]:
                key = (key,)
            curves[key][ranks] = group
    series = []
    for curve in curves.values():
        if len(sizes := sorted(curve)) > 1:
            points = [typical(curve[size].samples[THROUGHPUT]) for size in sizes]
            label = " / ".join(curve[size].label for size in sizes)
            series.append(Series(label, sizes, [p.value for p in points], "joined", [p.interval for p in points]))
    title = "Scaling (flat is perfect)"
    return [Plot("scaling", title, "Devices", "Tokens per second per device", series)] if series else []


def loss(groups: list[Group]) -> list[Block]:
    """Plots the loss of each case's first launch, and lists how far each curve is from the first case's."""
    all_curves = {group.label: _loss_curve(group) for group in groups}
    curves = {label: curve for label, curve in all_curves.items() if curve}
    if not curves:
        return []
    reference = next(iter(curves.values()))
    rows = []
    for label, curve in curves.items():
        gaps = [abs(value - reference[step]) for step, value in curve.items() if step in reference]
        gap = f"{max(gaps):.1e}" if gaps and curve is not reference else "-"
        rows.append([Code(label), f"{max(curve):.0f}", f"{curve[min(curve)]:.4f}", f"{curve[max(curve)]:.4f}", gap])
    series = [Series(label, list(curve), list(curve.values())) for label, curve in curves.items()]
    return [
        Plot("loss", "Training loss", "Step", "Loss", series),
        Table(["Case", "Steps", "First loss", "Last loss", "Largest distance from the first case"], rows),
    ]


def _loss_curve(group: Group) -> dict[float, float]:
    windows = group.record.windows
    return {row["step"]: row["loss"] for row in windows if is_number(row.get("step")) and is_number(row.get("loss"))}
