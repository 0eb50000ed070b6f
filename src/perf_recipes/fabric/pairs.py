"""From runs on pairs of nodes to the nodes, or the part of the network, that explain the bad ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from perf_recipes.fabric.judging import Judged, hold_to_ceiling
from perf_recipes.fabric.racks import SLOW, Pair, better, connected, pair_of, tell_links
from perf_recipes.logs import Verdict

_MOSTLY = 0.6


@dataclass(slots=True)
class Diagnosis:
    """What the pairs show."""

    suspects: list[str] = field(default_factory=list)
    """Nodes that are bad with most of the partners that do well elsewhere."""
    unreliable: list[str] = field(default_factory=list)
    """Other nodes whose runs fail to finish with several partners, test after test."""
    splits: list[list[list[str]]] = field(default_factory=list)
    """Each division of the nodes into sets that are sound within and bad between."""
    findings: list[str] = field(default_factory=list)
    domains: list[list[str]] = field(default_factory=list)
    """The sets of nodes that reach one another at NVLink's speed."""


def diagnose(runs: Iterable[Judged]) -> Diagnosis | None:
    """Fail the pairs that are slower than their peers, and explain. `None` unless some test has three pairs."""
    tests: dict[tuple[str, int], list[Judged]] = defaultdict(list)
    for one in runs:
        if len(one.run.hosts) == 2 and not one.run.label:
            tests[one.run.collective or "", one.run.ranks or 0].append(one)
    for collective, ranks in [key for key in tests if not key[0]]:  # An old log that failed early names no collective.
        if len(named := [key for key in tests if key[0] and key[1] == ranks]) == 1:
            tests[named[0]] += tests.pop((collective, ranks))
    tests = {key: test for key, test in tests.items() if len({pair_of(one) for one in test}) >= 3}
    if not tests:
        return None
    found, unfinished = Diagnosis(), Counter[Pair]()
    for (collective, ranks), test in sorted(tests.items()):
        name = (collective or "the test") + (f" on 2 x {ranks // 2} GPUs" if ranks else "")
        unfinished.update({pair_of(one) for one in test if one.run.status != "complete"})
        domains, alone = tell_links(test)
        found.domains = max(found.domains, domains, key=lambda sets: sum(map(len, sets)))
        found.suspects += alone
        found.findings += (
            f"{name}: {node} does not reach NVLink speed with any other node. Check its NVLink." for node in alone
        )
        for link in dict.fromkeys(one.link for one in test):
            _diagnose([one for one in test if one.link == link], name + f" over {link}" * bool(link), found)
    found.suspects = sorted(set(found.suspects))
    repeated = [pair for pair, count in unfinished.items() if count > 1 and not pair & set(found.suspects)]
    for node in sorted(_nodes(repeated)):
        if len(partners := _partners(node, repeated)) > 1:
            found.unreliable.append(node)
            found.findings.append(
                f"{node} did not finish when paired with {_listed(partners)}, each in more than one test."
            )
    return found


def _diagnose(alike: Sequence[Judged], name: str, found: Diagnosis) -> None:
    """The pairs of one test that one kind of link joins."""
    _compare(alike)
    for one in alike:
        hold_to_ceiling(one)
    bad = {pair_of(one) for one in alike if one.result is Verdict.FAILED or one.run.status != "complete"}
    good = {pair_of(one) for one in alike if one.result is Verdict.PASSED} - bad
    if bad:
        causes = " ".join(_explain(good, bad, found))
        found.findings.append(f"{name}: {len(bad)} of {len(good | bad)} pairs are slow or did not finish. {causes}")


def _compare(test: Sequence[Judged]) -> None:
    alike: dict[tuple[int, str | None], list[tuple[float, Judged]]] = defaultdict(list)
    for one in test:
        if one.run.status == "complete" and (row := one.run.largest):
            alike[row.size, one.gpu].append((row.busbw, one))
    for runs in alike.values():
        if len({pair_of(one) for _, one in runs}) < 2:
            continue
        top = better(busbw for busbw, _ in runs)
        for busbw, one in runs:
            one.peers = top or None
            if busbw < SLOW * top:
                one.faults.append((Verdict.FAILED, f"{busbw:g} GB/s is under {SLOW:.0%} of other pairs' {top:g}."))


def _explain(good: set[Pair], bad: set[Pair], found: Diagnosis) -> Iterable[str]:
    if not good:
        yield "No pair passed, so look for a common cause: the network, the image or the bandwidth limit."
        return
    sound = _nodes(good)
    for node in sorted(_nodes(bad) - sound):
        if len(partners := _partners(node, bad) & sound) > 1:
            found.suspects.append(node)
            bad = {pair for pair in bad if node not in pair}
            yield f"{node} is slow or fails with all {len(partners)} partners that pass with other nodes."
    if len(sets := connected(good)) > 1:
        home = {node: index for index, nodes in enumerate(sets) for node in nodes}
        across = {pair for pair in bad if pair <= sound and len({home[node] for node in pair}) == 2}
        possible = (len(sound) ** 2 - sum(len(nodes) ** 2 for nodes in sets)) // 2
        if 2 * len(across) > possible:
            found.splits += [sets] if sets not in found.splits else []
            bad = bad - across
            yield (
                f"The nodes fall into {len(sets)} sets, and all {len(across)} pairs between sets are slow or fail: "
                f"{' | '.join(', '.join(nodes) for nodes in sets)}. Look at the switches, cabling or settings that "
                "differ between the sets."
            )
    while bad:
        failing, fine = (Counter(node for pair in pairs for node in pair) for pairs in (bad, good))
        shares = {node: count / (count + fine[node]) for node, count in failing.items() if count > 2}
        if not shares or shares[node := max(sorted(shares), key=shares.__getitem__)] < _MOSTLY:
            most = ", ".join(
                f"{node} ({failing[node]})" for node in sorted(failing, key=lambda n: (-failing[n], n))[:3]
            )
            named = _listed({"+".join(sorted(pair)) for pair in bad}) if len(bad) <= 6 else f"most often with {most}"
            yield (
                f"No single node explains {len(bad)} of them: {named}. Rerun those pairs, and check the network paths "
                "between their nodes."
            )
            return
        found.suspects.append(node)
        yield f"{node} is slow or fails with {failing[node]} of {failing[node] + fine[node]} partners."
        bad, good = ({pair for pair in pairs if node not in pair} for pairs in (bad, good))


def _nodes(pairs: Iterable[Pair]) -> set[str]:
    return {node for pair in pairs for node in pair}


def _partners(node: str, pairs: Iterable[Pair]) -> set[str]:
    return _nodes(pair for pair in pairs if node in pair) - {node}


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names))
