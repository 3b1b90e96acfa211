"""Adds the quality metrics to a comparison of A and B, and decides which of them its verdict rests on.

A quality metric is required if `--metric` asks for it, or if the two sides are different recipes, whose speeds cannot
be compared, or if B misses a target that A reaches. Otherwise it is optional: it is shown, and counts only if it is
proven worse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from titan.results import stats
from titan.results.compare import Comparison, Judgement, Pair, Rules, compare_pairs, metric_name, pair_groups, selected
from titan.results.groups import RECIPE, Group, differences, find_mismatch
from titan.results.loss import LAUNCH_METRICS
from titan.results.quality import VALIDATION_LOSS, Recipe, find_recipes, margin_of, paths_of, why_quality_differs
from titan.results.read import Results
from titan.results.seed_stats import finite, finite_interval, ratio_over_seeds
from titan.results.trained_runs import validates

_RecipePair = tuple[Recipe | None, Recipe | None]


@dataclass(frozen=True)
class QualityJudgement(Judgement):
    """`launches` counts runs. The ratio, and the upper bound of its interval, are None where a miss leaves none."""

    seeds: tuple[int, int] = (0, 0)
    misses: tuple[int, int] = (0, 0)  # the runs that missed the target or, for the loss, diverged
    medians: tuple[float | None, float | None] = (None, None)  # None for a miss, or if they are incomparable
    paired: bool = False
    needs_seeds: bool = False


def asks_for(patterns: Sequence[str], label: str, metric: str) -> bool:
    """Whether a pattern selects this quality metric, and none of speed, memory or the loss curve."""

    def matches(pattern: str, name: str) -> bool:
        return selected([pattern], name, metric_name(label, name))

    return any(matches(one, metric) and not any(matches(one, name) for name in LAUNCH_METRICS) for one in patterns)


def compare_with_quality(a: Results, b: Results, rules: Rules) -> Comparison:
    """Judges every metric that `rules` select, with `a` as the baseline."""
    patterns, pairs = rules.metrics, _pair_recipes(a, b, rules.in_turns)
    unlike = {label: why for label, pair in pairs.items() if not patterns and (why := _other_recipe(pair, rules))}
    known = [(label, metric) for label, pair in pairs.items() for metric in _metrics(pair)]
    required = [(label, metric) for label, metric in known if label in unlike or asks_for(patterns, label, metric)]
    # The loss of runs that end at their target is judged only to tell a user who asks for it why it says nothing.
    chosen = [
        (label, metric)
        for label, metric in known
        if selected(patterns, metric, metric_name(label, metric))
        if asks_for(patterns, label, metric) or not _ends_at_target(pairs[label], metric)
        if (label, metric) in required or all(pairs[label])
    ]
    tests = sum(_is_testable(pairs[label], metric, rules) for label, metric in chosen)

    # Where only quality is judged, a launch that diverged or that a later one continued is no problem.
    alone = {label for label, _ in required if label in unlike or not _selects_speed(patterns, label)}
    counted = paths_of([recipe for label in alone for recipe in pairs[label] if recipe])
    a, b = (replace(side, problems=[one for one in side.problems if one.path not in counted]) for side in (a, b))
    timed = {
        label: pair
        for label, pair in pair_groups(a, b, rules.in_turns).items()
        if not (counted and all(one.path in counted for group in pair if group for one in group.launches))
    }
    speed = compare_pairs(timed, a, b, rules, known, tests)

    alpha = rules.alpha / max(speed.tests, 1)
    judged = {metric_name(label, metric): _judge(pairs[label], metric, alpha, rules) for label, metric in chosen}
    missing = [text for label, metric in required for text in _missing(pairs[label], label, metric, b)]
    return replace(
        speed,
        metrics=speed.metrics | judged,
        differences=speed.differences | _differences({label: pairs[label] for label in pairs if label in alone}),
        missing=list(dict.fromkeys([*speed.missing, *missing])),
        optional=[
            metric_name(label, metric)
            for label, metric in chosen
            if (label, metric) not in required and not _has_lost_target(judged[metric_name(label, metric)], metric)
        ],
        quality_only=unlike,
        needs_validation=any(_needs_validation(pair, rules) for pair in timed.values()),
    )


def required_quality(comparison: Comparison) -> list[QualityJudgement]:
    judgements = (one for name, one in comparison.metrics.items() if name not in comparison.optional)
    return [one for one in judgements if isinstance(one, QualityJudgement)]


def _pair_recipes(a: Results, b: Results, in_turns: bool) -> dict[str, _RecipePair]:
    """Pairs the recipes as `pair_groups` pairs the groups."""
    x, y = find_recipes(a), find_recipes(b)
    if not (x or y):
        return {}
    if len(x) <= 1 and len(y) <= 1 and set(pair_groups(replace(a, skips=[]), replace(b, skips=[]), in_turns)) == {""}:
        return {"": (x[0] if x else None, y[0] if y else None)}
    left, right = ({recipe.label: recipe for recipe in side} for side in (x, y))
    return {label: (left.get(label), right.get(label)) for label in left | right}


def _metrics(pair: _RecipePair) -> list[str]:
    return list(dict.fromkeys(metric for recipe in pair if recipe for metric in recipe.metrics))


def _selects_speed(patterns: Sequence[str], label: str) -> bool:
    return any(selected(patterns, name, metric_name(label, name)) for name in LAUNCH_METRICS)


def _ends_at_target(pair: _RecipePair, metric: str) -> bool:
    return metric == VALIDATION_LOSS and any(recipe.reached for recipe in pair if recipe)


def _has_lost_target(judgement: QualityJudgement, metric: str) -> bool:
    """Whether A's median reaches the target and B's misses it. That must not pass, however few seeds there are."""
    a, b = judgement.medians
    return metric != VALIDATION_LOSS and a is not None and b is None


def _other_recipe(pair: _RecipePair, rules: Rules) -> str:
    """Returns how the work of the two sides differs, if that leaves only their quality to compare. Otherwise ""."""
    a, b = pair
    if a is None or b is None:
        return ""
    mismatch = find_mismatch(Group("", [a.runs[0].last]), Group("", [b.runs[0].last]), rules.any_model)
    if mismatch is None or mismatch.kind != "work" or all(_obstacle(pair, one, rules) for one in _metrics(pair)):
        return ""
    return "; ".join(f"{key} is {x} against {y}" for key, (x, y) in mismatch.facts.items())


def _needs_validation(pair: Pair, rules: Rules) -> bool:
    """Whether two recipes of one model could have been compared, if both had validated."""
    a, b = pair
    if a is None or b is None or a.record.kind != "train" or (validates(a.record) and validates(b.record)):
        return False
    mismatch = find_mismatch(a, b, rules.any_model)
    return mismatch is not None and mismatch.facts.keys() <= set(RECIPE)


def _obstacle(pair: _RecipePair, metric: str, rules: Rules) -> str:
    aimless = [side for side, recipe in zip("AB", pair, strict=True) if recipe and not recipe.has_target]
    if aimless and metric != VALIDATION_LOSS:
        return f"no target in {' or '.join(aimless)}; run both sides with the same validation.target_loss"
    if empty := [side for side, recipe in zip("AB", pair, strict=True) if not (recipe and recipe.values(metric))]:
        return f"no usable value in {' or '.join(empty)}"
    return why_quality_differs([run for recipe in pair if recipe for run in recipe.runs], metric, rules.any_model)


def _is_testable(pair: _RecipePair, metric: str, rules: Rules) -> bool:
    """One seed gives no interval, and so takes no share of alpha from the other metrics."""
    return all(recipe and len(recipe.values(metric)) > 1 for recipe in pair) and not _obstacle(pair, metric, rules)


def _judge(pair: _RecipePair, metric: str, alpha: float, rules: Rules) -> QualityJudgement:
    a, b = (recipe or Recipe("", []) for recipe in pair)
    x, y = a.values(metric), b.values(metric)
    counts = QualityJudgement(
        "incomparable", (len(a.runs), len(b.runs)), seeds=(len(x), len(y)), misses=(a.misses(metric), b.misses(metric))
    )
    if obstacle := _obstacle(pair, metric, rules):
        return replace(counts, reason=obstacle)
    ratio = ratio_over_seeds(x, y, alpha)
    verdict, needs_seeds = ratio.verdict(margin_of(metric, rules.margin, rules.loss_margin)), False
    notes = [f"A {a.describe_misses(metric)}, B {b.describe_misses(metric)}"] if any(counts.misses) else []
    if verdict != "worse" and not (a.is_complete(metric) and b.is_complete(metric)):
        verdict = "inconclusive"
        notes.append("some launches are unusable or lack it; repeat or remove them")
    elif verdict != "inconclusive":
        notes.append(f"{len(x)} seeds, paired" if ratio.is_paired else f"{len(x)} and {len(y)} seeds")
    elif ratio.interval is None:
        needs_seeds = True
        notes.append(f"one seed gives no verdict; run each side with {stats.FIRST_LOOK} or more values of debug.seed")
    elif ratio.value is None:
        notes.append("most runs of both sides have no value")
    elif ratio.is_coarse:
        notes.append("the validations are too far apart to tell; validate more often")
    else:
        needs_seeds = True
        notes.append(f"needs more than {min(len(x), len(y))} seeds per side")
    return replace(
        counts,
        verdict=verdict,
        ratio=finite(ratio.value),
        interval=finite_interval(ratio.interval),
        reason="; ".join(notes),
        medians=(finite(median(one.value for one in x)), finite(median(one.value for one in y))),
        paired=ratio.is_paired,
        needs_seeds=needs_seeds,
    )


def _missing(pair: _RecipePair, label: str, metric: str, results_of_b: Results) -> list[str]:
    """Returns what B should have measured and did not, so that a crash cannot pass a gate."""
    a, b = pair
    if b and b.unusable:
        return [problem.message for problem in b.unusable]
    if a is None or not a.values(metric) or (b and b.values(metric)):
        return []
    failed = [one.message for one in results_of_b.problems if not one.metric and one.case in ("", a.group.case)]
    return failed or [f"B has no value of {metric_name(label, metric)}"]


def _differences(pairs: dict[str, _RecipePair]) -> dict[str, tuple[str, str]]:
    return {
        metric_name(label, key): values
        for label, (a, b) in pairs.items()
        if a and b
        for key, values in differences(a.group, b.group).items()
    }
