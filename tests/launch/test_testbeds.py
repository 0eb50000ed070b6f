"""Generated jobs on a real Slurm and a real kube-apiserver. They are in one file so that each bed starts once."""

import copy
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
from comparison.sets import DOCUMENTED
from support import training_logs
from support.commands import metrics
from support.launches import LOCAL, by_kind, pod_template, script_and_variables, written
from support.testbeds import kubernetes, kubernetes_bed, slurm  # noqa: F401
from support.testbeds.kubernetes_bed import objects
from support.testbeds.processes import wait_for

from perf_recipes import Site
from perf_recipes.cli import main
from perf_recipes.launch.clouds import CLOUDS
from perf_recipes.launch.kubernetes.lint import manifest_problems
from perf_recipes.launch.kubernetes.text import to_yaml
from perf_recipes.plan import tuning_job

# ruff: noqa: F811  (fixtures are imported by name)

LAUNCH = (sys.executable, "-m", "perf_recipes.cli", "launch")
PROXY = f"{LOCAL} --nproc 2 -ms 6 -sl 16 -gb 4 -mb 1 mixed_precision.bf16=false"
AWKWARD = "a 'run' $$ ${local_rank} $(x) \"*|#\\"
RACK = "llama3_8b_pretrain_8gpu_gb300_bf16"
EVERY_SETTING = """-n default --name all --time 90m --mount runs:/runs --mount /raid:/data:ro --out /runs/a
    --secret HF_TOKEN=hub:token --secret GIT_TOKEN=git:token --clone https://git.example/a.git --branch mine
    --pull-secret ngc --queue high --node-selector pool=gpu --node a --node b --toleration nvidia.com/gpu:NoSchedule
    --toleration team=x --request memory=500Gi --limit memory=800Gi --limit rdma/ib=4 --save_interval 10"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The steps of a proxy that the script of a WorkloadRun trained, as the only pod of its job."""
    folder = tmp_path_factory.mktemp("pod")
    script, env = script_and_variables(by_kind(written(f"workloadrun {PROXY} --out", folder / AWKWARD)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    trainer = {"NNODES": 1, "NPROC_PER_NODE": 2, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env |= {f"PET_{name}": str(value) for name, value in trainer.items()}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": str(folder)}
    env |= {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["bash", "-c", script], env=os.environ | env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return metrics(folder / AWKWARD), done.stdout


@pytest.mark.sweep
def test_the_script_of_a_workloadrun_trains_a_proxy(unbroken):
    steps, log = unbroken
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5, 6]
    assert "using world size: 2" in log
    assert "throughput per GPU (TFLOP/s/GPU)" in log


def submitted(slurm, folder, line, *more, env=None):
    done = slurm.run(*LAUNCH, "slurm", *line.split(), *more, "--no-container", "--submit", cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()[-1]


@pytest.mark.sweep
def test_a_signalled_job_saves_requeues_and_ends_as_an_unbroken_run(slurm, unbroken, tmp_path):
    job = submitted(slurm, tmp_path, f"{PROXY} -gn 1 --name proxy -p batch", env={"TMPDIR": str(tmp_path)})
    log, out = tmp_path / f"proxy-{job}.log", tmp_path / "runs" / f"proxy-{job}"
    wait_for(lambda: log.exists() and " parameters; " in log.read_text(), log.read_text)
    assert slurm.run("scancel", "--batch", "--signal=USR1", job).returncode == 0  # as --signal=B:USR1 sends it
    state = slurm.finished(job)
    assert [state[key] for key in ("JobState", "ExitCode", "Restarts")] == ["COMPLETED", "0:0", "1"], log.read_text()
    assert state["NodeList"] == "n[1-2]"
    assert "stopped by SIGUSR1" in log.read_text()
    assert "Loading checkpoint" in log.read_text()
    assert [(step["step"], step["loss"]) for step in metrics(out)] == [(s["step"], s["loss"]) for s in unbroken[0]]
    assert not list(tmp_path.glob(".status*"))


def test_the_status_of_the_first_node_to_fail_is_the_jobs_and_typed_text_survives_sbatch(slurm, recorder):
    failing = recorder.folder / "failing"
    failing.write_text(
        f"""#!/bin/bash
        [ "$1" = -m ] || exit 0
        [ "$SLURM_NODEID" = 1 ] || exec sleep 200
        {recorder.python} "$@"; exit 2"""
    )
    failing.chmod(0o755)
    text = f"{AWKWARD}\r\n#SBATCH --nodes=9\n"
    typed = ("--python", failing, f"--sbatch=comment={AWKWARD}", f"--env=TYPED={text}", "--name", "a name")
    job = submitted(slurm, recorder.folder, f"{LOCAL} --nproc 2 -gn 1", *typed, env=recorder.env)
    state = slurm.finished(job, seconds=100)
    assert [state[key] for key in ("JobState", "ExitCode", "Restarts")] == ["FAILED", "2:0", "0"]
    assert slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%j,%k").stdout == f"a name,{AWKWARD}\n"
    seen = recorder.variables
    assert [seen[name] for name in ("TYPED", "PET_NODE_RANK", "PET_MASTER_ADDR")] == [text, "1", "127.0.0.1"]


def test_a_cancelled_job_that_saves_is_not_requeued(slurm, tmp_path):
    saving = tmp_path / "saving"
    saving.write_text(
        """#!/bin/bash
        [ "$1" = -m ] || exit 0
        trap 'touch saved; exit 75' TERM
        touch started; sleep 200 & wait"""
    )
    saving.chmod(0o755)
    job = submitted(slurm, tmp_path, LOCAL, "--python", saving, env={"TMPDIR": str(tmp_path)})
    wait_for((tmp_path / "started").exists, "the job to start")
    slurm.run("scancel", job)
    state = slurm.finished(job, seconds=100)
    assert (state["JobState"], state["Restarts"], (tmp_path / "saved").exists()) == ("CANCELLED", "0", True)


def test_a_refusal_by_sbatch_is_passed_on_with_a_remedy(slurm, tmp_path):
    done = slurm.run(*LAUNCH, "slurm", RACK, "--no-container", "-p", "absent", "--submit", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "invalid partition" in done.stderr
    done = slurm.run(*LAUNCH, "slurm", RACK, "--no-container", "--gres=fpga:1", "--submit", cwd=tmp_path)
    assert (done.returncode, "use --no-gres" in done.stderr) == (1, True), done.stderr
    assert (
        slurm.run("sbatch", "--test-only", input=written(f"slurm {RACK} --segment 0 -a any -p batch")).returncode == 0
    )


def test_submitting_a_container_job_warns_where_there_is_no_pyxis(slurm, tmp_path):
    done = slurm.run(*LAUNCH, "slurm", RACK, "--segment=0", "--sbatch=hold", "--submit", cwd=tmp_path)
    assert (done.returncode, "Submitted batch job" in done.stdout, "resubmit with --no-container" in done.stdout) == (
        0,
        1,
        1,
    )


def test_a_segment_is_asked_only_of_a_slurm_that_has_them(slurm, tmp_path):
    version = tuple(map(int, re.findall(r"\d+", slurm.run("sbatch", "--version").stdout)[:2]))
    script = slurm.run(*LAUNCH, "slurm", RACK, cwd=tmp_path).stdout
    assert ("--segment" in script) == (version >= (24, 5))
    assert slurm.run("sbatch", "--test-only", input=script).returncode == 0 or version >= (24, 5)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """As in a stock image: torch and the like, but no pip, and none of what is staged."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    own = Path(sysconfig.get_path("purelib"))
    absent = re.compile("perf_recipes|megatron|hydra|omegaconf|antlr4|xopen|nvml|_ml_py|backports|emerging|absl|^pip")
    for path in own.iterdir():
        if not absent.search(path.name):
            (folder / own.relative_to(sys.prefix) / path.name).symlink_to(path)
    for module in ("perf_recipes", "megatron", "hydra", "pip"):
        assert subprocess.run([folder / "bin/python", "-I", "-c", f"import {module}"], capture_output=True).returncode
    return folder / "bin/python"


def test_a_job_is_staged_followed_left_found_again_and_reported(slurm, bare_python, tmp_path):
    (tmp_path / "text.txt").write_text("The nodes have no route out. " * 500)
    line = f"{PROXY} -gn 1 --name proxy --log_dir logs/100% --data text --dataset_paths text.txt --no-container"
    command = [*slurm.prefix, *LAUNCH, "slurm", *line.split(), "--python", bare_python, "--submit", "--wait"]
    env = slurm.env | {"TMPDIR": str(tmp_path / "not-on-the-nodes"), "PYTHONPATH": ""}
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as waiting:
        said = "".join(iter(lambda: "" if "RUNNING" in (line := waiting.stdout.readline()) else line, ""))
        waiting.send_signal(signal.SIGINT)
        said += waiting.stdout.read()
    assert (waiting.returncode, "warning" in said) == (130, False), said
    again = re.search("Follow it with `perf-recipes (wait .*?)`", said)[1]
    done = slurm.run(*LAUNCH[:-1], *again.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    log, _, report = done.stdout.partition("ended as COMPLETED")
    assert ("iteration        6/       6" in log, "PASSED" in report) == (True, True), done.stdout
    number = re.search(r"batch job (\d+)", said)[1]
    assert len(metrics(tmp_path / "logs/100%" / f"proxy-{number}")) == 6
    assert slurm.job(number)["NodeList"] == "n[1-2]"


def test_a_cluster_job_on_a_node_with_no_gpu_fails_at_once_and_names_it(slurm, tmp_path):
    done = slurm.run(*LAUNCH, "slurm", RACK, "--no-container", "--submit", "--wait", cwd=tmp_path)
    log, _, report = done.stdout.partition("ended as FAILED")
    assert (done.returncode, "parameters" in log) == (1, False)
    assert re.search(r"FAILED.*On node n[12] the job sees no GPU", " ".join(report.split())), done.stdout


def test_ranks_started_by_hand_on_several_nodes_do_not_take_the_cpu(slurm, tmp_path):
    script = Path(__file__).parents[2] / "scripts/performance/run_script.py"
    small = f"{RACK} -ng 2 -gn 1 --num_layers 1 --hidden_size 256 --vocab_size 512 -sl 32 -ms 1".split()
    done = slurm.run("srun", "-N2", "-n2", sys.executable, script, *small, cwd=tmp_path)
    assert done.returncode == 2
    assert {*re.findall(r"On node (n\d): The NVIDIA backend needs a CUDA GPU", done.stderr)} == {"n1", "n2"}


@pytest.fixture(scope="module")
def cluster(kubernetes):
    kubernetes.install(*(name for name in kubernetes_bed.NEWEST if not name.startswith("mpijob")))
    return kubernetes


def accepted(bed, texts):
    done = bed.dry_run("---\n".join(texts))
    assert done.returncode == 0, done.stderr
    assert "unknown field" not in done.stderr
    return objects(done.stdout)


def as_a_pod(text):
    """The server checks a pod's contents only in a real Pod."""
    template = pod_template(by_kind(text))
    return to_yaml([{"apiVersion": "v1", "kind": "Pod", **template, "metadata": {**template["metadata"], "name": "a"}}])


@pytest.fixture(scope="module")
def trainjobs():
    extras = "--label kueue.x-k8s.io/queue-name=q --annotation note=n --restarts 2 --save-time 5m"
    return [*(written(f"trainjob {name}") for name in DOCUMENTED), written(f"trainjob {RACK} {EVERY_SETTING} {extras}")]


def test_the_server_accepts_the_pods_of_every_named_recipe(kubernetes, trainjobs):
    assert len(set(DOCUMENTED)) == 31
    assert len(accepted(kubernetes, map(as_a_pod, trainjobs))) == 32


def test_the_server_accepts_the_manifests_of_every_named_recipe(cluster, trainjobs):
    runs = [written(f"workloadrun {name}") for name in DOCUMENTED]
    runs.append(written(f"workloadrun {RACK} {EVERY_SETTING} --threshold 'goodputRatio=value >= 0.9'"))
    older = [text.replace("nvcre.nvidia.com", "cre.nvidia.com") for text in runs]
    assert older[0] == written(f"workloadrun {DOCUMENTED[0]} --api-group cre.nvidia.com")
    kinds = [item["kind"] for item in accepted(cluster, [*runs, *older, *trainjobs])]
    assert [kinds.count(kind) for kind in ("WorkloadRun", "TrainJob", "TrainingRuntime")] == [64, 32, 32]
    assert kinds.count("ComputeDomain") == 18  # on racks, and on more than one node
    assert cluster.dry_run(runs[0].replace("gpusPerNode", "gpusPerHost")).returncode == 1


def test_the_server_accepts_the_manifests_of_a_tuning(cluster):
    site = Site(mounts=["runs:/runs"], nodes=["a", "b"])
    run, job = (tuning_job(kind, [RACK, "--out", "/runs/a"], 8, site).text for kind in ("workloadrun", "trainjob"))
    assert {"WorkloadRun", "TrainJob", "Pod"} <= {item["kind"] for item in accepted(cluster, [run, job, as_a_pod(job)])}


def test_the_server_reads_typed_text_as_it_was_typed(cluster, recorder):
    values = ["n", "y", "On", "~", "", "1e5", "010", "0x1F", "1:30", "2026-01-01", "=", "<<", " a\n\nb \n", "a\n---\nb"]
    values += [AWKWARD, "$(HOME)$$", "\x01\x7f\x85\u2028\ufeff\r\né😀"]
    env = {f"V{index}": value for index, value in enumerate(values)}
    typed = [*(f"--env={name}={value}" for name, value in env.items()), f"--wandb_exp_name={''.join(values)}"]
    for launcher in ("workloadrun", "trainjob"):
        text = written(f"{launcher} {LOCAL} --python", recorder.python, *typed)
        assert recorder.run(*script_and_variables(by_kind(accepted(cluster, [text])))).returncode == 0
        assert env.items() <= recorder.variables.items()
        assert typed[-1] in recorder.words


def test_our_checks_catch_what_the_server_lets_through(cluster):
    run, job = by_kind(written(f"workloadrun {RACK}")), by_kind(written(f"trainjob {RACK}"))
    mistakes = {
        "no metric": (run, lambda k: k["WorkloadRun"]["spec"].update(thresholds={"avgTflops": "value > 1"})),
        "not a comparison": (run, lambda k: k["WorkloadRun"]["spec"].update(thresholds={"goodputRatio": "value => 1"})),
        "no ComputeDomain": (job, lambda k: k.pop("ComputeDomain")),
        "not among": (job, lambda k: pod_template(k)["spec"].pop("resourceClaims")),
        "No container uses": (job, lambda k: pod_template(k)["spec"]["containers"][0]["resources"].pop("claims")),
        "at most 63": (job, lambda k: pod_template(k)["metadata"]["labels"].update(team="a" * 64)),
        "does not have": (job, lambda k: pod_template(k)["spec"]["volumes"].pop()),
        "the limit for this": (job, lambda k: k["TrainJob"]["metadata"].update(name="a" * 55)),
    }
    texts = []
    for words, (sound, spoil) in mistakes.items():
        spoil(kinds := copy.deepcopy(sound))
        (problem,) = manifest_problems(list(kinds.values()))
        assert words in problem
        texts.append(to_yaml(kinds.values()))
    accepted(cluster, texts)


def test_submit_creates_the_job_with_its_package_or_nothing(cluster):
    cluster.kubectl("create", "namespace", "team")
    line = ("trainjob", RACK, "-n", "team", "--name", "first", "--submit")
    assert (done := cluster.run(*LAUNCH, *line)).returncode == 0, done.stderr
    kinds = "trainjobs,trainingruntimes,computedomains,configmaps"
    found = objects(cluster.kubectl("get", kinds, "-n", "team", "-o", "json").stdout)
    maps = {item["metadata"]["name"] for item in found if item["kind"] == "ConfigMap"}
    volumes = pod_template(by_kind(found))["spec"]["volumes"]
    assert maps == {volume["configMap"]["name"] for volume in volumes if "configMap" in volume}
    assert len(found) == 5

    cluster.kubectl("delete", "configmap", "first", "-n", "team")
    again = cluster.run(*LAUNCH, *line)
    assert again.returncode == 1
    assert "Choose another --name" in again.stderr
    assert cluster.kubectl("get", "configmap", "first", "-n", "team").returncode == 1


@pytest.mark.sweep(but=["aws"])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_the_server_accepts_each_clouds_manifests_and_pods(cluster, cloud, capsys):
    cluster.install("mpijob-v0.8.0")
    texts = []
    for gpu in ("h100", "b200", "gb200", "gb300"):
        line = f"-mr llama3_8b -g {gpu} -ng 160 --cloud {cloud} --mount configmap/topology:/etc/nccl"
        run = written(f"workloadrun {line} --runtime-class nvidia")
        job = written(f"trainjob {line} --queue q --topology racks")
        assert main(["fabric", "manifest", "-g", gpu, "--nodes", "20", "--cloud", cloud, "--runtime-class", ""]) == 0
        worker = by_kind(sweep := capsys.readouterr().out)["MPIJob"]["spec"]["mpiReplicaSpecs"]["Worker"]["template"]
        pod = {"apiVersion": "v1", "kind": "Pod", **worker, "metadata": {**worker["metadata"], "name": "a"}}
        (patch,) = by_kind(run)["WorkloadRun"]["spec"]["overrides"][0]["dependencies"]
        texts += [run, run.replace("nvcre.", "cre."), job, as_a_pod(job), sweep, to_yaml([pod, patch])]
    assert len(accepted(cluster, texts)) >= 40


@pytest.mark.sweep(but=["workloadrun"])
@pytest.mark.parametrize(("launcher", "ending", "status"), [("trainjob", "Complete", 0), ("workloadrun", "Failed", 1)])
def test_waiting_keeps_the_logs_of_pods_that_are_then_deleted(cluster, tmp_path, launcher, ending, status):
    """The bed has no controller or kubelet, so this test makes the pods, and a wrapper of kubectl gives their logs."""
    log = training_logs.Log(batch=128, world=8).start(setup=1).steps(1, 50, 3.0, tflops=2249).write(tmp_path, "plain")
    lines = [f"2026-03-01T12:00:00.{n:09}Z {line}\n" for n, line in enumerate(log.read_text().splitlines())]
    (tmp_path / "served").write_text("".join(lines[:20]))
    (tmp_path / "kubectl").write_text(
        f'#!/bin/bash\n[[ " $* " != *" logs "* ]] || exec cat {tmp_path}/served\n'
        f'exec {kubernetes_bed.PROGRAMS}/kubectl "$@"'
    )
    (tmp_path / "kubectl").chmod(0o755)
    name, env = f"awaited-{launcher}", cluster.env | {"PATH": f"{tmp_path}:{cluster.env['PATH']}"}
    command = [*LAUNCH, launcher, RACK, "--name", name, "--submit", "--wait"]

    def set_status(kind, status):
        patch = json.dumps({"status": status})
        assert not cluster.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "-p", patch).returncode

    def kept():
        return "".join(path.read_text() for path in tmp_path.glob("runs/*.job/logs/*/*.log"))

    with (
        (tmp_path / "said").open("w") as said,
        subprocess.Popen(command, env=env, cwd=tmp_path, stdout=said, stderr=said) as waiting,
    ):
        try:
            wait_for(lambda: "no pods yet" in (tmp_path / "said").read_text(), (tmp_path / "said").read_text)
            (pod,) = by_kind(as_a_pod(written(f"trainjob {RACK} --name {name}"))).values()
            pod["metadata"] = {"name": name, "labels": {"jobset.sigs.k8s.io/jobset-name": "any"}}
            assert cluster.kubectl("create", "-f", "-", input=json.dumps(pod)).returncode == 0
            set_status("pod", {"phase": "Running"})
            wait_for(lambda: kept() == "".join(lines[:20]), kept)
            (tmp_path / "served").write_text("".join(lines[10:]))  # The stream broke, and the log was rotated.
            wait_for(lambda: kept() == "".join(lines), kept)
            cluster.kubectl("delete", "pod", name, "--force")
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            condition = {"type": ending, "status": "True", "reason": "Why", "message": "So.", "lastTransitionTime": now}
            kind = {"trainjob": "trainjob", "workloadrun": "workloadruns.nvcre.nvidia.com"}[launcher]
            set_status(kind, {"conditions": [condition]})
            waiting.wait(60)
        finally:
            waiting.kill()
    said = (tmp_path / "said").read_text()
    assert (waiting.returncode, f"ended as {ending}: So." in said, "PASSED" in said) == (status, True, True), said
    assert ("FAILED: the log passes, but" in said) == bool(status)


def test_trainjobs_fit_the_older_trainer_and_driver_too(cluster, trainjobs):
    """Last, since it replaces the CRDs."""
    cluster.install("trainjob-v2.1.0", "trainingruntime-v2.1.0", "computedomain-v25.8.0")
    only_older = trainjobs[-1].replace("  runtimeRef:", "  annotations: {a: b}\n  runtimeRef:")
    wait_for(lambda: cluster.dry_run(only_older).returncode == 0, "the older schema", seconds=30)
    accepted(cluster, trainjobs)
