"""Which pairs of nodes share NVLink, from their speed alone: names need not tell the racks."""

from collections.abc import Iterable, Sequence

from perf_recipes.config.gpus import GPUS, is_rack
from perf_recipes.fabric.ceilings import ceilings
from perf_recipes.fabric.judging import Judged

SLOW = 0.8
"""A pair is slow under this share of what the better pairs reach."""
_FEWEST_GBPS = 0.55 * GPUS["gb200"].nvlink_gbps
"""Where the GPU is not named: more than two nodes of 4 reach over a network."""
type Pair = frozenset[str]


def pair_of(one: Judged) -> Pair:
    return frozenset(one.run.hosts)


def better(rates: Iterable[float]) -> float:
    """The yardstick is near the top, because half of the pairs or more may be bad."""
    ordered = sorted(rates)
    return ordered[len(ordered) * 9 // 10]


def connected(pairs: Iterable[Pair]) -> list[list[str]]:
    sets: list[set[str]] = []
    for pair in pairs:
        joined = set(pair).union(*(nodes for nodes in sets if nodes & pair))
        sets = [*(nodes for nodes in sets if not nodes & pair), joined]
    return sorted(map(sorted, sets))


def tell_links(test: Sequence[Judged]) -> tuple[list[list[str]], list[str]]:
    """Set each pair's `link`. The result is the NVLink domains, and the nodes that met them all and are in none."""
    rates = [(one, row.busbw) for one in test if one.run.status == "complete" and (row := one.run.largest)]
    if not (fast := [busbw for one, busbw in rates if busbw >= _nvlink_from(one)]):
        return [], []
    least = SLOW * better(fast)
    domains = connected(pair_of(one) for one, busbw in rates if busbw >= least)
    home = {node: index for index, nodes in enumerate(domains) for node in nodes}
    met: dict[str, set[int | None]] = {}
    for one in test:
        for node, partner in (one.run.hosts, one.run.hosts[::-1]):
            met.setdefault(node, set()).add(home.get(partner))
    alone = sorted(node for node in met if node not in home and met[node] >= set(range(len(domains))))
    between = [busbw for one, busbw in rates if pair_of(one) <= home.keys() and len({*map(home.get, pair_of(one))}) > 1]
    too_fast = better(between) / SLOW if between else float("inf")
    for one in test:
        first, second = map(home.get, one.run.hosts)
        outside = first is None or second is None
        lone = bool(pair_of(one) & set(alone)) or (outside and (row := one.run.largest) and row.busbw > too_fast)
        one.link = "NVLink" if lone or (not outside and first == second) else "network"
    return domains, alone


def _nvlink_from(one: Judged) -> float:
    if one.gpu is None:
        return _FEWEST_GBPS if (one.run.ranks or 8) <= 8 and not one.run.products else float("inf")
    found = ceilings(one.run, one.gpu, "NVLink") if is_rack(one.gpu) else []
    return found[0].sound if found else float("inf")
