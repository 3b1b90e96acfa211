"""Dates the unusable results of a series, and finds those that no later launch has replaced."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from titan.results.compare import metric_name, selected
from titan.results.manifest import MANIFEST_NAME, read_manifest
from titan.results.read import Launch, Problem, Results, parse_time, sweep_of
from titan.spec.errors import InputError
from titan.spec.record import read_record


@dataclass(frozen=True)
class Attempt:
    """An unusable result, with the time and the sweep in which it was attempted."""

    problem: Problem
    time: datetime
    sweep: str | None = None

    def is_repeated_by(self, launch: Launch) -> bool:
        """Whether `launch` replaces this attempt. A repeat in the same sweep ran the same build, so it does not."""
        problem = self.problem
        alike = problem.case in ("", launch.case) and (not problem.metric or problem.metric in launch.metrics)
        own_sweep = self.sweep is not None and launch.sweep == self.sweep
        return alike and launch.time > self.time and not own_sweep


def failed_attempts(results: Results) -> list[Attempt]:
    """Returns when each unusable result was attempted."""
    usable = {launch.path: launch for launch in results.launches}
    attempts = []
    for problem in results.problems:
        if launch := usable.get(problem.path):  # only one of its metrics is unusable
            attempts.append(Attempt(problem, launch.time, launch.sweep))
        else:
            attempts.append(_attempt(problem))
    return attempts


def _attempt(problem: Problem) -> Attempt:
    path = problem.path
    with suppress(InputError, ValueError):
        if path.name == MANIFEST_NAME:
            sweep = read_manifest(path).id
            return Attempt(problem, datetime.strptime(sweep[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC), sweep)
        record = read_record(path)
        return Attempt(problem, parse_time(record.started_at), sweep_of(record))
    # A damaged file has no time of its own.
    return Attempt(problem, datetime.fromtimestamp(path.lstat().st_mtime, UTC))


def still_failing(
    attempts: list[Attempt], results: Results, patterns: list[str], others: Iterable[str] = ()
) -> list[str]:
    """Returns the message of each attempt that no usable launch has replaced, if `patterns` select it.

    `others` are metrics that a failed launch lacks too, besides those of `results`.
    """
    metrics = {*others, *(metric for launch in results.launches for metric in launch.metrics)}

    def is_selected(problem: Problem) -> bool:
        names = [problem.metric] if problem.metric else metrics
        anywhere = not (problem.case or problem.metric)
        return anywhere or any(selected(patterns, name, metric_name(problem.case, name)) for name in names)

    return [
        one.problem.message
        for one in attempts
        if is_selected(one.problem) and not any(map(one.is_repeated_by, results.launches))
    ]
