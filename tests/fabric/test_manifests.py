import itertools
import os
import re
import subprocess

import pytest
import yaml
from support.nccl_logs import SHARED, needs_shared
from support.testbeds import kubernetes, slurm  # noqa: F401

from perf_recipes.cli import main
from perf_recipes.launch.kubernetes.text import to_yaml

HOSTILE = "a 'b' \"c\" `d` $HOME | * \\ n"
SITE = ["-n", "team", "--pull-secret", "ngc", "--queue", "q", "--toleration", "nvidia.com/gpu:NoSchedule"]


@pytest.fixture
def manifest(capsys):
    def printed(*words):
        assert main(["fabric", "manifest", *map(str, words)]) == 0
        return capsys.readouterr().out

    return printed


def role(job, name):
    return job["spec"]["mpiReplicaSpecs"][name]


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


@needs_shared
def test_the_rack_guides_settings_are_all_there(manifest):
    guide = next(SHARED.glob("seeds/003*")).read_text()
    theirs = yaml.safe_load(guide[guide.index("apiVersion: kubeflow.org") : guide.index("• Results")])
    domain, ours = yaml.safe_load_all(manifest("-E", "NCCL_IB_HCA=ibp", "-E", "NCCL_DEBUG=trace"))

    def facts(job):
        launcher, worker = (role(job, name)["template"]["spec"] for name in ("Launcher", "Worker"))
        command, container = " ".join(launcher["containers"][0]["command"]), worker["containers"][0]
        return {
            "shape": (job["spec"]["slotsPerWorker"], role(job, "Worker")["replicas"]),
            "clean": job["spec"]["runPolicy"]["cleanPodPolicy"],
            "command": re.sub(r" -x \S+", "", command),
            # The guide's UCX values never reach its ranks. test_mpi.py runs ours.
            "passed": set(re.findall(r"-x ((?!UCX)\S+)", command)),
            "pod": (worker["runtimeClassName"], worker["volumes"], worker["resourceClaims"][0]["name"]),
            "container": [container[key] for key in ("image", "securityContext", "volumeMounts")],
            "resources": str(container["resources"]).replace("'", ""),
        }

    assert facts(ours) == facts(theirs)
    (claim,) = role(ours, "Worker")["template"]["spec"]["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == domain["spec"]["channel"]["resourceClaimTemplate"]["name"]


@pytest.mark.parametrize(
    ("words", "ranks", "affinity"),
    [(["--nodes", 9], 36, "required"), (["--nodes", 36], 144, "preferred"), (["-g", "h100", "--nodes", 2], 16, None)],
)
def test_any_size(manifest, words, ranks, affinity):
    *domains, job = yaml.safe_load_all(manifest(*words))
    command, worker = role(job, "Launcher")["template"]["spec"]["containers"][0]["command"], role(job, "Worker")
    assert int(command[command.index("-np") + 1]) == worker["replicas"] * job["spec"]["slotsPerWorker"] == ranks
    rules = worker["template"]["spec"].get("affinity", {}).get("podAffinity", {})
    assert [rule.partition("During")[0] for rule in rules] == [affinity] * len(domains)
    assert len(domains) == bool(affinity)


def test_a_real_api_server_accepts_them(manifest, kubernetes):  # noqa: F811
    assert kubernetes.kubectl("create", "namespace", "team").returncode == 0
    busy = ["--nodes", 36, "--collective", "alltoall", "--collective", "sendrecv", "-E", "A=n", "-t", "1h", *SITE]
    jobs = [manifest(), manifest(*busy, "--name", "b"), manifest("-g", "h100", "--node", "a1", "--mount", "/a:/b")]
    texts = [*jobs, manifest("imex"), manifest("imex", "--node", "a1", "--name", "c", *SITE)]
    # The server checks a pod's fields against one another only in a Pod.
    for text, name in itertools.product(jobs, ("Launcher", "Worker")):
        spec = role([*yaml.safe_load_all(text)][-1], name)["template"]["spec"] | {"runtimeClassName": None}
        texts.append(to_yaml([{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}]))
    for crds in (("computedomain-v25.8.0", "mpijob-v0.6.0"), ("computedomain-v0.4.0", "mpijob-v0.8.0")):
        kubernetes.install(*crds)
        done = kubernetes.dry_run("---\n".join(texts))
        assert done.returncode == 0, done.stderr
    assert "unknown field" in kubernetes.dry_run(jobs[0].replace("slotsPerWorker", "slots")).stderr


def test_a_failing_fabric_is_not_tried_again(manifest):
    *_, job = yaml.safe_load_all(manifest())
    assert job["spec"]["runPolicy"]["backoffLimit"] == 0
    assert {role(job, name)["restartPolicy"] for name in ("Launcher", "Worker")} == {"Never"}


def test_the_launcher_waits_until_every_worker_has_a_name(manifest, tmp_path):
    *_, job = yaml.safe_load_all(manifest("--nodes", 3, "--name", "j"))
    command = role(job, "Launcher")["template"]["spec"]["initContainers"][0]["command"]
    program(tmp_path, "sleep", "touch slept")
    env = program(tmp_path, "getent", "echo $2 >> asked; [[ $2 != *-1.j || -e slept ]]")
    subprocess.run([word.replace("$$", "$") for word in command], env=env, cwd=tmp_path, check=True)
    assert (tmp_path / "asked").read_text().split() == [f"j-worker-{index}.j" for index in (0, 1, 1, 2)]


def test_the_image_is_imported_once_for_all_pairs_and_jobs(manifest, tmp_path):
    program(tmp_path, "scontrol", "seq -f n%g 4")
    saving = 'for word; do case $word in --container-save=*) echo a > "${word#*=}";; esac; done'
    env = program(tmp_path, "srun", f'printf "%s\\n" "$@" | grep container-image >> images; {saving}')
    env |= {"SLURM_JOB_NAME": "j", "SLURM_JOB_ID": "1"}
    for _ in range(2):
        subprocess.run(["bash", "-c", manifest("slurm", "--pairs", "--nodes", 4)], env=env, cwd=tmp_path, check=True)
    first, *others = (tmp_path / "images").read_text().splitlines()
    (file,) = tmp_path.glob(".perf-recipes/*-aarch64.sqsh")
    assert (first.startswith("--container-image=ghcr.io#"), others) == (True, [f"--container-image={file}"] * 12)


def test_values_reach_mpirun_as_typed(manifest, tmp_path):
    *_, job = yaml.safe_load_all(manifest("--collective", "alltoall", "--collective", "reduce", "-E", f"A={HOSTILE}"))
    command = role(job, "Launcher")["template"]["spec"]["containers"][0]["command"]
    env = program(tmp_path, "mpirun", 'printf "%s\\n" "$@"')
    assert subprocess.check_output(command, env=env, text=True).splitlines().count(f"A={HOSTILE}") == 2


@pytest.mark.parametrize("count", [3, 4, 7])
def test_the_pairs_script_runs_each_pair_once_and_goes_on_after_a_failure(manifest, tmp_path, count):
    program(tmp_path, "scontrol", f"seq -f n%g {count}")
    env = program(tmp_path, "srun", 'echo "$A"; echo "$@"; [[ $* != *n2* ]]')
    env |= {"SLURM_JOB_NAME": "j", "SLURM_JOB_ID": "1"}
    script = manifest("slurm", "--pairs", "--nodes", count, "-E", f"A={HOSTILE}")
    assert subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path, capture_output=True).returncode == 1
    logs = [path.read_text().splitlines() for path in (tmp_path / "j-1").iterdir()]
    pairs = [tuple(sorted(re.search(r"--ntasks=8 --nodelist=(\S+)", words)[1].split(","))) for _, words in logs]
    assert sorted(pairs) == list(itertools.combinations([f"n{index + 1}" for index in range(count)], 2))
    assert {value for value, _ in logs} == {HOSTILE}


