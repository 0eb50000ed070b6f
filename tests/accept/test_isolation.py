"""The search for bad nodes, in simulated clusters. `make isolation` is the long study."""

import dataclasses
import math
import random

import pytest
from support.simulated_cluster import Simulation, plan_for, study

from perf_recipes.accept.jobs import Outcome
from perf_recipes.accept.plan_file import Limits
from perf_recipes.accept.stages import benchmarks_of

WHOLE = "slow on the whole cluster"


@pytest.mark.sweep(but=["gb300", "h100"])
@pytest.mark.parametrize(("gpu", "nodes", "clusters"), [("gb300", 18, 60), ("h100", 37, 60), ("gb200", 1152, 8)])
def test_faults_are_named_and_sound_clusters_pass(gpu, nodes, clusters):
    found = study(gpu, nodes, range(clusters))
    assert (found["missed"], found["innocent"], found["failed"]) == ([], 0, 0)


@pytest.mark.parametrize("nodes", [16, 128, 1024])
def test_rounds_grow_with_the_logarithm_of_the_nodes(nodes):
    plan = plan_for("h100", nodes)
    sound, faulty = Simulation(plan), Simulation(plan, {plan.cluster.domains()[""][5]: (WHOLE, 0.3)})
    assert (sound.report()["result"], faulty.report()["failed_nodes"]) == ("PASSED", list(faulty.faults))
    assert math.log2(nodes) <= faulty.rounds - sound.rounds + 2 <= math.log2(nodes) + 7


def test_the_rest_carry_on_without_a_bad_node_in_layouts_that_keep_their_groups():
    report = Simulation(plan_for("gb300", 36), {"node07": ("slow GPU", 0.8)}).report()
    later = [job for job in report["jobs"] if job["stage"] in ("fabric", "training")]
    assert (report["failed_nodes"], report["untested_nodes"]) == (["node07"], [])
    assert {node for job in later for node in job["nodes"]} == {f"node{n:02}" for n in range(1, 37)} - {"node07"}
    whole = {job["benchmark"][:5]: len(job["nodes"]) for job in later if job["benchmark"].endswith("cluster")}
    assert whole == {"Netwo": 35, "llama": 35, "qwen3": 34}
    assert {row["stage"] for row in report["criteria"] if row["result"] != "PASSED"} == {"gpu"}


def test_a_shortfall_that_all_share_fails_the_cluster_and_blames_only_the_outlier():
    report = Simulation(plan_for("h100", 64), {"node09": ("slow host", 0.7)}, level=0.88).report()
    assert (report["result"], report["failed_nodes"]) == ("FAILED", ["node09"])
    assert "95% of Megatron-Bridge's published" in (said := " ".join(report["reasons"])) and "No single node" in said


class Scripted(Simulation):
    """`script` may give a job another outcome."""

    def outcome(self, job, rng):
        return self.script(job) or super().outcome(job, rng)


def scripted(script, plan=None, **more):
    simulation = Scripted(plan or plan_for("h100", 16), **more)
    simulation.script = script
    return simulation.report()


def test_software_that_runs_nowhere_blames_no_node_and_stops_early():
    report = scripted(lambda job: job.benchmark.stage == "gpu" and Outcome("No module named torch"))
    assert (report["result"], report["failed_nodes"], len(report["jobs"])) == ("FAILED", [], 32)
    assert len(report["untested_nodes"]) == 16 and "No module named torch" in report["reasons"][0]


def test_a_group_that_fails_while_its_halves_pass_points_to_the_links():
    report = scripted(lambda job: job.benchmark.stage == "fabric" and len(job.nodes) > 8 and Outcome("timed out"))
    assert (report["result"], report["failed_nodes"]) == ("FAILED", [])
    assert "switches and routes" in report["reasons"][0]


def first_on_node03(job, stage):
    return job.benchmark.stage == stage and "node03" in job.nodes and len(job.nodes) < 3 and not job.number


def test_a_crash_that_does_not_come_back_is_a_remark_and_wrong_values_are_not():
    report = scripted(lambda job: first_on_node03(job, "training") and Outcome("a crash"))
    assert report["result"] == "PASSED" and "passed only when repeated. First attempt: a crash" in report["remarks"][0]
    report = scripted(lambda job: first_on_node03(job, "fabric") and Outcome("wrong", is_wrong=True))
    assert report["result"] == "FAILED" and "count as a failure even once" in report["reasons"][0]


@pytest.mark.parametrize("stage", ["health", "gpu", "training"])
def test_a_node_whose_jobs_never_start_is_untested_and_no_pass(stage):
    report = scripted(
        lambda job: job.benchmark.stage == stage and "node03" in job.nodes and Outcome("no start", is_unknown=True)
    )
    assert (report["result"], report["failed_nodes"]) == ("INCOMPLETE", [])
    assert "node03" in report["untested_nodes"]


