"""Loads the results that `titan report` shows, and groups their launches into rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from titan.report.document import Block
from titan.results.compare import selected
from titan.results.groups import Group, group_launches
from titan.results.quality import QUALITY_METRICS, Recipe, find_recipes, paths_of
from titan.results.read import load_results, speed_metric
from titan.results.whole_run import WholeRun, read_whole_run
from titan.spec.errors import InputError
from titan.spec.record import RunRecord


@dataclass(frozen=True)
class Report:
    groups: list[Group]
    problems: list[str]
    baselines: Sequence[str] = ()  # labels, or patterns for them
    skips: Sequence[str] = ()
    machines: Sequence[tuple[Path, RunRecord]] = ()  # oldest first
    machine_section: Sequence[Block] = ()  # those records, as `titan.qualify.report` renders them
    whole_runs: Sequence[tuple[Path, WholeRun]] = ()  # of the sources that are the dump folder of a long run
    recipes: Sequence[Recipe] = ()  # the runs that validate, including those that diverged
    rank_by: Sequence[str] = ()  # the metrics by which to name a winner

    def of_kind(self, kind: str) -> list[Group]:
        return [group for group in self.groups if group.record.kind == kind]

    @property
    def training(self) -> list[Group]:
        return self.of_kind("train")

    @property
    def all_groups(self) -> list[Group]:
        """The groups, and those of the recipes, which also hold the runs that failed."""
        return [*self.groups, *(recipe.group for recipe in self.recipes)]

    def require_results(self) -> None:
        """Raises `InputError` if there is nothing to show."""
        if not (self.groups or self.recipes or self.machines or self.whole_runs):
            raise InputError(f"there is no usable result: {'; '.join([*self.problems, *self.skips][:5])}")

    def require_metric(self, metric: str) -> None:
        """Raises `InputError` unless these results can be ranked by `metric`."""
        usable = [speed_metric(one.record.kind) for one in self.groups if speed_metric(one.record.kind) in one.samples]
        usable += [name for recipe in self.recipes for name in recipe.metrics]
        if metric not in usable:
            raise InputError(f"these results cannot be ranked by {metric}; use one of {list(dict.fromkeys(usable))}")

    def only_qualification(self, sources: list[Path]) -> RunRecord | None:
        """Returns the record of a qualification if `sources` names only that one, by its file or its folder."""
        for path, record in self.machines:
            if record.kind == "qualification" and sources in ([path], [path.parent]):
                return record
        return None


def load_report(sources: Sequence[Path], baselines: Sequence[str] = (), rank_by: Sequence[str] = ()) -> Report:
    """Loads the results. Launches from different sources, or with different PyTorch versions, never share a row.

    `rank_by` replaces the metrics that the sweeps among them name.
    """
    loaded = {source: load_results(source) for source in sources}
    found = {source: group_launches(results.launches, ["environment.torch"]) for source, results in loaded.items()}
    learnt = {source: find_recipes(results, ["environment.torch"]) for source, results in loaded.items()}
    labels = _name_sources({source: [*found[source], *learnt[source]] for source in loaded})
    groups = [group for groups in found.values() for group in groups]
    recipes = [recipe for recipes in learnt.values() for recipe in recipes]
    for pattern in baselines:
        if not any(selected([pattern], label) for label in labels):
            raise InputError(f"the baseline {pattern!r} matches no case; use one of {labels}")
    metrics = list(dict.fromkeys(rank_by or [metric for results in loaded.values() for metric in results.rank_by]))
    # Where quality picks the winner, a run that diverged is a result, and one that was too short to time is no fault.
    counted = paths_of(recipes) if metrics and set(metrics) <= set(QUALITY_METRICS) else set()
    whole_runs = [(source, run) for source in sources if (run := read_whole_run(source)) and _is_long(run)]
    accounted = {launch.folder for _, run in whole_runs for launch in run.launches if launch.record.status != "ok"}
    problems = [
        one.message
        for results in loaded.values()
        for one in results.problems
        if one.path.parent not in accounted and one.path not in counted
    ]
    skips = dict.fromkeys(skip for results in loaded.values() for skip in results.skips)
    machines = sorted(
        (one for results in loaded.values() for one in results.machines), key=lambda one: one[1].started_at
    )
    shown = [(path, record) for path, record in machines if record.status == "ok" or record.kind == "qualification"]
    report = Report(
        groups, problems, baselines, list(skips), shown, whole_runs=whole_runs, recipes=recipes, rank_by=metrics
    )
    for metric in rank_by:
        report.require_results()
        report.require_metric(metric)
    return report


def _name_sources(rows: dict[Path, list[Group | Recipe]]) -> list[str]:
    """Puts the source into each label that is empty or that several sources have. Returns all labels."""
    uses = Counter(label for found in rows.values() for label in {row.label for row in found})
    for source, found in rows.items():
        for row in found:
            if not row.label or uses[row.label] > 1:
                row.label = f"{source}: {row.label}" if row.label else str(source)
    return list(dict.fromkeys(row.label for found in rows.values() for row in found))


def _is_long(run: WholeRun) -> bool:
    """Whether the run saves checkpoints, and so may take several launches."""
    return run.is_timed and run.launches[-1].checkpoint_folder is not None
