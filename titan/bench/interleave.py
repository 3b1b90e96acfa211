"""Measures two sides alternately, until their comparison is decided."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from titan.results.compare import Comparison, Rules
from titan.results.quality_compare import compare_with_quality, required_quality
from titan.results.read import Results
from titan.results.stats import looks

MAX_REPEATS = 20

T = TypeVar("T")


def in_turn(items: Sequence[T], repeat: int) -> Sequence[T]:
    """Returns `items`, reversed in every other repeat, so that a machine whose speed drifts favours none of them."""
    return items[::-1] if repeat % 2 else items


def interleave(
    a: Callable[[], T], b: Callable[[], T], alpha: float, max_repeats: int
) -> Iterator[tuple[list[T], list[T], float]]:
    """Measures `a` and `b` alternately. At some counts, yields the samples so far and the alpha to judge them at.

    Each look is another chance of a false alarm, so the looks share `alpha`. The caller may then stop at any of them.
    """
    counts = looks(max_repeats)
    x: list[T] = []
    y: list[T] = []
    for repeat in range(max_repeats):
        for samples, measure in in_turn([(x, a), (y, b)], repeat):
            samples.append(measure())
        if len(x) in counts:
            yield x, y, alpha / len(counts)


def compare_until_decided(
    a: Callable[[], Results], b: Callable[[], Results], rules: Rules, max_repeats: int = MAX_REPEATS
) -> Comparison:
    """Launches both sides until no metric needs more repeats or seeds, or `max_repeats` is reached."""
    for x, y, alpha in interleave(a, b, rules.alpha, max_repeats):
        comparison = compare_with_quality(_merge(x), _merge(y), replace(rules, alpha=alpha, in_turns=True))
        needs_seeds = any(one.needs_seeds for one in required_quality(comparison))
        if not needs_seeds and all(one.more_repeats is None for one in comparison.metrics.values()):
            break
    return comparison


def _merge(parts: list[Results]) -> Results:
    return Results(
        [one for part in parts for one in part.launches],
        [one for part in parts for one in part.problems],
        [one for part in parts for one in part.skips][:1],  # each launch gives the same reason
        unfinished=[one for part in parts for one in part.unfinished],
        stepless=[one for part in parts for one in part.stepless],
    )
