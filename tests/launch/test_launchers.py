import base64
import platform
import re
import subprocess
import sys

import pytest
from support.command_lines import DEEPSEEK, LLAMA, LLAMA_FSDP
from support.commands import ROOT
from support.launches import LOCAL, by_kind, command, pod_template, script_and_variables, written

from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config import GPUS
from perf_recipes.launch import Site, launch, load_site
from perf_recipes.launch.placement import shape_of

OTHER_ARCH = "aarch64" if platform.machine() == "x86_64" else "x86_64"
# `srun --help` with pyxis, as its README has it, and the form of each value.
PYXIS = {
    "--container-image": r"([^@#/]+@)?([^#/]+#)?[\w./-]+(:[\w.-]+)?",
    "--container-mounts": r"(/[^:,]*:/[^:,]*(:[a-z+]+)?(,|$))+",
    "--container-workdir": r"/.*",
    "--container-env": r"\w+(,\w+)*",
    **dict.fromkeys(("--container-name", "--container-save"), r".+"),
    **dict.fromkeys(("--container-writable", "--container-readonly", "--container-entrypoint-log"), ""),
    **{f"--{no}container-{name}": "" for no in ("", "no-") for name in ("mount-home", "remap-root", "entrypoint")},
}


def directives(line):
    return dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)$", written(f"slurm {line}")))


def test_the_container_options_are_those_that_pyxis_documents(recorder):
    out = recorder.folder.parent / "elsewhere"
    typed = f"{LLAMA} --mount /data:/mnt/data:ro --secret HF_TOKEN --out {out}/'a b' --srun mpi=pmix"
    text = recorder.launch("slurm", typed, env={"HF_TOKEN": "hf_value"})
    options = dict(word.partition("=")[::2] for word in recorder.seen("options"))
    for name, value in options.items():
        assert "container" not in name or re.fullmatch(PYXIS[name], value), name
    assert options["--container-image"] == "nvcr.io#nvidia/nemo:26.10.00"
    here, package = recorder.folder, f"{ROOT.resolve()}/src/perf_recipes:/perf-recipes/perf_recipes:ro"
    assert options["--container-mounts"].split(",") == [f"{here}:{here}", "/data:/mnt/data:ro", f"{out}:{out}", package]
    assert (options["--container-env"], options["--mpi"], out.is_dir()) == ("HF_TOKEN", "pmix", True)
    assert recorder.variables["HF_TOKEN"] == "hf_value"
    assert "export this variable before running sbatch" in recorder.run(text).stderr
    assert "container" not in written(f"slurm {LLAMA} --no-container").partition("\nsrun ")[2]


