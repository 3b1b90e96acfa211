"""Compares two sets of results, A and B, and gives a verdict for each metric.

The groups of A and B are paired by their labels. Speed and memory are judged by a confidence interval of B / A, and all
those intervals share one alpha. The loss is judged against a tolerance.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from titan.results import stats
from titan.results.groups import Group, differences, find_mismatch, group_launches, why_incomparable
from titan.results.loss import LOSS, CannotJudge, loss_gap, same_model
from titan.results.read import LATENCIES, THROUGHPUT, Problem, Results, higher_is_better
from titan.results.verdict import Verdict
from titan.spec.errors import InputError

# A gate does not pass an inconclusive metric if B's best launch is this many times worse than A's worst.
SUSPECT_FACTOR = 1.25

Pair = tuple[Group | None, Group | None]  # one case in A and in B
_Measure = tuple[str, str]  # the label of a pair, and one of its metrics


@dataclass(frozen=True)
class Rules:
    """The options of a comparison."""

    margin: float = stats.MARGIN
    alpha: float = stats.ALPHA
    metrics: Sequence[str] = ()  # names or patterns; empty selects all
    any_model: bool = False  # the two sides may be models of different shapes
    in_turns: bool = False  # the n-th launches of the two sides ran back to back
    loss_margin: float = stats.LOSS_MARGIN  # in place of `margin`, for the validation loss


@dataclass(frozen=True)
class Judgement:
    """The result for one metric. `ratio` is B / A."""

    verdict: stats.Verdict
    launches: tuple[int, int]
    ratio: float | None = None
    interval: tuple[float, float | None] | None = None
    more_repeats: int | None = None
    reason: str = ""

    @property
    def is_bounded(self) -> bool:
        """Whether the interval says how much worse B can be at most."""
        return self.interval is not None and self.interval[1] is not None


@dataclass(frozen=True)
class Comparison:
    metrics: dict[str, Judgement]
    differences: dict[str, tuple[str, str]]
    problems: list[str]
    skips: list[str]
    unjudged: dict[str, str] = field(default_factory=dict)  # each loss that could not be judged, with the reason
    missing: list[str] = field(default_factory=list)  # what B should have measured and did not
    more_repeats: int | None = None  # further launches per side that would decide every inconclusive metric
    suspects: list[str] = field(default_factory=list)  # inconclusive metrics whose estimate is far worse
    lost_cases: list[str] = field(default_factory=list)  # cases that A attempted, and of which neither has a result
    slower: dict[str, Pair] = field(default_factory=dict)  # the cases in which B trains slower, or seems to
    tests: int = 0  # the intervals that share alpha
    optional: list[str] = field(default_factory=list)  # the metrics that count only if they are worse
    quality_only: dict[str, str] = field(default_factory=dict)  # the cases whose work differs, and how
    needs_validation: bool = False  # the work of some case differs, and a side has no validation to compare instead

    @property
    def regressions(self) -> list[str]:
        """The metrics that are worse. A lower loss curve counts too, as the job computes something else."""
        words = {"worse": "is worse", "changed": "has changed"}
        return [f"{name} {words[one.verdict]}" for name, one in self.metrics.items() if one.verdict in words]

    @property
    def gate_failures(self) -> list[str]:
        """The reasons why `--fail-on worse` fails. They include missing results, so that a crash cannot pass."""
        return [*self.regressions, *self.missing]

    def verdict(self, gate: bool = False) -> Verdict:
        """Returns the overall verdict. A `gate` (`--fail-on worse`) passes metrics that stayed within their noise."""
        required = {name: one for name, one in self.metrics.items() if name not in self.optional}
        undecided = [] if required else ["no metric was compared"]
        for name, one in required.items():
            if name in self.suspects:
                undecided.append(f"{name} is {one.ratio:.3g} times A's, which is not proven; {one.reason}")
            elif one.verdict == "incomparable" or (one.verdict == "inconclusive" and not (gate and one.is_bounded)):
                undecided.append(f"{name} is {one.verdict}: {one.reason}")
        undecided += [
            f"{name} was not judged: {why}. To leave it out, choose the other metrics with --metric"
            for name, why in self.unjudged.items()
        ]
        if gate:
            lost = [f"neither side has a usable result for {case}" for case in self.lost_cases]
            untimed = [
                f"{metric_name(label, THROUGHPUT)} is incomparable: {how}. For quality alone, name it with --metric"
                for label, how in self.quality_only.items()
            ]
            return Verdict(self.gate_failures, undecided + lost + untimed)
        if self.problems:
            undecided.append("some results are unusable; repeat or remove them")
        return Verdict(self.regressions, undecided)


def selected(patterns: Sequence[str], *names: str) -> bool:
    """Whether any of `patterns` matches any of `names`. Without patterns, everything is selected."""
    # TorchBench's names hold brackets, which a pattern would read as a set of characters.
    return not patterns or any(fnmatchcase(name, p.replace("[", "[[]")) for name in names for p in patterns)


def metric_name(label: str, metric: str) -> str:
    return f"{label}/{metric}" if label else metric


def check_selection(patterns: Sequence[str], known: Sequence[tuple[str, str]]) -> None:
    """Raises `InputError` for a pattern that matches nothing. `known` holds pairs of a label and a metric."""
    for pattern in patterns:
        if known and not any(selected([pattern], metric, metric_name(label, metric)) for label, metric in known):
            names = list(dict.fromkeys(metric for _, metric in known))
            raise InputError(f"--metric {pattern!r} matches nothing; the results have {', '.join(names[:10])}")


def compare(a: Results, b: Results, rules: Rules) -> Comparison:
    """Judges the speed, memory and loss curves that `rules` select, with `a` as the baseline."""
    return compare_pairs(pair_groups(a, b, rules.in_turns), a, b, rules)


def compare_pairs(
    pairs: dict[str, Pair], a: Results, b: Results, rules: Rules, others: Sequence[_Measure] = (), other_tests: int = 0
) -> Comparison:
    """Judges `pairs`. The caller judges the metrics `others`, of which `other_tests` take a share of alpha."""
    patterns = rules.metrics
    problems = [p for p in a.problems + b.problems if not p.metric or _problem_is_selected(p, patterns)]
    all_metrics = [(label, metric) for label, pair in pairs.items() for metric in _metrics(pair, problems)]
    all_losses = [(label, LOSS) for label, pair in pairs.items() if _is_training(pair)]
    check_selection(patterns, [*all_metrics, *all_losses, *others])
    metrics, losses = _select(patterns, all_metrics), _select(patterns, all_losses)

    # The Bonferroni correction. The loss is judged against a tolerance and not by a test, so it takes no share.
    corrected = replace(rules, alpha=rules.alpha / max(len(metrics) + other_tests, 1))
    judged = _judge_metrics(pairs, metrics, problems, corrected)
    # A pattern that matches no other metric asks for the loss.
    loss_patterns = [pattern for pattern in patterns if not _select([pattern], all_metrics)]
    judged_losses, unjudged = _judge_losses(pairs, losses, loss_patterns, rules.any_model)
    return Comparison(
        metrics={metric_name(*measure): one for measure, one in judged.items()} | judged_losses,
        differences=_differences(pairs),
        problems=[problem.message for problem in problems],
        skips=list(dict.fromkeys(a.skips + b.skips)),
        unjudged=unjudged,
        missing=_missing(pairs, [*metrics, *losses], b, patterns),
        more_repeats=_repeats_to_decide(pairs, judged, corrected),
        suspects=[
            metric_name(label, metric)
            for (label, metric), one in judged.items()
            if _is_suspect(one, pairs[label], metric, rules.margin)
        ],
        tests=len(metrics) + other_tests,
        lost_cases=_lost_cases(pairs, a, patterns),
        slower={
            label: pairs[label]
            for (label, metric), one in judged.items()
            if metric in (THROUGHPUT, LATENCIES[0]) and _looks_worse(one, metric, rules.margin)
        },
    )


def pair_groups(a: Results, b: Results, in_turns: bool) -> dict[str, Pair]:
    """Pairs the groups of both sides by their labels. If each side has one group, these two are paired in any case."""
    groups_a, groups_b = (
        [Group("", side.launches)] if in_turns and side.launches else group_launches(side.launches) for side in (a, b)
    )
    if len(groups_a) <= 1 and len(groups_b) <= 1 and not (a.skips or b.skips):
        return {"": (groups_a[0] if groups_a else None, groups_b[0] if groups_b else None)}
    left, right = ({group.label: group for group in side} for side in (groups_a, groups_b))
    return {label: (left.get(label), right.get(label)) for label in left | right}


def _is_training(pair: Pair) -> bool:
    return {group.record.kind for group in pair if group} == {"train"}


def _select(patterns: Sequence[str], measures: list[_Measure]) -> list[_Measure]:
    return [(label, metric) for label, metric in measures if selected(patterns, metric, metric_name(label, metric))]


def _judge_metrics(
    pairs: dict[str, Pair], measures: list[_Measure], problems: list[Problem], rules: Rules
) -> dict[_Measure, Judgement]:
    obstacles = {label: _obstacle(pair, rules.any_model) for label, pair in pairs.items()}
    unusable = {(problem.case, problem.metric) for problem in problems}  # "" stands for any case or metric
    judged = {}
    for label, metric in measures:
        cases = ["", *(group.case for group in pairs[label] if group)]
        complete = not any((case, name) in unusable for case in cases for name in ("", metric))
        judged[label, metric] = _judge(pairs[label], metric, obstacles[label], complete, rules)
    return judged


def _judge_losses(
    pairs: dict[str, Pair], losses: list[_Measure], loss_patterns: list[str], any_model: bool
) -> tuple[dict[str, Judgement], dict[str, str]]:
    """Returns the judgement of each loss, and the reason for each that cannot be judged.

    A loss that `loss_patterns` ask for always gets a judgement, even if that is "incomparable".
    """
    judged, unjudged = {}, {}
    for label, _ in losses:
        judgement, name = _judge_loss(pairs[label], any_model), metric_name(label, LOSS)
        if judgement.verdict != "incomparable" or (loss_patterns and selected(loss_patterns, LOSS, name)):
            judged[name] = judgement
        elif _has_loss_to_judge(pairs[label], any_model):
            unjudged[name] = judgement.reason
    return judged, unjudged


def _repeats_to_decide(pairs: dict[str, Pair], judged: dict[_Measure, Judgement], rules: Rules) -> int | None:
    """Returns the further launches per side that would decide all inconclusive metrics, or None if there are none."""
    samples = []
    for (label, metric), judgement in judged.items():
        a, b = pairs[label]
        if judgement.more_repeats and a and b:
            samples.append((a.samples[metric], b.samples[metric]))
    return stats.more_repeats_for_all(samples, rules.alpha, rules.margin) if samples else None


def _obstacle(pair: Pair, any_model: bool) -> str:
    """Returns why the two groups cannot be compared, or "" if they can or one is missing."""
    a, b = pair
    if a is None or b is None or not (reason := why_incomparable(a, b, any_model)):
        return ""
    return reason if find_mismatch(a, b, any_model=True) else f"{reason}; --any-model compares them"


def _differences(pairs: dict[str, Pair]) -> dict[str, tuple[str, str]]:
    """Returns the facts that differ between A and B. One that all cases share is given once, without a label."""
    by_case = {label: differences(x, y) for label, (x, y) in pairs.items() if x and y}
    uses = Counter(item for found in by_case.values() for item in found.items())
    return {
        key if uses[key, values] == len(by_case) else metric_name(label, key): values
        for label, found in by_case.items()
        for key, values in found.items()
    }


def _problem_is_selected(problem: Problem, patterns: Sequence[str]) -> bool:
    return selected(patterns, problem.metric, metric_name(problem.case, problem.metric))


def _metrics(pair: Pair, problems: list[Problem]) -> list[str]:
    """Returns the metrics of a pair, including those for which no launch has a usable value."""
    groups = [group for group in pair if group]
    named = [p.metric for p in problems if p.metric and any(p.case == group.case for group in groups)]
    return list(dict.fromkeys([*(metric for group in groups for metric in group.samples), *named]))


def _missing(pairs: dict[str, Pair], judged: list[tuple[str, str]], b: Results, patterns: Sequence[str]) -> list[str]:
    """Returns B's unusable launches, or else the results that only A has. Unselected cases do not count."""
    labels = {label for label, _ in judged}
    cases = {label: {group.case for group in pair if group} for label, pair in pairs.items()}
    left_out = set().union(*cases.values()) - set().union({""}, *(cases[label] for label in labels))
    unusable = [
        problem.message
        for problem in b.problems
        if problem.case not in left_out and (not problem.metric or _problem_is_selected(problem, patterns))
    ]
    lost = [_no_result(label) for label in pairs if label in labels and not pairs[label][1]]
    if lost and b.launches and "" in pairs and not pairs[""][1]:
        lost = ["B holds runs of several configs, and A of one; give B only the runs that repeat A"]
    for label, metric in judged:
        x, y = pairs[label]
        if x and y and metric in x.samples and metric not in y.samples:
            lost.append(f"B has no value of {metric_name(label, metric)}")
    return unusable or lost


