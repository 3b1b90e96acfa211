"""Formats lists for messages, and keeps a message short when its list is long."""

from collections.abc import Iterable, Sequence

_SHOWN_RANKS = 8
_SHOWN_HOSTS = 4


def join_limited(items: Sequence[str], limit: int, separator: str) -> str:
    """Joins the first `limit` items and counts the rest, as in "a, b and 3 more"."""
    shown = separator.join(items[:limit])
    if len(items) <= limit:
        return shown
    return f"{shown} and {len(items) - limit:,} more"


def name_ranks(ranks: Sequence[int]) -> str:
    """Returns "rank 3" or "ranks 1, 2"."""
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {join_limited([str(rank) for rank in ranks], _SHOWN_RANKS, ', ')}"


def hosts_of(ranks: Iterable[int], hosts: Sequence[str]) -> list[str]:
    """Returns the hosts of `ranks`, each once. `hosts` has one entry for every rank of the job."""
    return list(dict.fromkeys(hosts[rank] for rank in ranks))


def name_places(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Returns "ranks 1, 2 on node0". `hosts` has one entry for every rank of the job."""
    return f"{name_ranks(ranks)} on {join_limited(hosts_of(ranks, hosts), _SHOWN_HOSTS, ', ')}"