def reporting(**changed):
    def script(job):
        node = job.nodes[0]
        seen = {"machine": node, "faults": {}, "unchecked": {}, "driver": "580", "domain": f"u.{int(node[4:]) > 18}"}
        return job.benchmark.stage == "health" and Outcome(details=seen | changed.get(node, {}))

    return script


def test_nodes_must_agree_on_their_driver_and_their_rack():
    plan = plan_for("gb300", 36)
    assert scripted(reporting(), plan)["result"] == "PASSED"
    assert scripted(reporting(node05={"driver": "570"}), plan)["failed_nodes"] == ["node05"]
    assert "A rack is split" in scripted(reporting(node05={"domain": "u.9"}), plan)["reasons"][0]
    names = [node for nodes in plan.cluster.domains().values() for node in nodes]
    told = plan_for("gb300", 36, names=names, racks=plan.cluster.domains())
    assert scripted(reporting(node05={"domain": "u.9"}), told)["failed_nodes"] == ["node05"]


def test_a_speed_that_nothing_judges_is_incomplete_until_a_floor_is_agreed():
    plan = plan_for("h200", 1)
    report = Simulation(plan).report()
    names = [row["name"] for row in report["criteria"] if row["result"] != "PASSED"]
    assert report["result"] == "INCOMPLETE" and len(names) == len(plan.workloads) == 2
    agreed = dataclasses.replace(plan, limits=Limits(floors=dict.fromkeys(names, 9000)))
    assert Simulation(agreed).report()["result"] == "PASSED"


def test_a_soak_lasts_its_time_at_the_measured_pace_and_is_not_repeated():
    plan, seen = dataclasses.replace(plan_for("h100", 16), soak="2h"), []
    report = scripted(lambda job: job.benchmark.is_soak and (seen.append(job.work.args) or Outcome("a hang")), plan)
    assert [args[-2:] for args in seen] == [("-ms", str(7200 // 5))]
    assert report["result"] == "FAILED" and report["jobs"][-1]["benchmark"] == "Health after the soak"


@pytest.mark.parametrize(("gpu", "nodes"), [("h100", 3), ("gb300", 4), ("b200", 5)])
def test_a_small_cluster_with_too_few_sound_nodes_blames_no_sound_one(gpu, nodes):
    assert study(gpu, nodes, range(120))["innocent"] == 0


@pytest.mark.parametrize(("gpu", "nodes"), [("h100", 1), ("gb300", 3), ("gb300", 37), ("h100", 11), ("cpu", 4)])
def test_whatever_jobs_do_the_search_ends_and_its_verdict_has_reasons(gpu, nodes):
    plan = dataclasses.replace(plan_for(gpu, nodes), soak="1h", repeats=2, pair_rounds=2)
    benchmarks = benchmarks_of(plan)
    for seed in range(40):
        rng, odds = random.Random(seed), [0.01, 0.05, 0.2, 0.5, 0.9][seed % 5]

        def script(job, rng=rng, odds=odds):
            assert len(set(job.nodes)) == len(job.nodes) and job.benchmark.runs_on(len(job.nodes))
            mishaps = [Outcome("a crash"), Outcome("cancelled", is_unknown=True), Outcome("wrong", is_wrong=True)]
            mishaps.append(Outcome("lost", blamed={job.nodes[-1]: "it is down"}))
            return rng.random() < odds and rng.choice(mishaps)

        report = scripted(script, plan, benchmarks=benchmarks)
        assert (report["result"] == "PASSED") == (not report["reasons"])
        assert (report["result"] == "FAILED") == any(row["result"] == "FAILED" for row in report["criteria"])


def test_a_node_just_under_a_limit_that_all_are_near_fails_the_cluster_and_is_not_blamed():
    def script(job):
        if job.benchmark.name.endswith(", 8 GPUs"):
            floor = job.benchmark.criteria["tokens_per_s"].floor
            return Outcome(figures={"tokens_per_s": floor * (0.99 if job.nodes == ("node03",) else 1.01)})

    report = scripted(script)
    assert (report["result"], report["failed_nodes"]) == ("FAILED", []) and "on node03" in report["reasons"][0]


def test_a_machine_that_gets_busy_half_way_fails_no_cpu_node():
    seen = []

    def script(job):
        if job.benchmark.name == "llama3_8b, 2 nodes":
            seen.append(job)
            return Outcome(figures={"tokens_per_s": 400 if seen[1:] else 1000})

    assert scripted(script, plan_for("cpu", 4))["result"] == "PASSED"
