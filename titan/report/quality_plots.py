"""Plots the training and validation loss of each case, against tokens and against time."""

from collections.abc import Sequence

from titan.report.document import Block
from titan.report.plots import Plot, Series
from titan.results.quality import VALIDATION_LOSS, Recipe
from titan.results.read import is_number
from titan.results.trained_runs import TrainedRun

_LOSSES = {VALIDATION_LOSS: "Validation loss", "loss": "Training loss"}
_AXES = {"tokens_seen": ("tokens", "Tokens"), "elapsed_s": ("time", "Seconds since the run began")}
_MOST_POINTS = 400  # of one curve, so that a long run does not make a huge page


def learning_curves(recipes: Sequence[Recipe]) -> list[Block]:
    """Returns up to four plots. Each seed is a curve in the colour of its case."""
    targets = sorted({run.target for recipe in recipes for run in recipe.runs if run.target is not None})
    # Colours go by order. A case that failed before it validated comes last, so the others keep theirs in every plot.
    recipes = sorted(recipes, key=lambda recipe: not _curves(recipe, "elapsed_s", VALIDATION_LOSS))
    plots: list[Block] = []
    for loss, title in _LOSSES.items():
        for column, (name, x_label) in _AXES.items():
            series = [one for recipe in recipes for one in _curves(recipe, column, loss)]
            levels = [(target, f"target {target:g}") for target in targets if loss == VALIDATION_LOSS]
            if series:
                file = f"{title.lower().replace(' ', '-')}-by-{name}"
                plots.append(Plot(file, f"{title} against {name}", x_label, title, series, levels=levels))
    return plots


def _curves(recipe: Recipe, column: str, loss: str) -> list[Series]:
    first_of_seed = {run.seed: run for run in reversed(recipe.runs)}
    label = recipe.label if recipe.seeds == 1 else f"{recipe.label} ({recipe.seeds} seeds)"
    curves = [_points(run, column, loss) for run in first_of_seed.values()]
    return [Series(label, [x for x, _ in points], [y for _, y in points], "seed") for points in curves if points]


def _points(run: TrainedRun, column: str, loss: str) -> list[tuple[float, float]]:
    points = [(x, y) for row in run.windows if is_number(x := row.get(column)) and is_number(y := row.get(loss))]
    if len(points) > _MOST_POINTS:
        points = [*points[: -1 : len(points) // _MOST_POINTS + 1], points[-1]]
    initial = run.launches[0].record.summary.get("initial_validation_loss")
    if loss == VALIDATION_LOSS and column == "tokens_seen" and is_number(initial):
        points.insert(0, (0, initial))
    return points
