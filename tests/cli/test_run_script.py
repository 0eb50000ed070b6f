"""`run_script.py` by the command of NVIDIA's DeepSeek-V3 WorkloadRun guide."""

import datetime
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from support.commands import ROOT, RUN_SCRIPT, metrics, run, run_script
from support.runs import free_port

from perf_recipes.config import flops_per_token, load_config

GUIDE = """-a dummy -p dummy -m deepseek -s v3 -c bf16 -g gb300 -ng 64 -gn 4 -ms 50 -mb 1 -pp 1 -ep 64 --no-detach
    model.hidden_size=1024 model.kv_channels=64 model.pipeline_model_parallel_layout=null
    model.virtual_pipeline_model_parallel_size=null logger.log_throughput=true train.manual_gc=true
    train.manual_gc_interval=100"""
SCALED_DOWN = (
    GUIDE.replace("-ng 64 -gn 4", "-ng 2 -gn 2").replace("-ep 64", "-ep 2").replace("=1024", "=32").replace("50", "11")
    + """ -gb 4 model.num_layers=4 model.ffn_hidden_size=32 model.num_attention_heads=2 model.num_moe_experts=16
    model.moe_ffn_hidden_size=16 model.moe_shared_expert_intermediate_size=16 model.q_lora_rank=16
    model.kv_lora_rank=16 model.seq_length=16 model.vocab_size=1280"""
)
LOCAL = "llama3_8b_pretrain_8gpu_vrnvl72_bf16 --proxy local"


