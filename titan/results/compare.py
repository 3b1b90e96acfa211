"""Two sets of results in, a verdict for each metric out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from titan.results import stats
from titan.results.groups import Group, differences, group_launches, why_incomparable
from titan.results.read import Problem, Results, higher_is_better
from titan.spec.errors import InputError

UNDECIDED = 3


@dataclass(frozen=True)
class Rules:
    margin: float = stats.MARGIN
    alpha: float = stats.ALPHA
    metrics: Sequence[str] = ()  # names or patterns; empty selects all
    any_model: bool = False  # the two sides may be models of different shapes
    in_turns: bool = False  # the n-th launches of the two sides ran back to back


@dataclass(frozen=True)
class Judgement:
    verdict: stats.Verdict
    launches: tuple[int, int]
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    more_repeats: int | None = None
    reason: str = ""


@dataclass(frozen=True)
class Comparison:
    metrics: dict[str, Judgement]
    differences: dict[str, tuple[str, str]]
    problems: list[str]
    skips: list[str]

    @property
    def exit_code(self) -> int:
        verdicts = {judgement.verdict for judgement in self.metrics.values()}
        if "worse" in verdicts:
            return 1
        return 0 if verdicts and verdicts <= {"same", "better"} and not self.problems else UNDECIDED


def selected(patterns: Sequence[str], *names: str) -> bool:
    # TorchBench's names hold brackets, which a pattern would read as a set of characters.
    return not patterns or any(fnmatchcase(name, p.replace("[", "[[]")) for name in names for p in patterns)


def metric_name(label: str, metric: str) -> str:
    return f"{label}/{metric}" if label else metric


def check_selection(patterns: Sequence[str], known: Sequence[tuple[str, str]]) -> None:
    """`known` holds pairs of a group's label and a metric."""
    for pattern in patterns:
        if known and not any(selected([pattern], metric, metric_name(label, metric)) for label, metric in known):
            names = list(dict.fromkeys(metric for _, metric in known))
            raise InputError(f"--metric {pattern!r} matches nothing; the results have {', '.join(names[:10])}")


def compare(a: Results, b: Results, rules: Rules) -> Comparison:
    sides = (
        [Group("", side.launches)] if rules.in_turns and side.launches else group_launches(side.launches)
        for side in (a, b)
    )
    pairs = _pair(*sides) if not (a.skips or b.skips) else _pair_by_name(*sides)
    problems = [p for p in a.problems + b.problems if not p.metric or _problem_is_selected(p, rules.metrics)]
    family = [(label, metric) for label, pair in pairs.items() for metric in _metrics(pair, problems)]
    check_selection(rules.metrics, family)
    family = [(label, m) for label, m in family if selected(rules.metrics, m, metric_name(label, m))]
    each = replace(rules, alpha=rules.alpha / max(len(family), 1))
    obstacles = {label: _obstacle(x, y, rules.any_model) if x and y else "" for label, (x, y) in pairs.items()}
    spoilt = {(problem.case, problem.metric) for problem in problems}
    judgements = {}
    for label, metric in family:
        cases = ["", *(group.case for group in pairs[label] if group)]
        whole = not any((case, name) in spoilt for case in cases for name in ("", metric))
        judgement = _judge(pairs[label], metric, obstacles[label], whole, each)
        judgements[metric_name(label, metric)] = judgement
    skips = list(dict.fromkeys(a.skips + b.skips))
    return Comparison(judgements, _differences(pairs), [problem.message for problem in problems], skips)


Pair = tuple[Group | None, Group | None]


def _pair(a: list[Group], b: list[Group]) -> dict[str, Pair]:
    if len(a) <= 1 and len(b) <= 1:
        return {"": (a[0] if a else None, b[0] if b else None)}
    return _pair_by_name(a, b)


def _pair_by_name(a: list[Group], b: list[Group]) -> dict[str, Pair]:
    left, right = ({group.label: group for group in side} for side in (a, b))
    return {label: (left.get(label), right.get(label)) for label in left | right}


def _obstacle(a: Group, b: Group, any_model: bool) -> str:
    reason = why_incomparable(a, b, any_model)
    return f"{reason}; --any-model compares them" if reason and not why_incomparable(a, b, True) else reason


def _differences(pairs: dict[str, Pair]) -> dict[str, tuple[str, str]]:
    """One that all cases share is given once, without a case's name."""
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
    """Also those that no launch has a usable value for."""
    groups = [group for group in pair if group]
    named = [p.metric for p in problems if p.metric and any(p.case == group.case for group in groups)]
    return list(dict.fromkeys([*(metric for group in groups for metric in group.samples), *named]))


def _judge(pair: Pair, metric: str, obstacle: str, whole: bool, rules: Rules) -> Judgement:
    x, y = (group.samples.get(metric, []) if group else [] for group in pair)
    launches = (len(x), len(y))
    if not x or not y:
        obstacle = f"no usable value in {'B' if x else 'A' if y else 'A or B'}"
    if obstacle:
        return Judgement("incomparable", launches, reason=obstacle)
    whole = whole and launches == tuple(len(group.launches) for group in pair if group)
    change = (stats.ratio_in_turns if rules.in_turns and whole else stats.ratio)(x, y, rules.alpha)
    verdict = stats.verdict(change, higher_is_better(metric), rules.margin)
    if verdict == "inconclusive":
        more = stats.more_repeats(x, y, rules.alpha, rules.margin)
        return Judgement(verdict, launches, change.value, change.interval, more, f"needs about {more} more a side")
    if verdict != "worse" and not whole:
        reason = "some launches are unusable or lack it; repeat or remove them"
        return Judgement("inconclusive", launches, change.value, change.interval, reason=reason)
    return Judgement(verdict, launches, change.value, change.interval)
