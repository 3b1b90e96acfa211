"""The verdicts on made-up clusters, whose faults are known."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.qualify.clusters import judged, links, matmuls, ranks_of, rounds
from titan.qualify.judge.checks import overall
from titan.qualify.judge.nodes import check_nodes
from titan.qualify.measure.pairs import host_by_host, matchings, pairs_between
from titan.results.cluster_records import ClusterCheck
from titan.runtime.cores import busy_hosts


def outcome(check):
    return check.verdict, check.ranks


@pytest.mark.parametrize("count", range(1, 14))
def test_a_tournament_has_every_pair_once_and_nobody_twice_in_a_round(count):
    found = matchings(count)
    assert sorted(pair for pairs in found for pair in pairs) == list(itertools.combinations(range(count), 2))
    assert all(len({member for pair in pairs for member in pair}) == 2 * len(pairs) for pairs in found)


@pytest.mark.parametrize("nodes", [2, 3, 5, 16, 100, 257])
def test_the_rounds_between_nodes_grow_with_the_logarithm(nodes):
    found = pairs_between([(node,) for node in range(nodes)])
    assert len(found) <= math.ceil(math.log2(nodes)) + 2
    partners = [{a + b - node for pairs in found for a, b in pairs if node in (a, b)} for node in range(nodes)]
    assert min(map(len, partners)) >= min(nodes - 1, 3)


def test_groups_of_one_turn_share_no_host():
    assert host_by_host([(0, 2), (1, 3), (4, 5)], "aabbcc") == [[(0, 2), (4, 5)], [(1, 3)]]


@given(st.integers(2, 16), st.integers(0, 10**6))
def test_a_slow_rank_is_named_and_no_other(count, seed):
    chance = random.Random(seed)
    slow = chance.randrange(count)
    rates = [600 * (0.7 if rank == slow else chance.uniform(0.95, 1)) for rank in range(count)]
    check = judged([matmuls(*rates, chance=chance, noise=0.01) for _ in range(2)], ranks_of(count, 1))["matmul"]
    assert (*outcome(check), check.hosts) == ("fail", [slow], [f"node{slow}"])


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_noise_does_not_fail_a_healthy_node(noise):
    chance = random.Random(1)
    launches = ([matmuls(*[600] * 8, chance=chance, noise=noise) for _ in range(3)] for _ in range(100))
    verdicts = {judged(each, ranks_of(1, 8))["matmul"].verdict for each in launches}
    assert verdicts == {"pass"} if noise == 0.01 else "fail" not in verdicts


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [([100], "pass"), ([50], "undecided"), ([50, 50], "fail"), ([50, 100], "undecided"), ([50, 100, 100], "pass"), ([50, 100, 50], "undecided")],
)  # fmt: skip
def test_a_check_fails_only_if_it_fails_in_two_launches_and_passes_in_none(rates, verdict):
    check = judged([matmuls(100, rate) for rate in rates], ranks_of(1, 2))["matmul"]
    assert (check.verdict, check.ranks, check.suspects) == (
        verdict,
        [1] if verdict == "fail" else [],
        [1] if verdict == "undecided" else [],
    )


def test_run_queue_delay_makes_a_slow_rank_undecided_unless_it_is_bound_to_other_cores():
    series = [*matmuls(100), rounds("matmul", [1], 50e12, core_waits=[0.5] * 9)]
    ranks = ranks_of(1, 2)
    assert "waited for a core" in (check := judged([series] * 2, ranks)["matmul"]).message
    assert outcome(check) == ("undecided", [])
    assert outcome(judged([series] * 2, [one | {"cores": [one["rank"]]} for one in ranks])["matmul"]) == ("fail", [1])


def test_a_rank_on_a_busy_host_fails_only_if_a_peer_on_that_host_passes():
    two = [matmuls(100, 50)] * 2
    assert judged(two, ranks_of(1, 2), busy=["node0"])["matmul"].verdict == "fail"
    assert judged(two, ranks_of(2, 1), busy=["node1"])["matmul"].verdict == "undecided"
    assert judged(two, ranks_of(2, 1), busy=["node0"])["matmul"].verdict == "fail"
    assert judged([matmuls(50, 50)] * 2, ranks_of(1, 2), matmuls(100), busy=["node0"])["matmul"].verdict == "undecided"


def test_a_host_is_busy_by_what_the_job_did_not_use():
    loads = [
        {"host": host, "own": own, "cores": {"0": 1.0, "1": 1.0}} for host, own in (("a", 1), ("a", 0.9), ("b", 1))
    ]
    assert busy_hosts(loads) == {"b": 0.5}


def test_ranks_that_are_all_slow_fail_against_a_baseline_or_a_threshold(tmp_path):
    launches, ranks = [matmuls(560, 565)] * 2, ranks_of(1, 2)
    assert outcome(judged(launches, ranks)["matmul"]) == ("pass", [])
    assert outcome(judged(launches, ranks, matmuls(620, 585))["matmul"]) == ("pass", [])
    check = judged(launches, ranks, matmuls(620, 600))["matmul"]
    assert (*outcome(check), check.limits["the baseline"]) == ("fail", [0, 1], pytest.approx(570))
    (thresholds := tmp_path / "thresholds.toml").write_text("[matmul]\nat_least = 562\nsource = 'the contract'")
    check = judged(launches, ranks, thresholds=thresholds)["matmul"]
    assert (*outcome(check), check.value, check.source) == ("fail", [0], 560, "the contract")


def test_less_energy_is_better():
    def verdict(joules):
        return judged([[rounds("energy", [0], joules)]] * 2, ranks_of(1, 1), [rounds("energy", [0], 0.06)])[
            "energy"
        ].verdict

    assert [verdict(0.03), verdict(0.062), verdict(0.07)] == ["pass", "pass", "fail"]


@pytest.mark.parametrize(("size", "gb_per_s", "verdict"), [(8, 480, "pass"), (8, 367, "fail"), (4, 363, "undecided")])
def test_the_h100_threshold_holds_only_for_its_own_number_of_ranks(size, gb_per_s, verdict):
    series = [rounds("all_reduce_within_nodes", list(range(size)), gb_per_s * 1e9, message_bytes=2**34)]
    assert judged([series] * 2, ranks_of(1, size), thresholds="h100")["all_reduce_within_nodes"].verdict == verdict


def test_a_rate_without_any_limit_is_skipped_and_does_not_pass():
    checks = judged([[*matmuls(100), *links(1, 2, lambda a, b: 1)]], ranks_of(1, 2))
    assert {check.verdict for check in checks.values()} == {"skipped"}
    assert overall(checks.values()) == "undecided"
    one_way = judged([links(1, 2, lambda a, b: 0.3 if a else 1)] * 2, ranks_of(1, 2))["links_within_nodes"]
    assert outcome(one_way) == ("fail", [0, 1])


@pytest.mark.parametrize(("verdicts", "whole"), [("pass skipped", "pass"), ("pass undecided", "undecided"), ("undecided fail", "fail")])  # fmt: skip
def test_the_worst_check_is_the_verdict(verdicts, whole):
    assert overall(ClusterCheck(name="", title="", verdict=one) for one in verdicts.split()) == whole


@given(st.integers(3, 12), st.integers(3, 4), st.sampled_from(["link", "rank", "node"]), st.integers(0, 10**6))
def test_slow_links_are_traced_to_a_link_a_rank_or_a_node(nodes, nproc, kind, seed):
    chance = random.Random(seed)
    pair = sorted(chance.choice(links(nodes, nproc, lambda a, b: 1)).ranks)
    node = pair[0] // nproc
    bad = {"link": pair, "rank": pair[:1], "node": list(range(node * nproc, (node + 1) * nproc))}[kind]

    def speed(a, b):
        leaves = (a in bad) != (b in bad)
        return 0.5 if (sorted((a, b)) == pair if kind == "link" else leaves) else 1

    checks = judged([links(nodes, nproc, speed, chance, 0.02) for _ in range(2)], ranks_of(nodes, nproc)).values()
    assert sorted({rank for check in checks for rank in check.ranks}) == bad
    assert [link for check in checks for link in check.links] == ([pair] if kind == "link" else [])


def test_a_slow_rank_explains_its_links_and_its_groups():
    groups = [
        rounds("all_reduce_within_nodes", [4 * n + r for r in range(4)], rate) for n, rate in enumerate((4e11, 2e11))
    ]
    series = [*matmuls(*[100] * 5, 50, 100, 100), *links(2, 4, lambda a, b: 0.5 if 5 in (a, b) else 1), *groups]
    assert [outcome(check) for check in judged([series] * 2, ranks_of(2, 4)).values()] == [("fail", [5])] * 4


def test_links_that_differ_by_design_do_not_fail():
    sockets = links(1, 8, lambda a, b: 1 if a // 4 == b // 4 else 0.5)
    assert judged([sockets] * 2, ranks_of(1, 8))["links_within_nodes"].verdict == "undecided"
    assert judged([sockets] * 2, ranks_of(1, 8), sockets)["links_within_nodes"].verdict == "pass"


def test_a_node_that_is_absent_or_unlike_the_others_is_named():
    def nodes(*ranks):
        return [
            count and {"host": f"h{n}", "process": n, "ranks": count, "device": "H100"} for n, count in enumerate(ranks)
        ]

    assert check_nodes(nodes(2, 2), 2).verdict == "pass"
    assert (check := check_nodes(nodes(1, 2), 2)).hosts == ["h0"] and "has 1, not 2" in check.message
    assert outcome(check_nodes(nodes(2, None, 2), 2)) == ("fail", [2, 3])