def test_a_folder_above_that_of_submission_is_mounted(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert f",{tmp_path}/saved:{tmp_path}/saved," in written(f"slurm {LLAMA} --save_dir a/../../saved")


@pytest.mark.parametrize(
    ("line", "nodes", "segment"),
    [
        (DEEPSEEK, "64", "16"),
        (f"{DEEPSEEK} -ng 1152 -ep 32", "288", "16"),  # 18 divides the job too, and would split groups of 8 nodes
        (f"{DEEPSEEK} -ng 288 -ep 32 -pp 1 model.hidden_size=1024", "72", "8"),
        (f"{LLAMA} -ng 144", "36", "18"),
        (f"{DEEPSEEK} --segment 0", "64", None),
        ("nemotron_3_super_pretrain_64gpu_b200_bf16", "8", None),
    ],
)
def test_nodes_and_segment_follow_from_the_recipe(line, nodes, segment):
    found = directives(line)
    assert (found["nodes"], found.get("segment")) == (nodes, segment)


def test_no_recipe_has_an_expert_group_that_fits_a_rack_and_is_cut_by_its_segment():
    for recipe in list_recipes():
        if GPUS[recipe.gpu].nvlink_domain == 72 and recipe.num_gpus > 4:
            cfg = load_recipe(recipe.name)
            ranks, model = shape_of(cfg).segment * 4, cfg.model
            size = model.expert_model_parallel_size * (model.expert_tensor_parallel_size or 1)
            assert ranks <= 72
            assert size > 72 or all(
                low // ranks == (low + size - 1) // ranks for low in range(0, recipe.num_gpus, size)
            )


def test_only_a_run_that_can_and_should_save_is_signalled_and_requeued():
    assert not {"signal", "requeue"} & (directives(LLAMA).keys() | directives(LLAMA_FSDP).keys())
    found = directives(f"{LLAMA} --mode pretrain -ms 1000000 --save-time 15m")
    assert (found["signal"], found["requeue"], found["time"]) == ("B:USR1@900", "", "04:00:00")


def test_the_timeout_grows_with_the_run():
    spec = by_kind(written(f"workloadrun {DEEPSEEK} -ms 5000"))["WorkloadRun"]["spec"]
    tokens_per_s = 256 * 6288 / 4  # a quarter of what NVIDIA publishes for this system in MXFP8
    assert int(spec["orchestration"]["timeoutPerJob"][:-1]) * 3600 > 5000 * 2048 * 4096 / tokens_per_s


def test_a_workloadrun_that_saves_gets_time_to_and_is_tried_again():
    line = f"workloadrun {LLAMA} --save_interval 10 --mount a:/a --log-dir /a -t 2h --save-time 5m"
    (override,) = by_kind(written(line))["WorkloadRun"]["spec"]["overrides"]
    assert override["orchestration"]["execution"] == {"timeoutPerJob": "2h", "retryFailedGroups": 3}
    assert pod_template(by_kind(override["dependencies"]))["spec"]["terminationGracePeriodSeconds"] == 300
    assert "retry" not in written(f"workloadrun {LLAMA}")


def test_a_trainjob_asks_for_nvlink_only_where_it_joins_nodes():
    one_rack = pod_template(by_kind(written(f"trainjob {LLAMA}")))
    (term,) = one_rack["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term == {
        "topologyKey": "nvidia.com/gpu.clique",
        "labelSelector": {"matchLabels": one_rack["metadata"]["labels"]},
    }
    racks = pod_template(by_kind(written(f"trainjob {DEEPSEEK} --label kueue.x-k8s.io/queue-name=q")))
    assert list(racks["spec"]["affinity"]["podAffinity"]) == ["preferredDuringSchedulingIgnoredDuringExecution"]
    assert racks["metadata"]["annotations"]["kueue.x-k8s.io/podset-slice-size"] == "16"
    kinds = by_kind(written("trainjob nemotron_3_super_pretrain_64gpu_b200_bf16"))
    assert "ComputeDomain" not in kinds
    assert kinds["TrainJob"]["spec"]["trainer"] == {"numNodes": 8, "numProcPerNode": 8}


def test_a_stock_image_gets_this_copy_and_megatron_core(recorder):
    (archive := recorder.folder / "package.tar.gz").write_bytes(
        base64.b64decode((carrier := by_kind(written("package"))["ConfigMap"])["binaryData"]["package.tar.gz"])
    )
    kinds = by_kind(written(f"workloadrun {LLAMA} --python {recorder.python}"))
    assert kinds["WorkloadRun"]["spec"]["volumes"][0]["configMap"]["name"] == carrier["metadata"]["name"]
    assert archive.stat().st_size < 2**20 * 0.75  # a ConfigMap holds 1 MiB
    script = script_and_variables(kinds)[0].replace("/perf-recipes/package.tar.gz", str(archive))
    assert recorder.run(script, {"FAILING": "-c*megatron-core*"}).returncode == 0
    assert (recorder.folder / "errors.py").read_bytes() == (ROOT / "src/perf_recipes/errors.py").read_bytes()
    (pip,) = [call for call in recorder.calls if call.startswith("-m pip")]
    assert pip.endswith(f"--target {recorder.variables['PYTHONPATH']} --no-deps megatron-core==0.21.0")
    done = recorder.run(script, {"FAILING": "-c import perf_recipes"})
    assert (done.returncode, "launch package | kubectl apply" in done.stderr) == (2, True)


def test_other_sources_of_the_package(recorder):
    for source in ("git+https://git.example/a.git@v1", "/wheels/perf_recipes-0.1.0-py3-none-any.whl"):
        recorder.launch("trainjob", f"{LLAMA} --package {source}")
        assert recorder.calls[0].endswith(f"--no-deps -- {source}")
    recorder.launch("slurm", f"{LLAMA} --no-container", "--package", ROOT)
    assert (recorder.folder / "errors.py").exists()
    recorder.launch("trainjob", f"{LLAMA} --package installed", env={"FAILING": "-c*megatron-core*"})
    assert recorder.calls == ["-c import perf_recipes"]


def test_a_slurm_job_clones_the_branch(recorder):
    git = "git init -qb mine repo; cd repo; mkdir -p scripts/performance; echo hi > scripts/performance/run_script.py"
    git += "; git add .; git -c user.name=a -c user.email=a@example.com commit -qm a; git checkout -q --orphan other"
    subprocess.run(git, shell=True, cwd=recorder.folder, check=True)
    recorder.launch("slurm", f"{LLAMA} --no-container --clone file://{recorder.folder}/repo --branch mine")
    assert (recorder.folder / recorder.seen("words")[3]).read_text() == "hi\n"


def test_this_shells_variables_stay_here_and_a_removed_one_stays_removed(recorder, monkeypatch):
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "1")
    recorder.launch("workloadrun", f"{LLAMA} ~env_vars.NCCL_GRAPH_REGISTER --force", env={"NCCL_GRAPH_REGISTER": "1"})
    assert (recorder.variables["NCCL_NVLS_ENABLE"], recorder.variables.get("NCCL_GRAPH_REGISTER")) == ("0", None)


