"""A simulated cluster for `accept`'s search. No figure here is measured: a job runs at its slowest node's pace."""

import random
from dataclasses import dataclass, field

from perf_recipes.accept import Cluster, make_plan
from perf_recipes.accept.campaign import Campaign
from perf_recipes.accept.folder import Setting
from perf_recipes.accept.jobs import Outcome
from perf_recipes.accept.stages import benchmarks_of
from perf_recipes.accept.summary import report_of
from perf_recipes.launch import Site

NOISE = 0.02
SHAPES = [("gb300", 18), ("h100", 16), ("gb200", 36), ("h100", 61), ("gb300", 144), ("h100", 512), ("gb200", 1152)]


def _is_training(job):
    return job.benchmark.stage == "training"


def _uses_network(job):
    return job.benchmark.link == "network" or (_is_training(job) and job.rack_nodes < len(job.nodes))


# For each kind: the jobs that it shows in, and the least and most of their speed that it takes. None ends the job.
KINDS = {
    "slow GPU": (lambda job: job.benchmark.stage in ("gpu", "training"), (0.15, 0.5)),
    "slow host": (_is_training, (0.15, 0.5)),
    "slow port": (lambda job: job.benchmark.link == "network", (0.25, 0.75)),
    "slow NVLink": (lambda job: job.benchmark.stage == "fabric" and job.benchmark.link == "NVLink", (0.25, 0.75)),
    "dead port": (lambda job: _uses_network(job) and len(job.nodes) > 1, None),
    "dies in training": (_is_training, None),
    "dies in large jobs": (lambda job: _is_training(job) and "GPUs" not in job.benchmark.name, None),
    "slow on the whole cluster": (lambda job: job.benchmark.name.endswith("cluster"), (0.35, 0.75)),
    "wrong values": (lambda job: job.benchmark.stage == "fabric", None),
}


@dataclass
class Simulation:
    """`faults` maps a node to its kind and its speed. `level` scales every figure, as a wrong setting would."""

    plan: object
    faults: dict = field(default_factory=dict)
    seed: int = 0
    level: float = 1.0
    benchmarks: list | None = None
    rounds: int = 0

    def sound_figure(self, job, criterion):
        """Training is at the published rate, and loses 5% over a cluster. The rest is well above its limit."""
        if not _is_training(job):
            return 1.3 * (criterion.floor or 100)
        own = next(one for one in self.benchmarks if one.name == (job.benchmark.base or job.benchmark.name))
        floor = next(iter(own.criteria.values())).floor
        return (floor / self.plan.limits.published if floor else 10_000) * (0.95 if job.benchmark.base else 1)

    def outcome(self, job, rng):
        if job.benchmark.stage == "health":
            seen = {"machine": job.nodes[0], "faults": {}, "unchecked": {}, "driver": "580.1"}
            return Outcome(details=seen | {"software": {"Driver": "580.1"}})
        shown = [fault for node, fault in self.faults.items() if node in job.nodes and KINDS[fault[0]][0](job)]
        if kind := next((kind for kind, speed in shown if speed is None), None):
            return Outcome(f"simulated: {kind}", is_wrong=kind == "wrong values")
        pace = self.level * min((speed for _, speed in shown), default=1)
        criteria = job.benchmark.criteria.items()
        figures = {key: pace * self.sound_figure(job, one) * rng.gauss(1, NOISE) for key, one in criteria}
        curves = {
            key: [(2**bits, top / (1 + 2 ** (27 - bits))) for bits in range(24, 35, 2)] for key, top in figures.items()
        }
        return Outcome(
            figures=figures, details={"step_s": 5, "curves": curves if job.benchmark.stage == "fabric" else None}
        )

    def report(self):
        self.benchmarks = self.benchmarks or benchmarks_of(self.plan)
        campaign, rng = Campaign(self.plan, self.benchmarks), random.Random(self.seed)
        rounds, outcomes = campaign.rounds(), None
        while True:
            try:
                jobs = rounds.send(outcomes)
            except StopIteration:
                found = report_of(campaign, Setting("slurm", Site()))
                return found | {"notes": ["Simulated. No figure here was measured.", *found["notes"]]}
            self.rounds += 1
            outcomes = [self.outcome(job, rng) for job in jobs]


def plan_for(gpu, nodes, **more):
    return make_plan(Cluster(gpu, nodes, 18 if gpu.startswith("gb") else 1, **more))


def random_faults(plan, count, rng):
    nodes = rng.sample([node for nodes in plan.cluster.domains().values() for node in nodes], count)
    kinds = {node: rng.choice(list(KINDS)) for node in nodes}
    return {node: (kind, KINDS[kind][1] and 1 - rng.uniform(*KINDS[kind][1])) for node, kind in kinds.items()}


def study(gpu, nodes, seeds):
    """Counts over one cluster with each seed. A seed's remainder by four is its number of faults."""
    plan = plan_for(gpu, nodes)
    benchmarks, counts = benchmarks_of(plan), dict.fromkeys(("faults", "named", "innocent", "sound", "failed"), 0)
    rounds, missed = [], []
    for seed in seeds:
        faults = random_faults(plan, seed % 4, random.Random(f"{nodes} {seed}"))
        simulation = Simulation(plan, faults, seed, benchmarks=benchmarks)
        report = simulation.report()
        named = set(report["failed_nodes"])
        counts["faults"] += len(faults)
        counts["named"] += len(named & faults.keys())
        counts["innocent"] += len(named - faults.keys())
        counts["sound"] += not faults
        counts["failed"] += not faults and report["result"] != "PASSED"
        missed += [(seed, node, faults[node]) for node in faults.keys() - named]
        rounds.append(simulation.rounds)
    return counts | {"most_rounds": max(rounds), "mean_rounds": sum(rounds) / len(rounds), "missed": missed}
