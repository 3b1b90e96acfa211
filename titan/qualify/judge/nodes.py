"""Checks that all nodes have joined, and that they have the same devices and software."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from titan.results.cluster_records import ClusterCheck
from titan.results.verdict import FAIL, PASS
from titan.spec.lists import join_limited

_TITLE = "Nodes"


def check_nodes(nodes: Sequence[Mapping[str, Any] | None], nproc: int) -> ClusterCheck:
    """Compares the facts that the nodes registered. None stands for a node that has not joined."""
    present = {node: facts for node, facts in enumerate(nodes) if facts}
    faults = {node: f"node {node} did not join" for node in range(len(nodes)) if node not in present}
    faults |= {
        node: f"node {node} ({one['host']}): {one['problem']}" for node, one in present.items() if "problem" in one
    }
    present = {node: facts for node, facts in present.items() if node not in faults}
    for key in [key for key in present[0] if key not in ("host", "process")]:
        usual, count = Counter(facts.get(key) for facts in present.values()).most_common(1)[0]
        if key == "ranks" and 2 * count <= len(present):  # without a majority: a node can lose GPUs, not gain them
            usual = max(facts[key] for facts in present.values())
        for node, facts in present.items():
            if facts.get(key) != usual:
                faults.setdefault(node, f"{key}: node {node} ({facts['host']}) has {facts.get(key)}, not {usual}")
    if faults:
        return failed_nodes(faults, nodes, nproc)
    return ClusterCheck(name="nodes", title=_TITLE, verdict=PASS, message="all have the same devices and software")


def failed_nodes(faults: Mapping[int, str], nodes: Sequence[Mapping[str, Any] | None], nproc: int) -> ClusterCheck:
    """Returns the failed check. `faults` says, by node, what is wrong; all ranks of such a node are at fault."""
    return ClusterCheck(
        name="nodes",
        title=_TITLE,
        verdict=FAIL,
        ranks=[node * nproc + local for node in sorted(faults) for local in range(nproc)],
        hosts=[facts["host"] for node in sorted(faults) if (facts := nodes[node])],
        message=join_limited(list(faults.values()), 8, "; "),
    )