def test_a_site_file_serves_every_launcher_and_flags_win(tmp_path, monkeypatch):
    text = "version: 1\naccount: 010\ntime: 1:30:00\nnamespace: team\nenv: {A: n, B: b}\npull-secrets: ngc\n"
    (path := tmp_path / "site.yaml").write_text(f"{text}secrets: [HF_TOKEN=hub:token]\n", "utf-16", newline="\r\n")
    monkeypatch.setenv("PERF_RECIPES_SITE", str(path))
    assert [directives(LLAMA)[key] for key in ("account", "time")] == ["010", "01:30:00"]
    kinds = by_kind(written(f"workloadrun {LLAMA} -n mine --env B=c --pull-secret more"))
    spec = kinds["WorkloadRun"]["spec"]
    assert (kinds["WorkloadRun"]["metadata"]["namespace"], spec["orchestration"]["timeoutPerJob"]) == ("mine", "1h30m")
    assert spec["imagePullSecrets"] == [{"name": "ngc"}, {"name": "more"}]
    assert {"A": "n", "B": "c"}.items() <= script_and_variables(kinds)[1].items()
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}} in spec["env"]
    assert launch("slurm", [LLAMA], load_site(path)).text == written(f"slurm {LLAMA}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("acount: a", "Did you mean account?"),
        ("version: 2", "format version 2"),
        ("- a", "contains no settings"),
        ("a: [", "not valid YAML"),
        ("time: 1h\ntime: 2h", "more than once"),
        ("mounts: {a: b}", "SRC:DST"),
        ("no_container: maybe", "true or false"),
    ],
)
def test_a_bad_site_file_is_named(tmp_path, text, words):
    (tmp_path / "site.yaml").write_text(text)
    status, _, errors = command(f"slurm {LLAMA} --site {tmp_path}/site.yaml")
    assert (status, words in errors, "site.yaml" in errors) == (2, True, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (LLAMA, "Name a launcher first"),
        (f"slurm {LLAMA} -tp 3", "tensor_model_parallel_size"),
        (f"slurm {LLAMA} -ng 6 -gb 12 -mb 1", "whole number of nodes"),
        (f"slurm {LLAMA} --partiton a", "Did you mean --partition?"),
        (f"slurm {LLAMA} --account --submit", "needs a value"),
        (f"slurm {LLAMA} --queue a", "is for workloadrun and trainjob"),
        (f"slurm {LLAMA} --no-container --image a", "Use only one"),
        (f"slurm {LLAMA} --time soon", "not a valid duration"),
        (f"slurm {LLAMA} --segment 3", "does not divide"),
        (f"slurm {DEEPSEEK} --segment 32", "nodes of a rack"),
        (f"slurm {LLAMA} --sbatch --nodes=3", "cannot set nodes"),
        (f"slurm {LLAMA} -a 'a\n#SBATCH -N9'", "control characters"),
        (f"slurm {LLAMA} --mount '/a b:/c'", "pyxis cannot mount"),
        (f"slurm {LLAMA} --mount /a:/a:ro --out /a/b", "read-only"),
        (f"slurm {LOCAL} --time 10m --save-time 10m", "no time to train"),
        (f"slurm {LLAMA} --package perf-recipes", "not on PyPI"),
        (f"slurm {LLAMA} --branch a", "requires --clone"),
        (f"slurm {LLAMA} --env PET_NNODES=3", "PET_NNODES is set by the launcher"),
        (f"slurm {LLAMA} --env 'a;b=3'", "not a valid environment variable name"),
        (f"slurm {LLAMA} --env HF_TOKEN=SECRETVALUE", "with --secret"),
        (f"slurm {LLAMA} --secret HF_TOKEN=SECRETVALUE", "only a variable's name"),
        (f"trainjob {LLAMA} env_vars.WANDB_API_KEY=SECRETVALUE", "looks like a secret"),
        (f"trainjob {LLAMA} --secret HF_TOKEN=SECRETVALUE", "NAME=SECRET:KEY"),
        (f"trainjob {LLAMA} --clone https://me:SECRETVALUE@git.example/a", "contains credentials"),
        (f"slurm {LLAMA} --wait", "requires --submit"),
        (f"slurm {LLAMA} --submit --dryrun", "Use only one"),
        (f"slurm {LLAMA} --cloud ibm", "Choose from aws"),
        (f"slurm {LLAMA} --arch mips", "x86_64 or aarch64"),
        (f"slurm {LLAMA} --rack-nodes 0", "1 or more"),
        (f"slurm {LLAMA} -lgc fast", "whole number"),
        (f"slurm {LLAMA} -vb maybe", "true or false"),
        (f"slurm {LLAMA} --hf_token SECRETVALUE", "no place for a secret"),
        (f"slurm {LLAMA} -cb export HF_TOKEN=SECRETVALUE", "with --secret"),
        (f"trainjob {LLAMA} -vb true", "is for slurm"),
        (f"trainjob {LLAMA} --runtime-class NVIDIA", "RuntimeClass name 'NVIDIA' is invalid"),
        (f"trainjob {LLAMA} --save_interval 10", "lost when the pods are deleted"),
        (f"trainjob {LLAMA} --name My_Run", "lower-case"),
        (f"trainjob {LLAMA} --name {'a' * 50}", "limit for this TrainJob is 48"),
        (f"trainjob {LLAMA} --limit memory=800GB", "not a valid quantity"),
        (f"trainjob {LLAMA} --limit memory=1Ti --request memory=1100G", "exceeds its limit"),
        (f"trainjob {LLAMA} --limit nvidia.com/gpu=8", "per node with -gn"),
        (f"trainjob {LLAMA} --toleration a:Never", "NoSchedule"),
        (f"trainjob {LLAMA} --mount /a:/config", "Two volumes are mounted"),
        (f"trainjob {LLAMA} --image /images/nemo.sqsh", "cannot pull"),
        (f"trainjob {LLAMA} --image nvcr.io/nvidia/nemo:25.11", "too old"),
        (f"trainjob {LLAMA} --node a", "needs 2 nodes"),
        (f"trainjob {DEEPSEEK} model.moe_flex_dispatcher_backend=ncclep -i nvcr.io/nvidia/nemo:26.06.01", "found 2.16"),
        (f"workloadrun {LLAMA} --queue {'q' * 64}", "at most 63"),
        (f"workloadrun {LLAMA} --api-group cre", "nvcre.nvidia.com or"),
        (f"workloadrun {LLAMA} --threshold 'avgTflopsPerGpu=value > 1'", "Did you mean avgTFLOPsPerGPU?"),
        (f"workloadrun {LLAMA} --threshold 'busBandwidthGBps=value > 1'", "could not fail"),
        (f"workloadrun {LLAMA} --threshold goodputRatio=0.9", "not a comparison"),
        (f"workloadrun {LLAMA} --threshold 'avgTFLOPsPerGPU=value > 1' logger.log_throughput=false", "not measured"),
    ],
)
def test_bad_input_gets_a_sentence_and_no_job(line, words):
    status, text, errors = command(line)
    assert (status, text) == (2, "")
    assert words in errors
    assert "SECRETVALUE" not in errors


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"slurm {DEEPSEEK} --segment 8", "--segment 16 keeps each group in one rack"),
        (f"slurm {DEEPSEEK} -ms 5000 --time 10", "too short"),
        (f"slurm {LLAMA} -i mine/image:1", "not checked until the job starts"),
        (f"slurm {LLAMA} --no-container --arch {OTHER_ARCH}", "Set --python to the nodes' Python"),
        (f"slurm {LLAMA} --nsys_trace cuda", "no effect unless profiling is enabled with -en"),
        (f"workloadrun {LLAMA}", "deletes the pods"),
        (f"workloadrun {DEEPSEEK}", "split groups of 64 ranks"),
        (f"trainjob {LLAMA} --stage /stage", "is not under any --mount"),
        (f"trainjob {LLAMA} --data indexed --dataset_paths /data/web", "not under any --mount"),
        (f"trainjob {DEEPSEEK}", "spans racks"),
        (f"workloadrun {LLAMA} --mount a:/a --out /a/b", "the same directory"),
    ],
)
def test_warnings(line, words):
    status, _, errors = command(line)
    assert (status, words in errors) == (0, True), errors
    assert launch(line.split()[0], [LLAMA], Site(mounts=["/runs"], log_dir="/runs")).warnings == []


