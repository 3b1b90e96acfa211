"""Chooses which ranks are timed together. No torch."""

from collections.abc import Sequence

Group = tuple[int, ...]


def matchings(count: int) -> list[list[tuple[int, int]]]:
    """Returns the rounds of a round-robin tournament: each member meets every other once, and one at
    most in a round.
    """
    odd = count - 1 + count % 2
    rounds = []
    for total in range(1, odd + 1) if count > 1 else ():
        partners = {member: (total - member) % odd for member in range(odd)}
        # One member would meet itself. It rests, or takes the one that an even count leaves over.
        pairs = [(a, odd if a == b else b) for a, b in partners.items() if a <= b]
        rounds.append([pair for pair in pairs if pair[1] < count])
    return rounds


def pairs_within(nodes: Sequence[Group]) -> list[list[Group]]:
    """Returns rounds that cover every pair of ranks within each node. All nodes take part in each round."""
    return [[(node[a], node[b]) for node in nodes for a, b in pairs] for pairs in matchings(len(nodes[0]))]


def pairs_between(nodes: Sequence[Group]) -> list[list[Group]]:
    """Returns rounds in which each rank meets the same local rank on about log2(nodes) + 2 other nodes.

    That is enough to tell a bad rank or node from a bad link, since it is slow with all of its partners.
    """
    rounds = matchings(len(nodes))
    count = min(len(rounds), (len(nodes) - 1).bit_length() + 2)
    spread = [rounds[place * len(rounds) // count] for place in range(count)]
    return [[pair for a, b in pairs for pair in zip(nodes[a], nodes[b], strict=True)] for pairs in spread]


def host_by_host(groups: Sequence[Group], hosts: Sequence[str]) -> list[list[Group]]:
    """Splits groups into turns in which no two share a host, whose cores and buses they would compete for."""
    turns: list[tuple[set[str], list[Group]]] = []
    for group in groups:
        own = {hosts[rank] for rank in group}
        if (turn := next((turn for turn in turns if turn[0].isdisjoint(own)), None)) is None:
            turns.append(turn := (set(), []))
        turn[0].update(own)
        turn[1].append(group)
    return [members for _, members in turns]
