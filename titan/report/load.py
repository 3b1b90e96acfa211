"""Loads the results that `titan report` shows, and groups their launches into rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from titan.report.document import Block
from titan.results.compare import selected
from titan.results.groups import Group, group_launches
from titan.results.read import (
    load_results,
)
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

    def of_kind(self, kind: str) -> list[Group]:
        return [group for group in self.groups if group.record.kind == kind]

    @property
    def training(self) -> list[Group]:
        return self.of_kind("train")

    def require_results(self) -> None:
        """Raises `InputError` if there is nothing to show."""
        if not self.groups and not self.machines and not self.whole_runs:
            raise InputError(f"there is no usable result: {'; '.join([*self.problems, *self.skips][:5])}")

    def only_qualification(self, sources: list[Path]) -> RunRecord | None:
        """Returns the record of a qualification if `sources` names only that one, by its file or its folder."""
        for path, record in self.machines:
            if record.kind == "qualification" and sources in ([path], [path.parent]):
                return record
        return None


def load_report(sources: Sequence[Path], baselines: Sequence[str] = ()) -> Report:
    """Loads the results. Launches from different sources, or with different PyTorch versions, never share a row."""
    loaded = {source: load_results(source) for source in sources}
    found = {source: group_launches(results.launches, ["environment.torch"]) for source, results in loaded.items()}
    uses = Counter(group.label for groups in found.values() for group in groups)
    for source, groups in found.items():
        for group in groups:
            if not group.label or uses[group.label] > 1:
                group.label = f"{source}: {group.label}" if group.label else str(source)
    groups = [group for groups in found.values() for group in groups]
    for pattern in baselines:
        if not any(selected([pattern], group.label) for group in groups):
            raise InputError(f"the baseline {pattern!r} matches no case; use one of {[g.label for g in groups]}")
    whole_runs = [(source, run) for source in sources if (run := read_whole_run(source)) and _is_long(run)]
    accounted = {launch.folder for _, run in whole_runs for launch in run.launches if launch.record.status != "ok"}
    problems = [
        one.message for results in loaded.values() for one in results.problems if one.path.parent not in accounted
    ]
    skips = dict.fromkeys(skip for results in loaded.values() for skip in results.skips)
    machines = sorted(
        (one for results in loaded.values() for one in results.machines), key=lambda one: one[1].started_at
    )
    shown = [(path, record) for path, record in machines if record.status == "ok" or record.kind == "qualification"]
    return Report(groups, problems, baselines, list(skips), shown, whole_runs=whole_runs)


def _is_long(run: WholeRun) -> bool:
    """Whether the run saves checkpoints, and so may take several launches."""
    return run.is_timed and run.launches[-1].checkpoint_folder is not None
