"""Sums the tokens and the loss of each data source, over rows, ranks and log windows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from titan.spec.record_fields import SourceFigures, WindowRow


class SourceRows(NamedTuple):
    """One rank's share of one step, with an entry for each row."""

    names: Sequence[str]
    tokens: Sequence[int]  # that have a label
    losses: Tensor | None  # summed, and still on the device; None if this rank computes none


class SourceTotals(NamedTuple):
    """One rank's share of a log window, by source."""

    tokens: dict[str, int]
    losses: dict[str, float]


def source_totals(steps: Sequence[SourceRows], losses: Sequence[float]) -> SourceTotals:
    """`losses` are the steps' own, joined and read from the device."""
    totals = SourceTotals(Counter(), defaultdict(float))
    for step in steps:
        for name, count in zip(step.names, step.tokens, strict=True):
            totals.tokens[name] += count
    for name, loss in zip((name for step in steps for name in step.names), losses, strict=False):
        totals.losses[name] += loss
    return totals


def source_figures(ranks: Sequence[SourceTotals]) -> dict[str, SourceFigures]:
    figures: dict[str, SourceFigures] = {}
    for name in sorted({name for rank in ranks for name, count in rank.tokens.items() if count}):
        figures[name] = {"tokens": (tokens := sum(rank.tokens.get(name, 0) for rank in ranks))}
        if losses := [rank.losses[name] for rank in ranks if name in rank.losses]:
            figures[name]["loss"] = sum(losses) / tokens
    return figures


def launch_sources(windows: Iterable[WindowRow]) -> dict[str, SourceFigures]:
    """Returns each source's tokens in all the windows, and its loss in the last one that has it."""
    totals: dict[str, SourceFigures] = {}
    for window in windows:
        for name, figures in window.get("sources", {}).items():
            totals[name] = {**figures, "tokens": figures["tokens"] + totals.get(name, {}).get("tokens", 0)}
    return totals
