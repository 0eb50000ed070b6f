"""The job that `tune` writes for each launcher."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.launches import LOCAL, by_kind, script_and_variables

from perf_recipes import Site, load_config, load_recipe
from perf_recipes.cli import main
from perf_recipes.config.racks import Racks
from perf_recipes.plan import tuning_job
from perf_recipes.plan.trials.job import Terms
from perf_recipes.plan.trials.record import tuning_in_logs
from perf_recipes.resolve import resolve

RACK = "llama3_8b_pretrain_8gpu_gb300_bf16"
PODS = "--mount runs:/runs --out /runs/a"


def written(capsys, line):
    assert main(["tune", *shlex.split(line), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["text"]


def driver_words(script):
    return shlex.split(
        script.partition("-m perf_recipes.cli.tune_node")[2].partition("END_OF_NODE")[0].replace("\\\n", " ")
    )


def test_the_budget_is_slurms_time_limit_and_the_job_neither_requeues_nor_mounts_the_checkpoints(capsys):
    text = written(capsys, f"slurm {RACK} -ng 16 --gpu-hours 10 --measure 7 --save_dir /kept --out 'a $$ b' -a team")
    assert "#SBATCH --time=00:37:00\n" in text and "#SBATCH --account=team\n" in text
    assert ("requeue" in text, text.count("/kept")) == (False, 1)
    terms, *words = driver_words(text)
    assert words == [RACK, "-ng", "16", "--save_dir", "/kept", "--backend", "nvidia", "--out=a $$ b"]
    assert (Terms.parse(terms).seconds, Terms.parse(terms).budget.trials) == (37 * 60, 7)
    assert Terms.parse(driver_words(written(capsys, f"slurm {RACK} --gpu-hours 10 -t 20m"))[0]).seconds == 1200


def test_a_workloadrun_is_one_group_with_a_limit_and_no_goodput(capsys):
    spec = by_kind(written(capsys, f"workloadrun {RACK} --gpu-hours 8 {PODS} --node a --node b"))["WorkloadRun"]["spec"]
    assert (spec["orchestration"]["timeoutPerJob"], "goodputMeasurement" in spec) == ("1h30m", False)


def test_candidates_must_suit_the_jobs_racks_and_image():
    name = "deepseek_v3_pretrain_256gpu_gb300_bf16"
    terms = Terms.parse(driver_words(tuning_job("slurm", [name], 500, Site(segment="8")).text)[0])
    assert [terms.suits(resolve([name, "-ep", size]).config) for size in ("16", "32", "64")] == [True, True, False]
    old = Terms(terms.budget, 60, Racks(), "nvcr.io/nvidia/nemo:26.06.01", None, [], [], {})
    configs = (resolve([name, f"model.moe_flex_dispatcher_backend={one}"]).config for one in ("hybridep", "ncclep"))
    assert list(map(old.suits, configs)) == [True, False]


def test_what_was_assigned_in_python_stays_fixed_in_the_job():
    cfg = load_recipe(RACK)
    cfg.train.micro_batch_size = 1
    assert Terms.parse(driver_words(tuning_job("slurm", cfg, 8).text)[0]).typed == ["train.micro_batch_size"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"slurm {RACK}", "requires a budget"),
        (f"{RACK} --gpu-hours 1", "Say where they run"),
        (f"{RACK} --submit", "Name its launcher"),
        (f"local {RACK} --gpu-hours 1 --image x", "Name its launcher"),
        (f"slurm {RACK} --gpu-hours nan", "above 0"),
        (f"slurm {RACK} --gpu-hours 0.1", "too few"),
        (f"slurm {RACK} --gpu-hours 8 -t 2h", "longer than the 1h"),
        (f"slurm {RACK} --gpu-hours 8 --measure 1", "2 or more"),
        (f"slurm {RACK} --gpu-hours 8 --top 3", "for predictions"),
        (f"slurm {RACK} --gpu-hours 8 --wait", "requires --submit"),
        (f"slurm {RACK} --gpu-hours 8 --trial-time soon", "not a valid duration"),
        (f"slurm {RACK} --gpu-hours 8 -n team", "not slurm"),
        (f"slurm {RACK} --gpu-hours 8 --clone https://git.example/a.git", "cannot use --clone"),
        (f"slurm {RACK} --gpu-hours 8 -tp 3", "not a multiple"),
        (f"slurm {RACK} --gpu-hour 8", "--gpu-hours"),
        (f"trainjob {RACK} --gpu-hours 8", "results would be lost"),
        (f"workloadrun {RACK} --gpu-hours 8 {PODS}", "spend the whole budget"),
    ],
)
def test_what_cannot_work_is_refused(capsys, line, said):
    assert main(["tune", *line.split()]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_a_pods_script_tunes_a_proxy_and_keeps_what_was_assigned(tmp_path):
    cfg = resolve(f"{LOCAL} -sl 16".split()).config
    cfg.set("env_vars.OURS", "recipe")
    cfg.train.micro_batch_size = 4
    site = Site(mounts=[f"runs:{tmp_path}"], env={"SITE": "site"}, package="installed")
    job = tuning_job("trainjob", [cfg, "--out", tmp_path / "a $$ b"], 1, site, trials=2)
    script, env = script_and_variables(by_kind(job.text))
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {
            "NNODES": 1,
            "NPROC_PER_NODE": 1,
            "NODE_RANK": 0,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free.getsockname()[1],
        }
    env |= {f"PET_{name}": str(value) for name, value in place.items()}
    env |= {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(["bash", "-c", script], env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (log := tmp_path / "pod.log").write_text(
        "".join(f"2026-03-01T12:00:00Z {line}\n" for line in done.stdout.split("\n"))
    )
    tuning = tuning_in_logs([log])
    assert tuning.result == "PASSED" and any(trial.overrides for trial in tuning.trials)
    for trial in tuning.trials:
        ran = load_config(Path(trial.run, "config.yaml"))
        assert (ran.env_vars["OURS"], ran.train.micro_batch_size) == ("recipe", 4)
