"""What users' programs may rely on, a line for each thing. Run it to bring tests/public_surface.txt up to date."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import tempfile
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from perf_recipes import ConfigContainer, catalog, cli
from perf_recipes.config.section import Section
from perf_recipes.findings import RULES
from perf_recipes.resolve.flags import Parser
from support import nccl_logs, training_logs
from support.jobs import Job
from support.listings import cluster, racks

PINNED = Path(__file__).parents[1] / "public_surface.txt"
RECIPE = "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16"


def _call(function):
    bare = inspect.signature(function).replace(return_annotation=inspect.Signature.empty)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in bare.parameters.values()
    ]
    return str(bare.replace(parameters=parameters)).replace("Ellipsis", "")


def python_names():
    """The list decides which names are public. Nothing joins it by being exported."""
    return re.findall(r"^python ([\w.]+)", PINNED.read_text(), re.MULTILINE)


def _python():
    for path in python_names():
        holder, _, name = path.rpartition(".")
        holder = pkgutil.resolve_name(holder)
        value = vars(holder)[name] if inspect.isclass(holder) else getattr(holder, name)
        value = value.__wrapped__ if inspect.ismodule(value) else value
        if inspect.isfunction(value):
            yield f"python {path}{_call(value)}"
        elif inspect.isclass(value) and _has_pinned_fields(path, value):
            fields = [field for field in getattr(value, "__annotations__", ()) if field[0] != "_"]
            yield f"python {path}: {' '.join(fields)}".rstrip(": ")
        else:
            yield f"python {path}"


def _has_pinned_fields(path, value):
    """A class's fields stand under one of its names, and a section's are the keys."""
    return not issubclass(value, Section) and (value is ConfigContainer) == (path.count(".") == 1)


def _flags(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _flags(child, f"{command} {name}")
        elif action.option_strings and action.dest != "help":
            yield command, " ".join(action.option_strings)


def _commands():
    takers = {}
    for name in cli._COMMANDS:
        importlib.import_module(f"perf_recipes.cli.{name}").add_arguments(parser := Parser())
        for command, flag in _flags(parser, name):
            takers.setdefault(flag, []).append(command)
    with_recipe = set(takers["--recipe"])
    yield f"flag RECIPE means: {', '.join(sorted(with_recipe))}"
    for flag, commands in takers.items():
        names = ["RECIPE", *(set(commands) - with_recipe)] if with_recipe <= set(commands) else commands
        yield f"flag {flag}: {', '.join(sorted(names))}"


def _keys(value, path):
    """Those of a JSON value and of the objects in its lists. Objects within objects can have data for keys."""
    if isinstance(value, list):
        yield from (line for item in value[:1] for line in _keys(item, f"{path}[]"))
    elif isinstance(value, dict):
        yield f"json {path}: {' '.join(sorted(value))}"
        for key, child in value.items():
            yield from _keys(child, f"{path}.{key}") if isinstance(child, list) else ()


def _json(folder):
    (folder / "nodes.json").write_text(cluster(racks(18)))
    (folder / "nccl.log").write_text(nccl_logs.nccl_log({16: 470.0}))
    (folder / "book.txt").write_text("one two\n")
    Tokenizer(WordLevel({"one two": 0, "<eod>": 1}, "<eod>")).save(str(folder / "tokenizer.json"))
    prepared = ["--tokenizer", folder / "tokenizer.json", "--eod-token", "<eod>", "--out", folder / "tokens"]
    run = ["llama3_8b_pretrain_8gpu_h100_bf16", "--proxy", "local", "-ms", "1", "-cps", "true"]
    assert Job([*run, "--out", folder / "run"]).wait() == [0]
    inputs = {
        "data prepare": [folder / "book.txt", *prepared],
        "export": [folder / "run", "--out", folder / "model"],
        "rehearse": ["llama3_8b_pretrain_8gpu_h100_bf16", "--num_layers", "1", "--rank", "0"],
        "list": [],
        "check": [RECIPE, "-ep", "3", "-ng", "16"],
        "show": [RECIPE],
        "diff": [RECIPE, "-mb", "1"],
        "plan": [RECIPE],
        "tune": [RECIPE],
        "report": [training_logs.healthy().write(folder), "--threshold", "goodputRatio>=0.5"],
        "accept plan": ["slurm", "-g", "h100", "--nodes", "2"],
        "fabric check": [folder / "nccl.log"],
        "fabric nodes": [folder / "nodes.json"],
    }
    for command, words in inputs.items():
        with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cli.main([*command.split(), *map(str, words), "--json"])
        yield from _keys(json.loads(out.getvalue()), command)


def surface():
    with tempfile.TemporaryDirectory() as folder:
        lines = [*_python(), *_commands(), *_json(Path(folder))]
    lines += [f"key {key}" for key in ConfigContainer().flat()]
    lines += [f"rule {name}" for name in RULES if name != "bottleneck-width"]  # which a test declares
    lines += [f"recipe {module}.{name}_config" for name, module in catalog.modules().items()]
    return sorted(lines)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
