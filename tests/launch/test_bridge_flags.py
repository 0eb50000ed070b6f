"""Lines written for Megatron-Bridge's launcher."""

import json
import re
import shlex

import pytest
from support.command_lines import LLAMA
from support.launches import command, written
from support.nccl_logs import SHARED, needs_shared

from perf_recipes.cli import main, run_script
from perf_recipes.config import load_config

LINE = """-m llama -mr llama3_8b -g gb300 -ng 8 -a acct -p part -t 00:30:00 -i nvidia+nemo+26.10.00.sqsh --offline
    --log_dir logs --packager none --enable_pct_binding false --custom_mounts=/cache,/a:/b -ce A=1,B=x,y -E C=2
    -cs=--mpi=pmix,--label --additional_slurm_params 'nodelist=n[1-2],m3;constraint=gpu' --gres gpu:4 -nh /nemo
    -cb export D=3 -cb 'export E=$D' --max_retries 0 --detach true --preempt_time 60 --dump_env"""


@needs_shared
def test_the_launcher_lines_among_the_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [
        case for case in json.loads((SHARED / "cases/command_lines.json").read_text())["lines"] if case["launcher"]
    ]
    expected = [0 if case["expect"] == "accept" else 2 for case in cases]
    assert [command("slurm", *case["args"])[0] for case in cases] == expected
    assert [run_script.main([*case["args"], "--dryrun"]) for case in cases] == expected
    assert len(cases) == 7


def test_launch_acts_on_each_flag(recorder):
    text = recorder.launch("slurm", LINE)
    directives = dict(re.findall(r'(?m)^#SBATCH --([\w-]+)=?"?(.*?)"?$', text))
    wanted = {"output": "logs/%x-%j.log", "nodelist": "n[1-2],m3", "constraint": "gpu", "gres": "gpu:4"}
    assert wanted.items() <= directives.items()
    assert not {"gpus-per-node", "segment"} & directives.keys()  # Slurm before 25.11 takes no segments of named nodes
    options = dict(word.partition("=")[::2] for word in recorder.seen("options"))
    assert (options["--container-image"], options["--mpi"], options["--label"]) == (
        "./nvidia+nemo+26.10.00.sqsh",
        "pmix",
        "",
    )
    assert {"/cache:/cache", "/a:/b", "/nemo:/nemo"} <= set(options["--container-mounts"].split(","))
    wanted = {"A": "1", "B": "x,y", "C": "2", "E": "3", "HF_HUB_OFFLINE": "1", "NEMO_HOME": "/nemo"}
    assert wanted.items() <= recorder.variables.items()
    assert recorder.words[-1] == "--out=logs/llama3-8b-8gpu-gb300-bf16-7"


@pytest.mark.parametrize("params", ["nodelist=a,b,qos=high", "nodelist=a,b;qos=high;"])
def test_a_list_of_nodes_keeps_its_commas(params):
    assert "--nodelist=a,b\n#SBATCH --qos=high\n" in written(f"slurm {LLAMA} --additional_slurm_params '{params}'")


def test_a_segment_among_slurms_parameters_is_checked_and_detach_may_stand_alone():
    assert "does not divide" in command(f"slurm --detach {LLAMA} --additional_slurm_params segment=3")[2]


def test_run_script_and_check_accept_them_with_one_note(capsys, tmp_path):
    more = ["-vb", "true", "--nsys_trace", "cuda", "--timing_threshold", "0.1", "--kubeflow_labels_json", "{}"]
    saved = ["--save_config_filepath", f"{tmp_path}/saved.yaml"]
    assert run_script.main([*shlex.split(LINE), *more, *saved, "-ms", "7", "--dryrun", "--json"]) == 0
    (note,) = json.loads(capsys.readouterr().out)["notes"]
    assert {"--account", "-t", "--log_dir", "-cb", "-vb", "--timing_threshold"} <= set(note.split())
    assert load_config(tmp_path / "saved.yaml").train.train_iters == 7
    assert main(["check", *shlex.split(LINE), *more]) == 0


def test_all_unknown_flags_are_named_at_once(capsys):
    words = [LLAMA, "--partiton", "a", "--colour=red", "-zz", "--colour"]
    assert run_script.main(words) == 2
    for said in (capsys.readouterr().err, command("slurm", *words)[2]):
        assert re.findall(r"Unknown flag (\S+)\.", said) == ["--partiton", "--colour", "-zz"]


@pytest.mark.parametrize("launcher", ["slurm", "trainjob"])
def test_nsys_runs_around_the_profiled_ranks_alone(recorder, launcher):
    line = f"""{LLAMA} -en --profiling_ranks 0,5 --nsys_trace=cuda,nvtx,osrt --profiling_gpu_metrics --out 'a run'
        --nsys_extra_args=--nvtx-domain-include=NCCL,--cuda-graph-trace=graph --export_nsys_sqlite"""
    recorder.program("nsys", 'printf "%s\\n" "$@"')
    recorder.launch(launcher, line)
    _, _, no_python, _, shell, wrapper, *rank = recorder.seen("words")
    assert (no_python, shell, rank[1:4]) == ("--no-python", "bash", ["-u", "-m", "perf_recipes.cli.run_script"])
    env = recorder.variables | {"LOCAL_RANK": "1"}
    profiled, plain = (recorder.run(f"bash {wrapper} echo ran", env | {"RANK": n}).stdout.splitlines() for n in "51")
    wanted = "--trace=cuda,nvtx,osrt --gpu-metrics-devices=1 --export=sqlite --nvtx-domain-include=NCCL"
    assert {*wanted.split(), "--capture-range=cudaProfilerApi", "--output=a run/profiles/rank5"} <= set(profiled)
    assert [word for word in profiled if "graph" in word] == ["--cuda-graph-trace=graph"]
    assert (profiled[0], profiled[-2:], plain) == ("profile", ["echo", "ran"], ["ran"])


def test_clocks_are_set_before_training_and_put_back_even_after_a_failure(recorder):
    recorder.program("sudo", 'echo "$*" >> "$SEEN/sudo.log"; [ -z "${REFUSE:-}" ]')
    text = recorder.launch("slurm", f"{LLAMA} -vb true -lgc 1200 -lmc 4752")
    setting, resetting = ["boost-slider --vboost 1", "-lgc 1200", "-lmc 4752,4752"], ["boost-slider --vboost 0"]
    calls = [f"-n nvidia-smi {words}" for words in (*setting, *resetting, "-rgc", "-rmc")]
    assert (recorder.folder / "sudo.log").read_text().splitlines() == calls
    done = recorder.run(text, {"REFUSE": "yes"})
    assert (done.returncode, "requires passwordless sudo" in done.stderr, (recorder.folder / "words").exists()) == (
        2,
        True,
        False,
    )
    assert (recorder.folder / "sudo.log").read_text().splitlines()[-3:] == calls[-3:]
    assert "sudo" not in written(f"slurm {LLAMA} --enable_vboost false -lmc -1")