def _no_result(label: str) -> str:
    return f"B has no result for {label}" if label else "B has no result"


def _lost_cases(pairs: dict[str, Pair], a: Results, patterns: Sequence[str]) -> list[str]:
    """Returns the selected cases that failed in A, and of which neither side has a usable launch."""
    groups = [group for pair in pairs.values() for group in pair if group]
    metrics = {metric for group in groups for metric in group.samples}
    lost = {problem.case for problem in a.problems} - {"", *(group.case for group in groups)}
    return [case for case in sorted(lost) if any(selected(patterns, m, metric_name(case, m)) for m in metrics)]


def _is_suspect(judgement: Judgement, pair: Pair, metric: str, margin: float) -> bool:
    """Whether B looks far worse. Few or noisy launches can leave even a hundredfold slowdown unproven."""
    if judgement.verdict != "inconclusive" or judgement.ratio is None:
        return False
    power = -1 if higher_is_better(metric) else 1
    costs_a, costs_b = ([value**power for value in group.samples[metric]] for group in pair if group)
    is_apart = min(costs_b) / max(costs_a) > max(SUSPECT_FACTOR, 1 + margin)
    return is_apart or judgement.ratio**power > max(stats.OUTLIER_FACTOR, 1 + margin)


def _looks_worse(judgement: Judgement, metric: str, margin: float) -> bool:
    if judgement.verdict != "inconclusive" or judgement.ratio is None:
        return judgement.verdict == "worse"
    return judgement.ratio ** (-1 if higher_is_better(metric) else 1) > 1 + margin