def test_real_slurm_starts_a_task_for_each_gpu(manifest, slurm):  # noqa: F811
    program(slurm.folder, "all_reduce_perf", 'echo "$SLURMD_NODENAME $*"')
    words = ["--nodes", 2, "--no-container", "--segment", 0, "--srun", "mpi=none", "--tests-dir", slurm.folder]
    done = slurm.run("sbatch", "--parsable", f"--chdir={slurm.folder}", input=manifest("slurm", *words))
    assert done.returncode == 0, done.stderr
    number = done.stdout.strip()
    assert slurm.finished(number)["JobState"] == "COMPLETED"
    lines = sorted((slurm.folder / f"nccl-tests-gb200-{number}.log").read_text().splitlines())
    assert lines == [f"n{node} -b 2G -e 32G -f 2 -t 1 -g 1 -c 1 -n 100" for node in "11112222"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nodes", "0"], "above 0"),
        (["--min-bytes", "64G"], "--max-bytes"),
        (["--pairs"], "does not apply to"),
        (["slurm", "--queue", "q"], "does not apply to"),
        (["--name", "x" * 60], "shorter --name"),
        (["slurm", "-E", "a b=1"], "environment variable name"),
        (["--node", "a1"], "needs 18"),
        (["-E", "UCX_TLS=self,sm,cuda_copy"], "no transport between nodes"),
    ],
)
def test_bad_input(capsys, words, message):
    assert main(["fabric", "manifest", *words]) == 2
    assert message in capsys.readouterr().err
