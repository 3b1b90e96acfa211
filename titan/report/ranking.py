"""Renders the winner of a sweep, in words and as JSON."""

from collections.abc import Sequence
from typing import Any

from titan.report import quality_ranking
from titan.report.document import Block, Heading, Paragraph, interval_text
from titan.report.load import Report
from titan.results.quality import QUALITY_METRICS
from titan.results.ranking import Ranking, rank_cases

_MOST_NAMED = 5


def winners(report: Report) -> list[Block]:
    """Returns the ranking by each metric of the report's `rank_by`."""
    blocks: list[Block] = []
    for metric in report.rank_by:
        if metric in QUALITY_METRICS:
            blocks += [Heading(quality_ranking.TITLES[metric], 3), *quality_ranking.as_blocks(report.recipes, metric)]
        else:
            blocks += as_blocks(rank_cases(report.groups), len(report.groups), level=3)
    return blocks


def winners_json(report: Report) -> list[dict[str, Any]]:
    found = []
    for metric in report.rank_by:
        is_quality = metric in QUALITY_METRICS
        found += quality_ranking.as_json(report.recipes, metric) if is_quality else as_json(rank_cases(report.groups))
    return found


def as_json(rankings: Sequence[Ranking]) -> list[dict[str, Any]]:
    return [
        {
            "winner": one.winner,
            "metric": one.metric,
            "cases": one.cases,
            "not_told_apart": one.close,
            "ratio": one.lead.value,
            "interval": one.lead.interval,
        }
        for one in rankings
    ]


def as_blocks(rankings: Sequence[Ranking], cases: int, level: int = 2) -> list[Block]:
    """Returns a sentence for each ranking. `cases` is the number of cases with a result, ranked or not."""
    if cases < 2:
        return []
    texts = [_sentence(one) for one in rankings]
    if alone := cases - sum(len(one.cases) for one in rankings):
        which = f"Not ranked: {alone} of {cases} cases" if rankings else "No winner"
        texts.append(f"{which}, as only cases that do the same work on the same hardware are compared.")
    return [Heading("Fastest", level), *map(Paragraph, texts)]


def _sentence(ranking: Ranking) -> str:
    first, second = ranking.cases[:2]
    if ranking.winner:
        return (
            f'The winner of {len(ranking.cases)} cases is "{first}", at {ranking.lead.value:.3f} '
            f'({interval_text(ranking.lead.interval, ".3f")}) times the speed of the next, "{second}".'
        )
    names = ", ".join(f'"{name}"' for name in ranking.close[:_MOST_NAMED])
    unnamed = len(ranking.close) - _MOST_NAMED
    rest = f" and {unnamed} more" if unnamed > 0 else ""
    return (
        f'No winner: "{first}" has the best median, but is not significantly faster than {names}{rest}. '
        "A higher --repeats adds launches."
    )
