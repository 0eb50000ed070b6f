"""The package as users get it: from a wheel or a git URL, in an environment of its own, away from the checkout."""

import importlib.metadata
import json
import shutil
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, run

UV = shutil.which("uv", path=Path(sys.executable).parent)
RECIPE = "deepseek_v3_pretrain_256gpu_gb300_fp8mx"
pytestmark = pytest.mark.skipif(not UV, reason="needs uv, which make setup installs")


def succeeds(*command, cwd):
    done = run(*command, cwd=cwd, env={"PYTHONPATH": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(source, extras, folder):
    """The new environment's bin folder."""
    if source == "wheel":
        succeeds(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
        url = next(folder.glob("*.whl")).as_uri()
    elif (ROOT / ".git").exists() and shutil.which("git"):
        url = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    succeeds(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    pinned = ["--constraint", ROOT / "constraints.txt"]
    succeeds(UV, "pip", "install", "--python", "env", *pinned, f"perf-recipes{extras} @ {url}", cwd=folder)
    return folder / "env" / "bin"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_the_base_install_lists_checks_plans_and_launches_without_torch(source, tmp_path):
    programs = installed(source, "", tmp_path)
    assert "No module named 'torch'" in run(programs / "python", "-c", "import torch").stderr

    def says(*words):
        return succeeds(programs / "perf-recipes", *words, cwd=tmp_path)

    assert says("--version").split() == ["perf-recipes", importlib.metadata.version("perf-recipes")]
    assert len(json.loads(says("list", "--json"))) == 376
    assert json.loads(says("check", RECIPE, "--json"))["ok"]
    assert json.loads(says("plan", RECIPE, "--json"))["step_s"] > 0
    assert "#SBATCH --nodes=64" in says("launch", "slurm", RECIPE, "-a", "account", "-p", "partition")
    assert "kind: WorkloadRun" in says("launch", "workloadrun", RECIPE)
    refused = run(programs / "perf-recipes", "run", RECIPE, "--proxy", "local", cwd=tmp_path, env={"PYTHONPATH": ""})
    assert refused.returncode == 2 and "[train]" in refused.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_training_install_trains_reports_and_accepts(source, tmp_path):
    command = installed(source, "[train]", tmp_path) / "perf-recipes"
    succeeds(command, "run", RECIPE, "--proxy", "local", "--nproc", "2", "-ms", "8", "--out", "run", cwd=tmp_path)
    report = json.loads(succeeds(command, "report", "run", "--json", "--html", "run.html", cwd=tmp_path))
    assert (report["result"], report["steps"]) == ("PASSED", 8)
    assert (tmp_path / "run.html").read_text().count("data:image/svg+xml") == 3
    accepted = json.loads(succeeds(command, "accept", "run", "local", "--nodes=2", "--out=out", "--json", cwd=tmp_path))
    assert accepted["result"] == "PASSED" and (tmp_path / "out/report.html").exists()
