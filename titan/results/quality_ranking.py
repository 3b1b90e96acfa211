"""Ranks the cases of a sweep by what they learnt, and tests whether one is significantly better than every other."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from titan.results.quality import Recipe, margin_of, why_quality_differs
from titan.results.seed_stats import SeedRatio, ratio_over_seeds


@dataclass(frozen=True)
class QualityRanking:
    metric: str
    recipes: list[Recipe]  # the best first
    close: list[str]  # the cases that the first is not significantly better than
    lead: SeedRatio  # the value of the first divided by that of the second

    @property
    def winner(self) -> str | None:
        first = self.recipes[0]
        return first.label if not self.close and first.is_complete(self.metric) else None


def rank_recipes(recipes: Sequence[Recipe], metric: str) -> tuple[list[QualityRanking], dict[str, str]]:
    """Returns a ranking for each set of two or more comparable cases, and why each other case is in none.

    The models may differ: a sweep that varies the shape asks which shape learns best.
    """
    sets: list[list[Recipe]] = []
    unranked = {}

    def obstacle(*some: Recipe) -> str:
        return why_quality_differs([run for one in some for run in one.runs], metric, any_model=True)

    for recipe in recipes:
        if not recipe.values(metric):
            unranked[recipe.label] = f"it has no {metric}"
        elif reason := obstacle(recipe):
            unranked[recipe.label] = reason
        elif rivals := next((one for one in sets if not obstacle(*one, recipe)), None):
            rivals.append(recipe)
        else:
            sets.append([recipe])
    for rivals in sets:
        if len(rivals) == 1:
            other = max((one for one in sets if one is not rivals), key=len, default=None)
            unranked[rivals[0].label] = obstacle(*rivals, *other) if other else "there is no other case to rank"
    return [_rank(rivals, metric) for rivals in sets if len(rivals) > 1], unranked


def in_order(recipes: Sequence[Recipe], metric: str) -> list[Recipe]:
    """Sorts by the share of misses and then by the median, so that lucky seeds do not put a case first."""

    def place(recipe: Recipe) -> tuple[float, float, float]:
        values = [one.value for one in recipe.values(metric)]
        return recipe.misses(metric) / len(recipe.runs), median(values), sum(values) / len(values)

    return sorted(recipes, key=place)


def _rank(recipes: list[Recipe], metric: str) -> QualityRanking:
    """A winner must pass the test against every other case, so the tests need not share alpha."""
    ordered = in_order(recipes, metric)
    values = {recipe.label: recipe.values(metric) for recipe in recipes}

    def lead(first: Recipe, other: Recipe) -> SeedRatio:
        return ratio_over_seeds(values[other.label], values[first.label])

    def beats(first: Recipe, other: Recipe) -> bool:
        return lead(first, other).verdict(margin_of(metric)) == "better"

    # With many seeds, a case can be proven the best in spite of a rare miss.
    first = next((one for one in ordered if all(beats(one, x) for x in ordered if x is not one)), ordered[0])
    others = [one for one in ordered if one is not first]
    close = [other.label for other in others if not beats(first, other)]
    return QualityRanking(metric, [first, *others], close, lead(first, others[0]))
