"""Made-up clusters, whose truth the tests know."""

import random

from titan.micro.pairs import pairs_between, pairs_within
from titan.results.acceptance.checks import check_measures
from titan.results.acceptance.standing import Standard, judge_launch, levels, settle
from titan.spec.marks import load_marks
from titan.spec.measures import Samples


def ranks_of(nodes, nproc):
    return [{"rank": r, "node": r // nproc, "host": f"node{r // nproc}"} for r in range(nodes * nproc)]


def rounds(measure, ranks, level, chance=None, noise=0.0, **more):
    chance = chance or random.Random(0)
    return Samples(
        measure=measure, ranks=ranks, values=[level * chance.lognormvariate(0, noise) for _ in range(9)], **more
    )


def matmuls(*rates, **more):
    return [rounds("matmul", [rank], 1e12 * rate, **more) for rank, rate in enumerate(rates)]


def links(nodes, nproc, speed, chance=None, noise=0.0):
    """`speed(a, b)` is that of the link from a to b, as a share of a sound one's."""
    groups = [tuple(range(node * nproc, (node + 1) * nproc)) for node in range(nodes)]
    return [
        rounds(measure, list(way), sound * speed(*way), chance, noise)
        for measure, pairs, sound in (
            ("links_within_nodes", pairs_within, 3e11),
            ("links_between_nodes", pairs_between, 4e10),
        )
        for turn in pairs(groups)
        for pair in turn
        for way in (pair, pair[::-1])
    ]


def judged(launches, ranks, baseline=(), marks=None, busy=(), gpu=True):
    """The checks by name."""
    standard = Standard(load_marks(marks and str(marks), "NVIDIA H100 80GB HBM3", gpu), levels(baseline))
    standings = settle([judge_launch(series, standard, ranks, busy) for series in launches])
    return {check.name: check for check in check_measures(standings, standard.marks, [one["host"] for one in ranks])}
