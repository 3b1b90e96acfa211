"""Builds the samples of made-up clusters, and judges them."""

import random

from titan.qualify.judge.checks import check_measures
from titan.qualify.judge.limits import Criteria, combine_launches, judge_launch
from titan.qualify.measure.pairs import pairs_between, pairs_within
from titan.qualify.thresholds import load_thresholds
from titan.results.cluster_records import Samples, levels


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
    """`speed(a, b)` is the speed of the link from a to b, as a share of a healthy link's."""
    groups = [tuple(range(node * nproc, (node + 1) * nproc)) for node in range(nodes)]
    return [
        rounds(measure, list(way), healthy * speed(*way), chance, noise)
        for measure, pairs, healthy in (
            ("links_within_nodes", pairs_within, 3e11),
            ("links_between_nodes", pairs_between, 4e10),
        )
        for turn in pairs(groups)
        for pair in turn
        for way in (pair, pair[::-1])
    ]


def judged(launches, ranks, baseline=(), thresholds=None, busy=(), gpu=True):
    """Returns the checks, by name."""
    criteria = Criteria(load_thresholds(thresholds and str(thresholds), "NVIDIA H100 80GB HBM3", gpu), levels(baseline))
    results = combine_launches([judge_launch(series, criteria, ranks, busy) for series in launches])
    return {check.name: check for check in check_measures(results, criteria.thresholds, [one["host"] for one in ranks])}
