"""The manual's commands and Python run as written, in a folder that holds the files that they name.

`--submit --wait` is left off, since tests/launch submits to real schedulers. Training and rehearsing are done whole by
`make test-sweeps`; by default their commands are resolved and checked.
"""

import importlib
import io
import re
import shutil
import sys

import pytest
from support import manual, nccl_logs, training_logs
from support.commands import ROOT, perf_recipes
from support.listings import cluster, racks

from perf_recipes import cli
from perf_recipes.checks import check
from perf_recipes.cli import run_script
from perf_recipes.resolve import resolve
from perf_recipes.resolve.flags import Parser, parse_args

PLACEHOLDERS = {"RECIPE": "llama3_8b_pretrain_8gpu_gb300_bf16"}
COMMANDS = manual.commands()


def is_heavy(words):
    trains = words[0] in ("run", "run_script") and "--dryrun" not in words
    uses_hub = "--hf-model" in words or words[0] == "data"
    accepts = words[0] == "accept" and words[1] != "plan"
    return (
        trains or uses_hub or accepts or words[0] in ("rehearse", "export") or "bench" in words or "--measure" in words
    )


def cases(commands):
    return pytest.mark.parametrize("command", commands, ids=lambda found: f"{found.page} {' '.join(found.words[:2])}")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "cluster.json").write_text(cluster(racks(18, 18, 18, 18)))
    rack = nccl_logs.nccl_log({16: 850.0}, hosts=[f"n{index}" for index in range(18)], each=4, gpu="NVIDIA GB200")
    (tmp_path / "nccl-tests-gb200-JOB").mkdir()
    for name in ("nccl.log", "nccl-tests-gb200-JOB.log", "nccl-tests-gb200-JOB/0.log"):
        (tmp_path / name).write_text(rack)
    (runs := tmp_path / "runs").mkdir()
    for name in ("demo", "qwen", "new", "old", "accept"):  # a log stands for each run
        training_logs.Log().start(setup=1).steps(1, 50, tflops=1600).write(runs, name)
    training_logs.Log(batch=4096, world=256).start(setup=1).steps(1, 50, 17.0, tflops=13600).write(tmp_path, "pod.log")
    return tmp_path


def piped_in(words, folder):
    name = {"nodes": "cluster.json", "check": "nccl.log"}.get(words[1], "pod.log") if words[1:] else "pod.log"
    return io.TextIOWrapper(io.BufferedReader(io.BytesIO((folder / name).read_bytes())))


@cases([command for command in COMMANDS if not is_heavy(command.words)])
def test_a_command_succeeds_or_prints_what_is_shown(command, folder, monkeypatch, capsys):
    words = [PLACEHOLDERS.get(word, word) for word in command.words if word not in ("--submit", "--wait")]
    monkeypatch.setattr(sys, "stdin", piped_in(words, folder))
    status = run_script.main(words[1:]) if words[0] == "run_script" else cli.main(words)
    out, err = capsys.readouterr()
    if command.output is None:
        assert status == 0 and out, err + out
    else:
        shown = [" ".join(line.split()) for line in command.output.splitlines() if line.strip() != "..."]
        assert [line for line in shown if line not in " ".join((err + out).split())] == []


@cases([command for command in COMMANDS if is_heavy(command.words)])
def test_a_long_command_is_well_formed(command, folder):
    name, *words = command.words
    module = importlib.import_module(f"perf_recipes.cli.{name}")
    module.add_arguments(parser := Parser())
    args = getattr(module, "parse", parse_args)(parser, words)
    names_recipe = getattr(args, "recipe", None) or getattr(args, "model_name", None)
    assert names_recipe or name in ("accept", "data", "export", "fabric")
    if names_recipe and "--hf-model" not in words:
        assert check(resolve(args)).errors == []


@pytest.mark.sweep
@cases([c for c in COMMANDS if c.words[0] in ("run", "rehearse", "tune") and is_heavy(c.words) and c.page != "data.md"])
def test_a_long_command_succeeds(command, tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    done = perf_recipes(*command.words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def python_case(page, code):
    is_long = re.search(r"\b(train|rehearse)\(", code)
    return pytest.param(code, id=page, marks=[pytest.mark.sweep] if is_long else [])


@pytest.mark.parametrize("code", [python_case(*block) for block in manual.python_blocks()])
def test_python_runs_and_its_recipes_pass_their_checks(code, folder, capsys):
    (folder / "example.py").write_text(code)
    exec(compile(code, "example.py", "exec"), {})
    printed = capsys.readouterr().out
    recipes = re.findall(r"^def (\w+)\(\) -> ConfigContainer", code, re.MULTILINE)
    assert printed or recipes
    for shown in re.findall(r"^print\(.*\)\n# (.*)", code, re.MULTILINE):
        assert shown in printed
    for name in recipes:
        assert check(resolve([f"example.py:{name}"])).errors == []


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
