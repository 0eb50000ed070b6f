"""A plan's benchmarks in order, each on the nodes that are still sound."""

from collections import Counter

from perf_recipes.accept import stages
from perf_recipes.accept.isolation import Findings, Rounds, Search
from perf_recipes.accept.jobs import Benchmark
from perf_recipes.accept.plan_file import AcceptancePlan


class Campaign:
    """All that is known so far.

    Attributes:
        domains: Every node, by NVLink domain.
        failed: Each blamed node, with the benchmark and the reason.
        absent: Nodes on which no job could start, with the reason.
    """

    def __init__(self, plan: AcceptancePlan, benchmarks: list[Benchmark] | None = None) -> None:
        self.plan, self.domains = plan, plan.cluster.domains()
        self.findings = [Findings(one) for one in benchmarks or stages.benchmarks_of(plan)]
        self.failed, self.absent = dict[str, str](), dict[str, str]()
        self._shares_machines = False

    def rounds(self) -> Rounds[None]:
        """Yields the jobs of each round, and is sent their outcomes."""
        for found in self.findings:
            benchmark, out = found.benchmark, self.failed.keys() | self.absent.keys()
            sound = {name: [node for node in nodes if node not in out] for name, nodes in self.domains.items()}
            base = next((one for one in self.findings if one.benchmark.name == benchmark.base), None)
            if stop := self._what_stops(found, base):
                found.gaps.append(f"not run, because {stop} failed")
            else:
                if benchmark.is_soak and base:
                    found.benchmark = self._timed(benchmark, base)
                alone = self._shares_machines and benchmark.stage != "health"
                search = Search(found, sound, base.medians if base else {}, alone=alone)
                yield from search.run(self.plan.repeats if benchmark.is_repeated else 1)
            if found is self.findings[0]:
                self._compare_nodes(found)
            self.failed |= {node: f"{benchmark.name}: {reason}" for node, reason in found.blamed.items()}
            found.is_finished = True

    def _what_stops(self, found: Findings, base: Findings | None) -> str | None:
        """Software that runs on no node would only fail again, on more of them."""
        needed = self.findings[:2] + ([base] if base else [])  # health and load
        return next((one.benchmark.name for one in needed if one is not found and one.is_broken), None)

    def _timed(self, soak: Benchmark, base: Findings) -> Benchmark:
        steps = [one.outcome.details["step_s"] for one in base.trials if one.stands and not one.outcome.error]
        earlier = [one.benchmark for one in self.findings if not one.benchmark.is_soak]
        return stages.timed_soak(self.plan, soak, earlier, min(steps)) if steps else soak

    def _compare_nodes(self, health: Findings) -> None:
        """What no node's own evidence shows: drivers that differ, racks that are split, and shared machines."""
        seen = {one.job.nodes[0]: one.outcome.details for one in health.trials if "machine" in one.outcome.details}
        last = {one.job.nodes[0]: one.outcome for one in health.trials}
        self.absent = {node: outcome.error or "" for node, outcome in last.items() if outcome.is_unknown}
        self._shares_machines = len({details["machine"] for details in seen.values()}) < len(seen)
        if "driver" not in self.plan.waive:
            drivers = {node: details["driver"] for node, details in seen.items() if details.get("driver")}
            _blame_the_odd(health, drivers, "driver")
        reported = {node: details["domain"] for node, details in seen.items() if details.get("domain")}
        if self.plan.cluster.racks:
            for nodes in self.domains.values():
                _blame_the_odd(health, {node: reported[node] for node in nodes if node in reported}, "NVLink domain")
        elif reported:
            self._regroup(health, reported)

    def _regroup(self, health: Findings, reported: dict[str, str]) -> None:
        """The scheduler knew no racks, so the GPUs' word decides. A node that gave none stays with its neighbour."""
        names = {domain: f"rack {at + 1}" for at, domain in enumerate(dict.fromkeys(reported.values()))}
        if len(names) > len(self.domains):
            health.problems.append(
                f"the nodes are in {len(names)} NVLink domains, but the plan has {len(self.domains)}. A rack is "
                "split, or cluster.rack_nodes is too high"
            )
        nodes, self.domains, rack = [node for nodes in self.domains.values() for node in nodes], {}, "rack 1"
        for node in nodes:
            self.domains.setdefault(rack := names.get(reported.get(node, ""), rack), []).append(node)


def _blame_the_odd(health: Findings, values: dict[str, str], what: str) -> None:
    counts = Counter(values.values()).most_common()
    if counts[1:] and counts[0][1] == counts[1][1]:
        health.problems.append(f"nodes differ in their {what}: {' and '.join(value for value, _ in counts[:4])}")
        return
    for node, value in values.items():
        if value != counts[0][0]:
            health.odd.add(node)
            health.blamed.setdefault(node, f"its {what} is {value}, but most nodes have {counts[0][0]}")
