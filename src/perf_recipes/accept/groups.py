"""Which nodes run together."""

from collections.abc import Callable

from perf_recipes.accept.jobs import Domains, Nodes


def each_node(domains: Domains) -> list[Nodes]:
    return [(node,) for nodes in domains.values() for node in nodes]


def all_nodes(domains: Domains, block: int = 1) -> Nodes:
    """As many as make whole blocks."""
    return tuple(node for nodes in domains.values() for node in nodes[: len(nodes) // block * block])


def pairs(nodes: Nodes, rounds: int) -> list[Nodes]:
    """Each of the first half with one of the second, so that pairs cross racks and switches. No pair comes twice."""
    half = (len(nodes) + 1) // 2
    first, second = range(half), range(len(nodes) - half, len(nodes))
    found = [(one, second[(one + shift) % half]) for shift in range(min(rounds, half)) for one in first]
    distinct = dict.fromkeys((min(pair), max(pair)) for pair in found if pair[0] != pair[1])
    return [(nodes[one], nodes[other]) for one, other in distinct]


def covering(domains: Domains, size: int, block: int) -> list[Nodes]:
    """Groups of one size, within a domain if one holds so many. The last of each overlaps the one before."""
    fits = size <= max(map(len, domains.values()), default=0)
    pools = [tuple(nodes) for nodes in domains.values()] if fits else [all_nodes(domains, block)]
    starts = [(pool, min(at, len(pool) - size)) for pool in pools for at in range(0, len(pool), size)]
    return [pool[start : start + size] for pool, start in starts if start >= 0]


def trimmed(nodes: Nodes, least: int, runs_on: Callable[[int], bool] = bool) -> list[Nodes]:
    """The largest job that these nodes can run, if there is one."""
    return next(([nodes[:size]] for size in range(len(nodes), least - 1, -1) if runs_on(size)), [])