@pytest.fixture(scope="module")
def guide_run(tmp_path_factory):
    """Under plain torchrun, sized by PET_ variables, in a time zone far from UTC."""
    folder = tmp_path_factory.mktemp("guide")
    env = {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "2", "PET_MASTER_PORT": str(free_port()), "TZ": "JST-9"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--tee", "1", "--log-dir", folder / "ranks"]
    done = run(*torchrun, RUN_SCRIPT, *SCALED_DOWN.split(), env=env, cwd=folder)
    assert done.returncode == 0, done.stderr
    (out,) = (folder / "runs").iterdir()
    first, last = (next(folder.glob(f"ranks/**/{rank}/stdout.log")).read_text() for rank in (0, 1))
    return out, first, last


def test_the_last_rank_prints_steps_and_the_first_the_start(guide_run):
    _, first, last = guide_run
    assert "using world size: 2, data-parallel size: 2, context-parallel size: 1," in first
    assert "no CUDA GPU" in first
    assert "iteration " not in first
    assert len(last.splitlines()) == 11


def test_a_step_line_has_megatrons_fields_in_order_and_in_utc(guide_run):
    out, *_ = guide_run
    lines = [line for line in (out / "train.log").read_text().splitlines() if "] iteration" in line]
    stamp, *values = re.fullmatch(
        r"\[(.{26})\] iteration +2/ +11 \| consumed samples: +8 \| elapsed time per iteration \(ms\): (\S+) \| "
        r"throughput per GPU \(TFLOP/s/GPU\): (\S+) \| learning rate: 6\.000000E-05 \| global batch size: +4 \| "
        r"lm loss: (\S+) \| mtp_1 loss: \S+ \| seq_load_balancing_loss: \S+ \| grad norm: (\S+) \| "
        r"number of skipped iterations: +0 \| number of nan iterations: +0 \|",
        lines[1],
    ).groups()
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(stamp + "Z")
    assert datetime.timedelta(0) < age < datetime.timedelta(minutes=30)
    row, cfg = metrics(out)[1], load_config(out / "config.yaml")
    tflops = flops_per_token(cfg) * 4 * 16 / row["step_s"] / 2 / 1e12
    expected = [row["step_s"] * 1e3, tflops, row["loss"], row["grad_norm"]]
    for value, wanted, rounding in zip(values, expected, [0.05, 5e-5, 1e-6, 5e-4], strict=True):
        assert float(value) == pytest.approx(wanted, abs=rounding)


def test_the_run_folder_has_every_step_and_every_line(guide_run):
    out, first, last = guide_run
    assert [row["step"] for row in metrics(out)] == list(range(1, 12))
    assert len((out / "train.log").read_text().splitlines()) == len((first + last).splitlines())


def test_the_cluster_readiness_engine_reads_the_log(guide_run):
    profile = ROOT.parent / "shared/contracts/crds/logprofiles/megatron-bridge.yaml"
    if not profile.exists():
        pytest.skip("needs the shared folder")
    _, first, last = guide_run
    patterns = yaml.safe_load(profile.read_text())["spec"]["patterns"]
    assert re.search(patterns["applicationStart"]["regex"], first)
    steps = [re.search(patterns["trainingStep"]["regex"], line) for line in last.splitlines()]
    assert [int(step["iteration"]) for step in steps] == list(range(1, 12))
    assert all(step["tflops"] for step in steps)


@pytest.mark.sweep
def test_one_slurm_task_for_each_rank(tmp_path):
    env = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_TASKS_PER_NODE": "2", "SLURM_JOB_NODELIST": "localhost"}
    env |= {"MASTER_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, RUN_SCRIPT, *LOCAL.split(), "-ms", "2", "--out", tmp_path]
    tasks = [subprocess.Popen(command, env=env | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert [task.wait(timeout=300) for task in tasks] == [0, 0]
    assert "using world size: 2" in (tmp_path / "train.log").read_text()
    assert len(metrics(tmp_path)) == 2


def test_a_dry_run_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = run_script(*GUIDE.split(), "--dryrun", "--json", env={"PYTHONPATH": str(tmp_path)})
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["flops_per_token"]) == (0, True, 81_200_670_720)
    assert result["config"]["train.global_batch_size"] == 512


def test_a_dry_run_prints_a_config_that_loads(tmp_path):
    (tmp_path / "saved.yaml").write_text(run_script(*GUIDE.split(), "--dryrun").stdout)
    assert load_config(tmp_path / "saved.yaml").model.hidden_size == 1024


def test_bad_input_under_json_is_json_too():
    done = run_script(*GUIDE.split(), "model.hiden_size=1", "--dryrun", "--json")
    assert done.returncode == 2
    assert json.loads(done.stdout)["errors"][0]["keys"] == ["model.hiden_size"]


def test_an_edited_copy_of_the_folder_takes_effect(tmp_path):
    copy = shutil.copytree(RUN_SCRIPT.parent, tmp_path / "performance")
    hook = copy / "utils" / "overrides.py"
    hook.write_text(hook.read_text().replace("    return cfg", "    cfg.model.num_layers = 7\n    return cfg"))
    config = json.loads(run_script(*GUIDE.split(), "--dryrun", "--json", script=copy / "run_script.py").stdout)[
        "config"
    ]
    assert config["model.num_layers"] == len(config["model.moe_layer_freq"]) == 7


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (f"{LOCAL} model.hiden_size=64", "Did you mean model.hidden_size"),
        (f"{LOCAL} model.num_layers=many", "model.num_layers"),
        (f"{LOCAL} -gb 7 -mb 2", "train.global_batch_size=7"),
        (f"{LOCAL} --data text --dataset_paths absent.txt", "absent.txt does not exist"),
        (f"{LOCAL} --data text --dataset_paths empty.txt", "empty.txt is empty"),
        (f"{LOCAL} --out empty.txt/run", "empty.txt is not a directory"),
        (f"{LOCAL} --wandb_key 123", "--wandb_key is not supported"),
        (f"{LOCAL} --json", "--json requires --dryrun"),
        ("llama3_9b_pretrain_8gpu_vrnvl72_bf16", "llama3_8b_pretrain_8gpu_vrnvl72_bf16"),
        (GUIDE.replace("gb300", "v100"), "v100"),
        (GUIDE.replace("bf16", "int8"), "int8"),
        (GUIDE, "The world size is 1, but -ng 64"),
        ("llama3_70b_pretrain_64gpu_vrnvl72_bf16 -ng 1", "Add --proxy local"),
    ],
)
def test_bad_input_exits_2_with_a_sentence_before_torch_loads(tmp_path, words, named):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "empty.txt").touch()
    done = run_script(*words.split(), env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert (done.returncode, named in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert not (tmp_path / "runs").exists()
