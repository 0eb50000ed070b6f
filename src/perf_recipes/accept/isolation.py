"""One benchmark over the cluster, and the search for the nodes to blame when a group fails or lags.

The search is a generator. It yields the jobs of a round and is sent their outcomes, so it knows no scheduler, and the
same outcomes always lead to the same jobs.
"""

import functools
import statistics
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from perf_recipes.accept.hostlists import compress
from perf_recipes.accept.jobs import Benchmark, Domains, Job, Nodes, Outcome

type Rounds[Result] = Generator[list[Job], list[Outcome], Result]
_NO_NODE = "No single node explains this: check the links, switches and routes between these nodes"
_FEW = 3
"""More bad groups than this, if they are most of all, have a cause that no node is to blame for."""


@dataclass(frozen=True, slots=True)
class Limit:
    """The highest of a criterion's limits for one job."""

    value: float
    source: str


@dataclass(slots=True)
class Trial:
    """A job with its outcome. One that `stands` counts for the verdict: it passed, or its failure was confirmed."""

    job: Job
    outcome: Outcome
    purpose: str
    limits: Mapping[str, Limit] = field(default_factory=dict)
    stands: bool = False

    @property
    def shortfalls(self) -> list[str]:
        """The keys of the figures that are under their limits."""
        figures = {} if self.outcome.error else self.outcome.figures
        return [key for key, limit in self.limits.items() if not figures.get(key, limit.value) >= limit.value]

    @property
    def passed(self) -> bool:
        return not (self.outcome.error or self.shortfalls)

    @property
    def reason(self) -> str:
        """Why it did not pass."""
        if self.outcome.error:
            return self.outcome.error
        key = self.shortfalls[0]
        criterion, limit, where = (
            self.job.benchmark.criteria[key],
            self.limits[key],
            self.outcome.details.get("slowest"),
        )
        figure = f"{number(self.outcome.figures[key])} {criterion.unit}" + (f" on GPU {where[key]}" if where else "")
        name = criterion.name.removeprefix(self.job.benchmark.name).lstrip(": ")
        return f"{name}{' at ' * bool(name)}{figure} is under {number(limit.value)}, {limit.source}"


@dataclass(slots=True)
class Findings:
    """What a benchmark showed.

    Attributes:
        blamed: Each bad node, with the reason.
        odd: Those of them that differ from their peers in what they report.
        problems: Failures for which no node could be blamed.
        gaps: Jobs that gave no evidence, or why there were none.
        medians: Of each figure, over the first round.
        shared: The fixed limits that most jobs missed.
        is_broken: Most jobs failed outright.
    """

    benchmark: Benchmark
    trials: list[Trial] = field(default_factory=list)
    blamed: dict[str, str] = field(default_factory=dict)
    odd: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    medians: dict[str, float] = field(default_factory=dict)
    shared: dict[str, Limit] = field(default_factory=dict)
    is_broken: bool = False
    is_finished: bool = False


@dataclass(frozen=True, slots=True)
class _Case:
    """Nodes to be tried, and the limits that their group missed. One node that `is_confirming` has failed already."""

    suspects: Nodes
    limits: Mapping[str, Limit]
    is_confirming: bool = False
    tries: int = 0


