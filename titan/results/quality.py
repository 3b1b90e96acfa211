"""The metrics of what a run learnt: each seed's value, and whether two sets of runs can be compared in them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from titan.results import stats
from titan.results.groups import HARDWARE, WORK, Group, facts_of, group_launches
from titan.results.migration import validation_data
from titan.results.read import Launch, Problem, Results, is_number
from titan.results.seed_stats import SeedValue
from titan.results.trained_runs import TrainedRun, has_started, trained_runs

VALIDATION_LOSS, TOKENS_TO_TARGET, TIME_TO_TARGET = "validation_loss", "tokens_to_target", "time_to_target_s"
JOULES_TO_TARGET = "joules_to_target"  # shown, but not judged
QUALITY_METRICS = (VALIDATION_LOSS, TOKENS_TO_TARGET, TIME_TO_TARGET)
SAME_TOKENS = 0.01  # two batch sizes need not divide one budget evenly


@dataclass
class Recipe:
    """Runs that differ only in their seeds. Those that diverged or missed their target are among them."""

    label: str
    runs: list[TrainedRun]
    unusable: Sequence[Problem] = ()  # launches that may belong to it, and whose outcome is unknown

    @property
    def group(self) -> Group:
        """The last launches, for their facts."""
        return Group(self.label, [run.last for run in self.runs])

    @property
    def has_target(self) -> bool:
        return any(run.target is not None for run in self.runs)

    @property
    def metrics(self) -> list[str]:
        return list(QUALITY_METRICS) if self.has_target else [VALIDATION_LOSS]

    @property
    def reached(self) -> int:
        return sum(run.ending == "reached" for run in self.runs)

    @property
    def seeds(self) -> int:
        return len({run.seed for run in self.runs})

    def values(self, metric: str) -> list[SeedValue]:
        """Returns one value for each seed. Repeats of a seed count once, by their median or the worse of two."""
        by_seed = defaultdict(list)
        for run in self.runs:
            if value := _value(run, metric):
                by_seed[run.seed].append(value)
        return [sorted(found, key=lambda one: one.value)[len(found) // 2] for found in by_seed.values()]

    def misses(self, metric: str) -> int:
        """Returns how many runs missed the target or, for the loss, diverged."""
        return sum(value.is_miss for run in self.runs if (value := _value(run, metric)))

    def is_complete(self, metric: str) -> bool:
        return not self.unusable and all(_value(run, metric) for run in self.runs)

    def describe_misses(self, metric: str) -> str:
        misses, runs = self.misses(metric), len(self.runs)
        return f"diverged in {misses} of {runs}" if metric == VALIDATION_LOSS else f"reached {runs - misses} of {runs}"


def margin_of(metric: str, margin: float = stats.MARGIN, loss_margin: float = stats.LOSS_MARGIN) -> float:
    return loss_margin if metric == VALIDATION_LOSS else margin


def find_recipes(
    results: Results, also_by: Sequence[str] = (), trust_names: bool = False, work: Sequence[str] = WORK
) -> list[Recipe]:
    """Groups the runs that have an outcome. The options are those of `group_launches`."""
    runs = [run for run in trained_runs(results) if run.ending != "unusable"]
    by_path = {run.last.path: run for run in runs}
    # A launch that ran out of time while it started has not said what it applied, so only its case places it.
    described = {run.last.case for run in runs if has_started(run.record)}
    bare = [run for run in runs if not has_started(run.record) and run.last.case in described - {""}]
    placed = [_with_first_batch(run) for run in runs if not any(run is one for one in bare)]
    recipes = [
        Recipe(group.label, [by_path[launch.path] for launch in group.launches])
        for group in group_launches(placed, also_by, trust_names, work)
    ]
    for run in bare:
        next(one for one in recipes if one.group.case == run.last.case).runs.append(run)
    counted = paths_of(recipes)
    unusable = [one for one in results.problems if not one.metric and one.path not in counted]
    for recipe in recipes:
        recipe.unusable = [one for one in unusable if one.case in ("", recipe.group.case)]
    return recipes


def _with_first_batch(run: TrainedRun) -> Launch:
    """Returns the last launch with the batch keys of the first.

    A resume writes the checkpoint's batch into its config, which must not part the run from those of other seeds.
    """
    config, first = run.record.config, run.launches[0].record.config.get("training", {})
    batch = {key: first[key] for key in ("global_batch_size", "local_batch_size") if key in first}
    changed = config | {"training": config.get("training", {}) | batch}
    return replace(run.last, record=run.record.model_copy(update={"config": changed}))


def paths_of(recipes: Sequence[Recipe]) -> set[Path]:
    """Returns the records that the recipes count. For these metrics, a failed launch among them is a result."""
    return {launch.path for recipe in recipes for run in recipe.runs for launch in run.launches}


class Obstacle(NamedTuple):
    cause: str
    remedy: str


def why_quality_differs(runs: Sequence[TrainedRun], metric: str, any_model: bool = False) -> str:
    """Returns what `find_obstacle` finds as a message, or "" if the runs are comparable."""
    return "; ".join(find_obstacle(runs, metric, any_model) or ())


def find_obstacle(runs: Sequence[TrainedRun], metric: str, any_model: bool = False) -> Obstacle | None:
    """Returns why the values of `metric` do not mean the same in all `runs`, or None if they do."""
    for what, values, remedy in _conditions(runs, metric, any_model):
        if len(seen := list(dict.fromkeys(value for value in values if value is not None))) > 1:
            return Obstacle(f"different {what}: {seen[0]} against {seen[1]}", remedy)
    if metric != VALIDATION_LOSS:
        return None
    if any(run.ending == "reached" for run in runs):
        return Obstacle(
            "a loss that is near the target because the run ended there", f"use {TOKENS_TO_TARGET} or {TIME_TO_TARGET}"
        )
    trained = [tokens for run in runs if run.ending == "finished" and (tokens := run.figure("tokens_seen"))]
    if trained and max(trained) > (1 + SAME_TOKENS) * min(trained):
        return Obstacle(
            f"different amounts of training: {min(trained):,.0f} tokens against {max(trained):,.0f}",
            "train on equally many, or set validation.target_loss",
        )
    return None


_Condition = tuple[str, Sequence[object], str]


def _conditions(runs: Sequence[TrainedRun], metric: str, any_model: bool) -> Iterator[_Condition]:
    """Yields what must agree, each run's value of it or None if that is unknown, and the remedy."""
    started = [run for run in runs if has_started(run.record)]

    def each(find: Callable[[TrainedRun], object]) -> list[object]:
        return [find(run) for run in started]

    for described in validation_data([run.record for run in started]):
        yield "validation data or tokenizer", described, "validate both on the same data, with the same tokenizer"
    yield "sequence lengths", each(lambda run: _layout(run, "seq_len")), "give both one training.seq_len"
    yield (
        "numbers of validation tokens",
        each(lambda run: run.figure("validation_tokens") or run.figure("initial_validation_tokens")),
        "give both one validation.sequences",
    )
    if metric != VALIDATION_LOSS:
        yield "targets", [run.target or "none" for run in runs], "give both one validation.target_loss"
    # Every launch counts, because a run that began on other hardware owes a part of its time to that.
    records = [launch.record for run in started for launch in run.launches if has_started(launch.record)]
    facts = list(map(facts_of, records)) if metric == TIME_TO_TARGET or not any_model else []
    for key in sorted({key for one in facts for key in one}):
        values: list[object] = [one.get(key, "unset") for one in facts]
        if metric == TIME_TO_TARGET and key.startswith(HARDWARE):
            yield f"hardware in {key}", values, f"use {TOKENS_TO_TARGET}"
        elif not any_model and key.startswith("applied.shape."):
            yield f"models in {key}", values, "--any-model compares them"


