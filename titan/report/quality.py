"""Builds the tables of what the runs learnt: their validation loss, and what it took to reach a target."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median

from titan.report.document import Block, Code, Paragraph, Table, filled_table
from titan.results import stats
from titan.results.compare import selected
from titan.results.quality import (
    JOULES_TO_TARGET,
    TIME_TO_TARGET,
    TOKENS_TO_TARGET,
    VALIDATION_LOSS,
    Recipe,
    margin_of,
    why_quality_differs,
)
from titan.results.seed_stats import ratio_over_seeds, typical_over_seeds

NEEDS_SEEDS = (
    "Repeats of one seed do not show how much seeds differ. Give the sweep several, as in seeds = [0, 1, 2, 3, 4]."
)

_FORMS = {VALIDATION_LOSS: ".4f", TOKENS_TO_TARGET: ",.0f", TIME_TO_TARGET: ",.1f", JOULES_TO_TARGET: ",.0f"}


def value_text(value: float, metric: str) -> str:
    if value == math.inf:
        return "diverged" if metric == VALIDATION_LOSS else "missed"
    return format(value, _FORMS[metric])


def ratio_text(ratio: float | None) -> str:
    return "-" if ratio in (None, math.inf) else f"{ratio:.3f}"


def bounds_text(interval: tuple[float, float | None] | None) -> str:
    """Describes the interval of a ratio. A miss can leave either side without a bound."""
    if interval is None:
        return "-"
    low, high = interval
    if high is None or high > 1e4:
        return f"at least {min(low, 1e4):.3f}" if low >= 5e-4 else "unbounded"
    return f"{low:.3f} to {high:.3f}" if low else f"at most {high:.3f}"


def shown_metrics(recipe: Recipe) -> list[str]:
    has_energy = any(run.figure(JOULES_TO_TARGET) is not None for run in recipe.runs)
    return [*recipe.metrics, JOULES_TO_TARGET] if has_energy else recipe.metrics


def quality_table(recipes: Sequence[Recipe]) -> list[Block]:
    if not recipes:
        return []
    columns: dict[str, Sequence[str]] = {
        "Case": [Code(one.label) for one in recipes],
        "Seeds": [str(one.seeds) for one in recipes],
        "Validation loss": [_loss_cell(one) for one in recipes],
        "Tokens trained": [_trained(one) for one in recipes],
        "Target": [", ".join(sorted({f"{run.target:g}" for run in one.runs if run.target})) or "-" for one in recipes],
        "Reached": [f"{one.reached} of {len(one.runs)}" if one.has_target else "-" for one in recipes],
        "Tokens to target": [_cell(one, TOKENS_TO_TARGET) for one in recipes],
        "Seconds to target": [_cell(one, TIME_TO_TARGET) for one in recipes],
        "Joules to target": [_cell(one, JOULES_TO_TARGET) for one in recipes],
        "Ended early": [_ended_early(one) for one in recipes],
    }
    note = "Measured: the median over seeds, with its 95% interval. Repeats of one seed count once."
    if any(one.misses(metric) for one in recipes for metric in one.metrics):
        note += " A run that diverged or missed its target counts as worse than any other."
    return [filled_table(columns), Paragraph(note)]


def quality_ratios(recipes: Sequence[Recipe], baselines: Sequence[str]) -> list[Block]:
    """Returns each case's ratio to each baseline that it can be compared with."""
    bases = [one for one in recipes if baselines and selected(baselines, one.label)]
    family = [
        (base, one, metric)
        for one in recipes
        if not any(one is base for base in bases)
        for base in bases
        for metric in one.metrics
        if one.values(metric) and base.values(metric)
        if not why_quality_differs([*base.runs, *one.runs], metric, any_model=True)
    ]
    rows = []
    for base, one, metric in family:
        ratio = ratio_over_seeds(base.values(metric), one.values(metric), stats.ALPHA / len(family))
        verdict = ratio.verdict(margin_of(metric))
        if verdict != "worse" and not (base.is_complete(metric) and one.is_complete(metric)):
            verdict = "inconclusive"
        shown = [ratio_text(ratio.value), bounds_text(ratio.interval), verdict]
        rows.append([Code(one.label), Code(base.label), Code(metric), *shown])
    note = (
        "Ratio is case / baseline, and lower is better. The intervals are over seeds, and hold together with 95% "
        f"confidence. Two losses are the same within {stats.LOSS_MARGIN:.1%}."
    )
    if any(min(base.seeds, one.seeds) < 2 for base, one, _ in family):
        note += f" {NEEDS_SEEDS}"
    return (
        [Table(["Case", "Baseline", "Metric", "Ratio", "Interval", "Verdict"], rows), Paragraph(note)] if rows else []
    )


def _cell(recipe: Recipe, metric: str) -> str:
    if metric not in shown_metrics(recipe) or not (values := recipe.values(metric)):
        return "-"
    middle = typical_over_seeds(values)
    text = value_text(middle.value, metric)
    if middle.interval is None or middle.interval[0] == math.inf:
        return text
    return "{} ({} to {})".format(text, *(value_text(bound, metric) for bound in middle.interval))


def _loss_cell(recipe: Recipe) -> str:
    """The loss of a run that ended at its target says only that it did."""
    return "at the target" if recipe.reached else _cell(recipe, VALIDATION_LOSS)


def _trained(recipe: Recipe) -> str:
    tokens = [found for run in recipe.runs if run.ending == "finished" and (found := run.figure("tokens_seen"))]
    return f"{median(tokens):,.0f}" if tokens else "-"


def _ended_early(recipe: Recipe) -> str:
    endings = Counter(run.ending for run in recipe.runs if run.ending in ("diverged", "timed out"))
    return ", ".join(f"{count} {ending}" for ending, count in endings.items()) or "-"
