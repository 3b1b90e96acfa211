"""Renders which case of a sweep learns best, in words and as JSON."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from titan.report.document import Block, Items, Paragraph
from titan.report.quality import NEEDS_SEEDS, bounds_text, value_text
from titan.results.quality import TIME_TO_TARGET, TOKENS_TO_TARGET, VALIDATION_LOSS, Recipe, margin_of
from titan.results.quality_ranking import QualityRanking, rank_recipes
from titan.results.seed_stats import finite, finite_interval
from titan.spec.lists import join_limited

TITLES = {
    VALIDATION_LOSS: "Lowest validation loss",
    TOKENS_TO_TARGET: "Fewest tokens to the target",
    TIME_TO_TARGET: "Least time to the target",
}
_MOST_NAMED = 5


def as_json(recipes: Sequence[Recipe], metric: str) -> list[dict[str, Any]]:
    return [
        {
            "winner": one.winner,
            "metric": metric,
            "cases": [recipe.label for recipe in one.recipes],
            "not_told_apart": one.close,
            "ratio": finite(one.lead.value),
            "interval": finite_interval(one.lead.interval),
        }
        for one in rank_recipes(recipes, metric)[0]
    ]


def as_blocks(recipes: Sequence[Recipe], metric: str) -> list[Block]:
    if not recipes:
        return [Paragraph("No winner, as no run has a result.")]
    rankings, unranked = rank_recipes(recipes, metric)
    blocks: list[Block] = [Paragraph(_sentence(one)) for one in rankings]
    if unranked:
        blocks.append(Paragraph("Not ranked:" if rankings else "No winner, as no two cases can be compared:"))
        blocks.append(Items([f"{label}: {reason}" for label, reason in unranked.items()]))
    return blocks


def best_first(recipes: Sequence[Recipe], rank_by: Sequence[str]) -> Sequence[Recipe]:
    """Orders the cases by the first quality metric of `rank_by`. Those that it cannot rank come last."""
    metric = next((one for one in rank_by if one in TITLES), None)
    if metric is None:
        return recipes
    rankings, unranked = rank_recipes(recipes, metric)
    return [one for ranking in rankings for one in ranking.recipes] + [one for one in recipes if one.label in unranked]


def suggestion(recipes: Sequence[Recipe]) -> list[Block]:
    """Tells the reader of a sweep that is ranked by speed how to rank it by what its cases learnt."""
    metric = TIME_TO_TARGET if any(one.reached for one in recipes) else VALIDATION_LOSS
    rankings = rank_recipes(recipes, metric)[0]
    if not rankings:
        return []
    first, second = max(rankings, key=lambda one: len(one.recipes)).recipes[:2]
    text = (
        f'That ranks speed alone. In {metric}, "{first.label}" leads with {_median(first, metric)}, against '
        f'{_median(second, metric)} for "{second.label}". To rank by it, add --rank-by {metric}, or '
        f'rank_by = "{metric}" to the sweep.'
    )
    return [Paragraph(f"{text} {NEEDS_SEEDS}" if min(first.seeds, second.seeds) < 2 else text)]


def _median(recipe: Recipe, metric: str) -> str:
    middle = median(one.value for one in recipe.values(metric))
    if middle == math.inf:
        return f"none ({recipe.describe_misses(metric)})"
    text = value_text(middle, metric) + {TOKENS_TO_TARGET: " tokens", TIME_TO_TARGET: " s"}.get(metric, "")
    return f"{text} ({recipe.describe_misses(metric)})" if recipe.misses(metric) else text


def _sentence(ranking: QualityRanking) -> str:
    metric, (first, second, *_) = ranking.metric, ranking.recipes
    if first.misses(metric) == len(first.runs):
        if metric == VALIDATION_LOSS:
            return "No winner: every run diverged. Lower the learning rate."
        return "No winner: no run reached the target. Raise validation.target_loss, or train for longer."
    figures = f'{_median(first, metric)}, against {_median(second, metric)} for the next, "{second.label}"'
    if ranking.winner:
        lead = ranking.lead
        bounds = bounds_text(lead.interval)
        ratio = f"{lead.value:.3f} ({bounds})" if lead.value else bounds
        return f'The winner of {len(ranking.recipes)} cases is "{first.label}", with {figures}. The ratio is {ratio}.'
    leads = f'No winner: "{first.label}" leads with {figures}'
    if not ranking.close:
        return (
            f"{leads}, but some of its launches are unusable or missing. Repeat them; --retry-failed does in a sweep."
        )
    if any(one.seeds < 2 for one in ranking.recipes):
        return f"{leads}, but a verdict needs seeds. {NEEDS_SEEDS}"
    names = join_limited([f'"{name}"' for name in ranking.close], _MOST_NAMED, ", ")
    advice = "More seeds may tell them apart."
    if ranking.lead.verdict(margin_of(metric)) == "same":
        advice = f"The first two are the same within {margin_of(metric):.1%}."
    elif ranking.lead.is_coarse and second.label in ranking.close:
        advice = "The validations are too far apart to tell; validate more often."
    return f"{leads}, but is not significantly better than {names}. {advice}"