def _layout(run: TrainedRun, key: str) -> float:
    value = run.record.applied.get("layout", {}).get(key)
    return value if is_number(value) else 0


def _value(run: TrainedRun, metric: str) -> SeedValue | None:
    """Returns what a run gave, or None if it does not tell."""
    if metric != VALIDATION_LOSS and run.target is None:
        return None
    if run.ending == "diverged":
        return SeedValue(run.seed, math.inf, math.inf)
    if metric == VALIDATION_LOSS:
        loss = run.figure(VALIDATION_LOSS)
        if run.figure(TOKENS_TO_TARGET) == 0:
            loss = run.figure("initial_validation_loss")
        return None if loss is None or run.ending == "timed out" else SeedValue(run.seed, loss, loss)
    column = {TOKENS_TO_TARGET: "tokens_seen", TIME_TO_TARGET: "elapsed_s"}.get(metric, "")
    validated = [at for row in run.windows if VALIDATION_LOSS in row and is_number(at := row.get(column))]
    if run.ending != "reached":
        # A run that finished has validated after its last step, even if its windows were not kept.
        finished_at = run.figure(column) if run.ending == "finished" else None
        return SeedValue(run.seed, math.inf, finished_at or max(validated, default=0))
    value, tokens = run.figure(metric), run.figure(TOKENS_TO_TARGET)
    if value is None:
        return None
    if not tokens:
        return SeedValue(run.seed, value, value)
    # The last of `validated` is the one that reached the target.
    by_config = value * max(tokens - _tokens_between_validations(run), 0) / tokens
    return SeedValue(run.seed, value, min(max([by_config, *validated[:-1]]), value))


def _tokens_between_validations(run: TrainedRun) -> float:
    settings, batch = run.record.config["validation"], _layout(run, "global_batch_size")
    sequences = settings.get("freq_sequences")
    steps = math.ceil(sequences / batch) if sequences and batch else settings.get("freq", 0)
    return steps * batch * _layout(run, "seq_len")


def resolution(values: Sequence[SeedValue]) -> float:
    """Returns the usual distance between two validations, as a share of the earlier one's value."""
    shares = [one.value / one.least - 1 for one in values if one.least and not one.is_miss]
    return median(shares) if shares else 0