def test_a_recipe_that_needs_its_neighbours_is_refused(tmp_path):
    (tmp_path / "name").write_text(LLAMA)
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\nfrom perf_recipes.catalog import load_recipe\n"
        "def mine(): return load_recipe(Path(__file__).with_name('name').read_text())"
    )
    assert "without the files around it" in command(f"slurm {tmp_path}/mine.py:mine")[2]


def test_launching_loads_no_torch_and_says_when_there_is_no_sbatch():
    program = f"""import sys
from perf_recipes.cli import main
assert [main(["launch", name, "{LLAMA}", "--submit"]) for name in ("slurm", "trainjob")] == [2, 2]
assert not {{"torch", "megatron", "numpy", "psutil"}} & set(sys.modules)"""
    done = subprocess.run([sys.executable, "-c", program], env={"PATH": "/absent"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "needs sbatch" in done.stderr
    assert "needs kubectl" in done.stderr


def test_a_threshold_on_tokens_is_one_on_the_step_time():
    line = f"workloadrun {LLAMA} -gb 64 -sl 4096 --threshold 'tokensPerSecPerGPU>=8192' --threshold 'goodputRatio>0.9'"
    tests = by_kind(written(line))["WorkloadRun"]["spec"]["thresholds"]
    assert tests == {"goodputRatio": "value > 0.9", "avgStepTimeSec": "value <= 4.00000000"}  # 64 x 4096 on 8 GPUs