def number(value: float) -> str:
    """To three figures or more, with no exponent for what is large."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Search:
    """A failed job is repeated. If it fails again its nodes are halved, and each half is made up with sound nodes."""

    def __init__(self, findings: Findings, domains: Domains, base: Mapping[str, float], *, alone: bool) -> None:
        self._found, self._benchmark, self._base, self._alone = findings, findings.benchmark, base, alone
        self._domains = domains
        self._domain_of = {node: name for name, nodes in domains.items() for node in nodes}
        self._place = {node: place for place, node in enumerate(self._domain_of)}
        self._runs, self._lent, self._first = Counter[Nodes](), Counter[str](), list[Trial]()
        self._proven, self._suspects, self._searched = set[str](), set[str](), set[Nodes]()
        self._limits = functools.cache(self._limits_for)

    def run(self, repeats: int) -> Rounds[None]:
        """Until every node that is not blamed has passed, or a failure stands that no node explains."""
        found, groups = self._found, self._benchmark.groups(self._domains)
        if not groups:
            found.gaps.append("too few healthy nodes were left to run this benchmark")
            return
        self._first = trials = yield from self._round(groups * repeats, "first")
        self._find_what_is_shared()
        strikes: dict[Nodes, list[Trial]] = {}
        for trial in trials:
            trial.limits = self._limits(len(trial.job.nodes))
        while True:
            for trial in trials:
                trial.stands = trial.passed or found.is_broken or self._benchmark.is_soak
                if not trial.passed:
                    strikes.setdefault(trial.job.nodes, []).append(trial)
            self._proven.update(node for trial in trials if trial.passed for node in trial.job.nodes)
            bad = {trial.job.nodes: strikes[trial.job.nodes] for trial in trials if not trial.passed}
            if not bad or found.is_broken:
                break
            if not (groups := (yield from self._follow_up(bad))):
                break
            trials = yield from self._repeat(groups)
        for nodes, failures in strikes.items():
            if found.blamed.keys() & set(nodes):
                next((one for one in failures if not one.outcome.is_unknown), failures[0]).stands = True
            elif wrong := next((one for one in failures if one.outcome.is_wrong and not one.stands), None):
                self._unexplained([wrong], "The error did not recur, but wrong results count as a failure even once")

    def _round(self, groups: Sequence[Nodes], purpose: str) -> Rounds[list[Trial]]:
        jobs = []
        for nodes in groups:
            near = max(Counter(self._domain_of[node] for node in nodes).values())
            jobs.append(Job(self._benchmark, nodes, self._runs[nodes], near, self._alone))
            self._runs[nodes] += 1
        outcomes = yield jobs
        trials = [Trial(job, outcome, purpose) for job, outcome in zip(jobs, outcomes, strict=True)]
        for trial in trials:
            for node, reason in trial.outcome.blamed.items():
                self._found.blamed.setdefault(node, reason)
        self._found.trials += trials
        return trials

    def _repeat(self, groups: list[Nodes]) -> Rounds[list[Trial]]:
        """A group that passed runs again beside them, in case the peers' figures no longer hold."""
        taken = {node for group in groups for node in group} | self._found.blamed.keys()
        passed = [one.job.nodes for one in self._first if one.passed and one.limits and not taken & set(one.job.nodes)]
        trials = yield from self._round([*groups, *passed[:1]], "repeat")
        for trial in trials[: len(groups)]:
            limits = self._limits(len(trial.job.nodes))
            trial.limits = self._allowing_for(trials[-1], limits) if passed else limits
            if trial.passed and not self._meets_fixed_limits(trial):
                trial.limits = limits
        return trials[: len(groups)]

    def _figures(self, key: str, least_nodes: float = 0) -> list[float]:
        ended = (one for one in self._first if not one.outcome.error and len(one.job.nodes) >= least_nodes)
        return [one.outcome.figures[key] for one in ended]

    def _is_most(self, bad: int, judged: int) -> bool:
        each_alone = all(len(trial.job.nodes) == 1 for trial in self._first)
        return bad > judged / 2 and (bad > _FEW or (each_alone and bad == judged > 1))

    def _find_what_is_shared(self) -> None:
        found, known = self._found, [one for one in self._first if not one.outcome.is_unknown]
        failed = [one for one in known if one.outcome.error and not one.outcome.blamed]
        if self._is_most(len({one.job.nodes for one in failed}), len({one.job.nodes for one in known})):
            found.is_broken = True
            cause = f"so the cause is not a single node. First failure: {failed[0].reason}"
            found.problems.append(f"{len(failed)} of {len(known)} jobs failed, {cause}")
        for key in self._benchmark.criteria:
            if figures := self._figures(key):
                found.medians[key] = statistics.median_high(figures)
                fixed, jobs = self._fixed(key), len(self._first) / len({one.job.nodes for one in self._first})
                under = sum(figure < fixed.value for figure in figures) if fixed else 0
                if fixed and self._is_most(round(under / jobs), round(len(figures) / jobs)):
                    found.shared[key] = fixed

    def _fixed(self, key: str) -> Limit | None:
        criterion = self._benchmark.criteria[key]
        if criterion.floor:
            return Limit(criterion.floor, criterion.source)
        if criterion.scaling and key in self._base:
            source = f"{100 * criterion.scaling:g}% of the {number(self._base[key])} of {self._benchmark.base}"
            return Limit(criterion.scaling * self._base[key], source)
        return None

    def _limits_for(self, nodes: int) -> dict[str, Limit]:
        """Smaller jobs can be faster, so they are no peers of a large one."""
        found = {}
        for key, criterion in self._benchmark.criteria.items():
            limits = [fixed] if (fixed := self._fixed(key)) and key not in self._found.shared else []
            groups = {one.job.nodes for one in self._first if len(one.job.nodes) >= 0.75 * nodes}
            if criterion.peers and len(groups) > 1 and len(peers := self._figures(key, 0.75 * nodes)) > 1:
                median = statistics.median_high(peers)
                source = f"{100 * criterion.peers:g}% of its peers' median of {number(median)}"
                limits.append(Limit(criterion.peers * median, source))
            if limits:
                found[key] = max(limits, key=lambda limit: limit.value)
        return found

    def _follow_up(self, bad: dict[Nodes, list[Trial]]) -> Rounds[list[Nodes]]:
        """Search the groups that have failed twice. The result is the groups of the next round."""
        blamed, to_search, again = self._found.blamed, [], []
        for nodes, failures in bad.items():
            real = [one for one in failures if not one.outcome.is_unknown]
            if blamed.keys() & set(nodes):
                continue
            if len(failures) - len(real) > 1 or (self._benchmark.is_soak and not real):
                self._found.gaps.append(f"{compress(nodes)}: {failures[-1].reason}")
            elif self._benchmark.is_soak:
                self._unexplained(real, "The soak test is not repeated to isolate a node")
            elif len(nodes) == 1 and len(real) > 1 and all(one.outcome.error for one in real[-2:]):
                blamed[nodes[0]] = real[-1].reason
            elif nodes in self._searched and real[2:]:
                self._unexplained(
                    real, _NO_NODE if nodes[1:] else "Healthy nodes tested at the same time were no faster"
                )
            else:
                again.append(nodes)
                to_search += real[1:][-1:]
        yield from self._narrow(to_search)
        if self._benchmark.is_soak:
            return []
        hit = [nodes for nodes in bad if blamed.keys() & set(nodes)]
        again = [nodes for nodes in again if nodes not in hit and not (len(nodes) == 1 and nodes[0] in self._proven)]
        return again + self._covering({node for nodes in hit for node in nodes} - blamed.keys())

    def _unexplained(self, failures: list[Trial], advice: str) -> None:
        failures[-1].stands = True
        self._found.problems.append(f"on {compress(failures[-1].job.nodes)}, {failures[-1].reason}. {advice}")

    def _covering(self, wanting: set[str]) -> list[Nodes]:
        """Groups without the blamed nodes, in which the others of their old groups take part."""
        blamed, chosen = self._found.blamed, []
        sound = {name: [node for node in nodes if node not in blamed] for name, nodes in self._domains.items()}
        for group in self._benchmark.groups(sound) if wanting else ():
            if wanting & set(group):
                chosen.append(group)
                wanting = wanting - set(group)
        return chosen

    def _narrow(self, failures: list[Trial]) -> Rounds[None]:
        """A failure counts against its suspects only if their partners have passed."""
        self._searched.update(failure.job.nodes for failure in failures)
        cases = [case for one in failures for case in self._after_failing(_Case(one.job.nodes, one.limits))]
        any_passed = False
        while cases and (any_passed or len(cases) <= 2 * max(_FEW, len(failures))):
            self._suspects = {node for case in cases for node in case.suspects}
            made = [(case, self._made_up(case.suspects)) for case in cases]
            ready = [(case, group) for case, group in made if group and self._is_news(case, group)]
            control = self._control() if any(case.is_confirming for case, _ in ready) else []
            trials = (yield from self._round([*(group for _, group in ready), *control], "narrowing")) if ready else []
            for (case, _), trial in zip(ready, trials, strict=False):
                with_control = case.is_confirming and control
                trial.limits = self._allowing_for(trials[-1], case.limits) if with_control else case.limits
                if trial.passed and self._meets_fixed_limits(trial):
                    any_passed, trial.stands = True, len(trial.job.nodes) == 1
                    self._proven.update(trial.job.nodes)
                    self._suspects -= set(case.suspects)
            tried = {case.suspects: trial for (case, _), trial in zip(ready, trials, strict=False)}
            cases = [later for case in cases for later in self._after(case, tried.get(case.suspects))]

    def _meets_fixed_limits(self, trial: Trial) -> bool:
        """A slow control spares a node the blame. It does not lower what was agreed."""
        fixed = {key: self._fixed(key) for key in self._benchmark.criteria.keys() - self._found.shared.keys()}
        return all(trial.outcome.figures[key] >= limit.value for key, limit in fixed.items() if limit)

    def _is_news(self, case: _Case, group: Nodes) -> bool:
        """Running a failed group once more tells nothing, until the others in it have passed."""
        return group not in self._searched or self._are_trusted(set(group) - set(case.suspects))

    def _are_trusted(self, partners: set[str]) -> bool:
        return partners <= self._proven and not partners & (self._suspects | self._found.blamed.keys())

    def _after(self, case: _Case, trial: Trial | None) -> list[_Case]:
        if (trial and trial.passed) or self._found.blamed.keys() & set(case.suspects):
            return []
        if not trial or trial.outcome.is_unknown or not self._are_trusted(set(trial.job.nodes) - set(case.suspects)):
            return [replace(case, tries=case.tries + 1)] if case.tries < _FEW else []
        if case.is_confirming:
            partners = " with healthy nodes" * (len(trial.job.nodes) > 1)
            self._found.blamed[case.suspects[0]] = f"{trial.reason} (confirmed by a repeat{partners})"
            return []
        return self._after_failing(case)

    def _after_failing(self, case: _Case) -> list[_Case]:
        if len(suspects := case.suspects) == 1:
            return [_Case(suspects, case.limits, is_confirming=True)]
        unit = self._benchmark.unit if len(suspects) >= 2 * self._benchmark.unit else 1
        middle = max(len(suspects) // unit // 2, 1) * unit
        return [_Case(half, case.limits) for half in (suspects[:middle], suspects[middle:])]

    def _control(self) -> list[Nodes]:
        """Sound nodes that run with a confirmation, in case everything has slowed since the first round."""
        sound = self._spare(self._domain_of, ()) if self._benchmark.criteria else []
        group = self._made_up((sound[0],)) if sound else None
        return [group] if group and self._are_trusted(set(group)) else []

    def _allowing_for(self, control: Trial, limits: Mapping[str, Limit]) -> dict[str, Limit]:
        """To be blamed, a node must be clearly slower than the control, and not just across a limit from it."""
        control.purpose, allowed = "control", dict(limits)
        for key, limit in limits.items():
            share, figure = self._benchmark.criteria[key].peers or 1, control.outcome.figures.get(key)
            share = share if figure and figure < limit.value else (1 + share) / 2
            if figure and share * figure < limit.value:
                allowed[key] = Limit(share * figure, f"{100 * share:g}% of what healthy nodes reached at the same time")
        return allowed

    def _spare(self, among: Iterable[str], taken: Iterable[str]) -> list[str]:
        """Those that passed come first and suspects last. Among equals, those lent least: a repeat has new partners."""
        out, suspects, proven = {*taken, *self._found.blamed}, self._suspects, self._proven
        return sorted((n for n in among if n not in out), key=lambda n: (n in suspects, n not in proven, self._lent[n]))

    def _made_up(self, part: Nodes) -> Nodes | None:
        """With enough other nodes for a job, or `None` if there are too few."""
        benchmark, nodes = self._benchmark, list(part)
        counts = Counter(self._domain_of[node] for node in part)
        for domain, count in counts.items():
            lacking = -count % benchmark.block
            if len(spare := self._spare(self._domains[domain], nodes)[:lacking] if lacking else []) < lacking:
                return None
            nodes += spare
        size = next(filter(benchmark.runs_on, range(len(nodes), len(self._place) + 1)), 0)
        for domain in [*counts, *([] if benchmark.link == "NVLink" else self._domains)]:
            spare = self._spare(self._domains[domain], nodes) if len(nodes) < size else []
            nodes += spare[: min(len(spare), size - len(nodes)) // benchmark.block * benchmark.block]
        self._lent.update(nodes)
        return tuple(sorted(nodes, key=self._place.__getitem__)) if len(nodes) == size else None
