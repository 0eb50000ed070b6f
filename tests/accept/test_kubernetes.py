"""A real API server. It has no controller or kubelet, so the test makes the pods, and a wrapper gives their logs."""

import json
import subprocess
import sys
import time

import pytest
from support import listings
from support.testbeds import kubernetes, kubernetes_bed  # noqa: F401
from support.testbeds.processes import wait_for

from perf_recipes import accept
from perf_recipes.accept import launching
from perf_recipes.accept.preview import planned_jobs
from perf_recipes.accept.probe import MARK
from perf_recipes.accept.stages import benchmarks_of
from perf_recipes.launch import Site, package_manifest

ACCEPT = (sys.executable, "-m", "perf_recipes.cli", "accept")


@pytest.fixture(scope="module")
def bed(kubernetes):  # noqa: F811
    kubernetes.install("trainjob-v2.3.0", "trainingruntime-v2.3.0", "computedomain-v0.4.0")
    nodes = [node | {"apiVersion": "v1"} for node in listings.racks(3, 2)]
    assert not kubernetes.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, nodes))).returncode
    return kubernetes


@pytest.mark.parametrize(
    ("gpu", "nodes", "cloud"),
    [("gb300", 8, None), ("h100", 3, "aws"), pytest.param("gb300", 36, None, marks=pytest.mark.sweep)],
)
def test_every_job_of_a_plan_is_accepted_and_pinned_to_its_nodes(gpu, nodes, cloud, bed):
    site = Site(cloud=cloud, rack_nodes=str(nodes // 2))
    plan = accept.make_plan(accept.find_cluster("kubernetes", site, gpu=gpu, nodes=nodes), site=site)
    jobs, texts = [job for one in benchmarks_of(plan) for job in planned_jobs(plan, one)], []
    for number, job in enumerate(jobs):
        texts.append(launching.for_kubernetes(job, plan.cluster, site, f"accept-{number}", "run")[0].text)
        assert all(f"- {node}\n" in texts[-1] for node in job.nodes)
        uses_nvlink = gpu == "gb300" and len(job.nodes) > 1 and job.benchmark.link != "network"
        assert ("kind: ComputeDomain" in texts[-1]) == uses_nvlink
    done = bed.dry_run("---\n".join([*texts, package_manifest()]))
    assert done.returncode == 0 and "unknown field" not in done.stderr, done.stderr
    assert done.stdout.count('"kind": "TrainJob"') == len(jobs)


@pytest.mark.sweep
def test_the_watcher_follows_statuses_resumes_and_cleans_up(bed, tmp_path):
    (tmp_path / "kubectl").write_text(
        f'#!/bin/bash\n[[ " $* " != *" logs "* ]] || exec cat {tmp_path}/"${{@: -1}}"\n'
        f'exec {kubernetes_bed.PROGRAMS}/kubectl "$@"'
    )
    (tmp_path / "kubectl").chmod(0o755)
    env, out = bed.env | {"PATH": f"{tmp_path}:{bed.env['PATH']}"}, tmp_path / "out"
    assert json.loads(bed.run(*ACCEPT, "plan", "kubernetes", "--json").stdout)["domains"] == [3, 2]

    def watcher():
        return subprocess.Popen([*ACCEPT, "run", "kubernetes", "--out", out], env=env, stderr=said, stdout=said)

    def trainjobs(stage):
        items = json.loads(bed.kubectl("get", "trainjobs", "-o", "json").stdout)["items"]
        return {
            item["metadata"]["name"]: item["metadata"]["uid"] for item in items if stage in item["metadata"]["name"]
        }

    def set_status(kind, name, status):
        patch = json.dumps({"status": status})
        assert not bed.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "-p", patch).returncode

    def end(name, kind, line):
        (tmp_path / name).write_text(f"2026-03-01T12:00:00.000000000Z {line}\n")
        container = {"name": "node", "image": "any", "env": [{"name": "PERF_RECIPES_JOB", "value": name}]}
        about = {"name": name, "labels": {"jobset.sigs.k8s.io/jobset-name": name}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": {"containers": [container]}}
        assert not bed.kubectl("create", "-f", "-", input=json.dumps(pod)).returncode
        set_status("pod", name, {"phase": "Succeeded" if kind == "Complete" else "Failed"})
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        condition = {"type": kind, "status": "True", "reason": "Why", "message": "So.", "lastTransitionTime": now}
        set_status("trainjob", name, {"conditions": [condition]})

    def in_flight():
        return {
            job["nodes"][0]: job["name"]
            for job in json.loads(bed.run(*ACCEPT, "status", out, "--json").stdout)["in_flight"]
        }

    with (tmp_path / "said").open("w") as said:
        first = watcher()
        try:
            wait_for(lambda: len(trainjobs("health")) == 5, (tmp_path / "said").read_text)
        finally:
            first.kill()
            first.wait()
        made, second = trainjobs("health"), watcher()
        try:
            for node, name in in_flight().items():
                assert trainjobs(name) == {name: made[name]}
                evidence = {"node": node, "machine": node, "uptime_s": 9, "software": {}, "tools": {}}
                if node == "r0-1":
                    end(name, "Failed", "RuntimeError: CUDA error: uncorrectable ECC error encountered")
                else:
                    end(name, "Complete", MARK + json.dumps(evidence))
            wait_for(lambda: len(trainjobs("gpu")) == 4, (tmp_path / "said").read_text)
            assert trainjobs("health") == {} and set(in_flight()) == {"r0-0", "r0-2", "r1-0", "r1-1"}
            assert json.loads(bed.run(*ACCEPT, "cancel", out, "--json").stdout)["cancelled"] == 4
            assert second.wait(60) == 1
        finally:
            second.kill()
    report = accept.load_report(out)
    assert (report["failed_nodes"], report["finished"]) == (["r0-1"], False)
    assert "Row remaps on r0-[0,2],r1-[0-1]: not checked: nvidia-smi is missing" in " ".join(report["reasons"])
    assert bed.kubectl("get", "trainjobs,trainingruntimes", "-o", "name").stdout == ""