def _has_loss_to_judge(pair: Pair, any_model: bool) -> bool:
    """False if no launch recorded a loss curve, or if `--any-model` pairs two different models."""
    a, b = pair
    if any_model and a and b and not same_model(a.record, b.record):
        return False
    return any(launch.record.windows for group in pair if group for launch in group.launches)


def _judge_loss(pair: Pair, any_model: bool) -> Judgement:
    x, y = ([launch.record for launch in group.launches] if group else [] for group in pair)
    if not x or not y:
        return Judgement("incomparable", (len(x), len(y)), reason=f"no usable launch in {'B' if x else 'A'}")
    try:
        gap = loss_gap(x, y, any_model)
    except CannotJudge as reason:
        return Judgement("incomparable", (len(x), len(y)), reason=str(reason))
    ratio = gap.b / gap.a if gap.a > 0 else None
    verdict: stats.Verdict = "same"
    if gap.changed:
        verdict = "worse" if gap.b > gap.a else "changed"
    return Judgement(verdict, (len(x), len(y)), ratio, reason=gap.describe())


def _judge(pair: Pair, metric: str, obstacle: str, complete: bool, rules: Rules) -> Judgement:
    """Judges one metric. Unless the samples are `complete`, the verdict can be "worse" but not a pass."""
    x, y = (group.samples.get(metric, []) if group else [] for group in pair)
    launches = (len(x), len(y))
    empty_sides = [side for side, samples in (("A", x), ("B", y)) if not samples]
    if empty_sides:
        obstacle = f"no usable value in {' or '.join(empty_sides)}"
    if obstacle:
        return Judgement("incomparable", launches, reason=obstacle)
    complete = complete and launches == tuple(len(group.launches) for group in pair if group)
    change = (stats.ratio_in_turns if rules.in_turns and complete else stats.ratio)(x, y, rules.alpha)
    verdict = stats.verdict(change, higher_is_better(metric), rules.margin)
    if verdict == "inconclusive":
        more = stats.more_repeats(x, y, rules.alpha, rules.margin)
        noun = "launch" if more == 1 else "launches"
        reason = f"needs {'about' if change.interval else 'at least'} {more:,} more {noun} per side"
        return Judgement(verdict, launches, change.value, change.interval, more, reason)
    if verdict != "worse" and not complete:
        reason = "some launches are unusable or lack it; repeat or remove them"
        return Judgement("inconclusive", launches, change.value, change.interval, reason=reason)
    return Judgement(verdict, launches, change.value, change.interval)
