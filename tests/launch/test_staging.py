import platform
import subprocess
import sys
import zipfile

import pytest
from support.command_lines import LLAMA
from support.launches import LOCAL, by_kind, command, script_and_variables, written

from perf_recipes.launch import staging
from perf_recipes.runtime.preflight import MEGATRON

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"


@pytest.fixture
def login(recorder, monkeypatch):
    """A login node whose pip sees one folder of wheels, and whose sbatch keeps what it is given."""
    monkeypatch.chdir(recorder.folder)
    recorder.program("sbatch", '[ "${1:-}" = --version ] || { cat > queued.sh; env > queued.env; }')
    recorder.program("srun", "echo --container-image")
    variables = {"PATH": f"{recorder.folder}:/usr/bin:/bin", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": recorder.folder}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return recorder


def wheel(folder, name, version, arch):
    with zipfile.ZipFile(folder / f"{name}-{version}-cp312-cp312-manylinux_2_28_{arch}.whl", "w") as file:
        file.writestr(f"{name}_for_{arch}.py", "")
        file.writestr(
            f"{name}-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        file.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false")
        file.writestr(f"{name}-{version}.dist-info/RECORD", "")


def test_compiled_libraries_and_the_image_are_fetched_for_the_nodes_and_once(login):
    login.program("enroot", 'echo "$*" >> imports; echo image > "$5"')
    line = f"stage {LLAMA} --arch {OTHER} --stage shared"
    status, _, said = command(line)
    assert (status, f"Python 3.12-{OTHER} could not be staged" in said) == (1, True)
    assert not list(login.folder.glob("shared/megatron*")) + list(login.folder.glob("shared/.*"))
    for arch in ("x86_64", "aarch64"):
        wheel(login.folder, "megatron_core", MEGATRON, arch)
        wheel(login.folder, "backports_zstd", "1.1", arch)
    assert command(line)[0] == 0
    (libraries,) = login.folder.glob(f"shared/megatron-core-*-3.12-{OTHER}")
    assert [path.name for path in libraries.glob("megatron*.py")] == [f"megatron_core_for_{OTHER}.py"]
    assert ((libraries / "hydra").is_dir(), list(libraries.rglob("*.so"))) == (True, [])
    (call,) = (login.folder / "imports").read_text().splitlines()
    assert call.startswith(f"import --arch {OTHER} --output ")
    assert call.endswith(" docker://nvcr.io#nvidia/nemo:26.10.00")


def test_a_job_takes_the_staged_image_and_copy_and_fetches_nothing(recorder, monkeypatch):
    monkeypatch.chdir(recorder.folder)
    assert command(f"stage {LOCAL} --no-container")[0] == 0
    (image := recorder.folder / ".perf-recipes" / f"mine+1-{platform.machine()}.sqsh").write_text("image")
    recorder.program("asked", f'[[ $* != *platform* ]] || exec {sys.executable} "$@"; exec {recorder.python} "$@"')
    text = written(f"slurm {LOCAL} -i mine:1 --python {recorder.folder}/asked")
    assert recorder.run(text, {"FAILING": "-c*megatron-core*"}).returncode == 0
    options = dict(word.partition("=")[::2] for word in recorder.seen("options"))
    assert options["--container-image"] == str(image)
    assert f",{image.parent}/perf-recipes-" in options["--container-mounts"]
    assert recorder.calls == ["-c import perf_recipes"]
    assert f":{image.parent}/{staging.LIBRARIES}-3." in recorder.variables["PYTHONPATH"]


def test_with_nothing_staged_one_node_fetches_and_a_pod_says_what_to_run(recorder):
    for fetches in (1, 0):
        recorder.launch("slurm", LLAMA, env={"FAILING": "-c*megatron-core*"})
        assert sum(call.startswith("-m pip") for call in recorder.calls) == fetches
    kinds = by_kind(written(f"trainjob {LLAMA} --mount a:/a --stage /a/stage --python {recorder.python}"))
    done = recorder.run(script_and_variables(kinds)[0], {"FAILING": "-c*megatron-core*"})
    assert (done.returncode, "launch stage" in done.stderr, "pip" in str(recorder.calls)) == (2, True, False)


def test_a_branch_is_cloned_before_the_job_is_queued(login):
    git = "git init -qb mine repo; cd repo; mkdir -p scripts/performance; echo hi > scripts/performance/run_script.py"
    subprocess.run(f"{git}; git add .; git -c user.name=a -c user.email=a@example.com commit -qm a", shell=True)
    line = f"slurm {LOCAL} --no-container --package installed --clone file://{login.folder}/repo --submit"
    assert command(line, "--python", login.python)[0] == 0
    (login.folder / "repo").rename(login.folder / "out-of-reach")
    lines = (login.folder / "queued.env").read_text().splitlines()
    env = dict(line.split("=", 1) for line in lines if line.startswith(staging.FETCHED))
    login.program("srun", 'while [ "$1" != bash ]; do shift; done; SLURM_NODEID=0 exec "$@"')
    assert login.run((login.folder / "queued.sh").read_text(), env).returncode == 0
    assert (login.folder / login.seen("words")[3]).read_text() == "hi\n"


def test_start_up_allows_for_slow_nodes_and_a_missing_tmpdir(recorder, monkeypatch):
    from torch.distributed.run import config_from_args, parse_args

    for more, seconds in (("", 3600), ("-E PET_RDZV_CONF=timeout=7200", 7200)):
        recorder.launch("trainjob", f"{LLAMA} {more}", env={"TMPDIR": "/absent/on/this/node"})
        monkeypatch.setenv("PET_RDZV_CONF", recorder.variables["PET_RDZV_CONF"])
        assert int(config_from_args(parse_args(["script.py"]))[0].rdzv_configs["timeout"]) == seconds
        assert "TMPDIR" not in recorder.variables


def test_each_group_of_a_workloadrun_keeps_a_folder_of_its_own(recorder):
    line, env = f"{LLAMA} --mount a:/runs --log-dir /runs", {"PET_MASTER_ADDR": "job-g1-node-0-0.job-g1"}
    recorder.launch("workloadrun", line, env=env)
    assert recorder.words[-1] == "--out=/runs/job-g1"
