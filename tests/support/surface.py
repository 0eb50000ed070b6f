"""What users' programs may rely on, a line for each thing. Run it to print tests/public_surface.txt afresh."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import tempfile
from pathlib import Path

from perf_recipes import ConfigContainer, catalog, cli
from perf_recipes.findings import RULES
from perf_recipes.resolve.flags import Parser
from support import nccl_logs, training_logs
from support.listings import cluster, racks

MODULES = (
    ". accept catalog checks config data describe errors fabric launch memory plan rehearsal report resolve "
    "resolve.origin runtime runtime.hugging_face tuning "
    "deepseek.common gpt_oss.common llama.common nemotronh.common qwen.common"
)
# What one package exports only for another.
INTERNAL = {
    *("checks.failure_summary", "checks.summary", "config.megatron_settings"),
    *("memory.STATE_SHARE", "memory.state_gib"),
    *("runtime.hugging_face.check_pretrained", "runtime.hugging_face.load_pretrained"),
}
RECIPE = "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16"


def _call(function):
    bare = inspect.signature(function).replace(return_annotation=inspect.Signature.empty)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in bare.parameters.values()
    ]
    return str(bare.replace(parameters=parameters)).replace("Ellipsis", "")


def _python():
    for short in MODULES.split():
        module = importlib.import_module(f"perf_recipes.{short}".rstrip("."))
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            if f"{short}.{name}" in INTERNAL:
                continue
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            if inspect.isfunction(value):
                yield path + _call(value)
            elif inspect.isclass(value) and (value is not ConfigContainer or short == "."):
                fields = list(getattr(value, "__annotations__", ()))
                yield f"{path}: {' '.join(field for field in fields if field[0] != '_')}".rstrip(": ")
                for member, found in vars(value).items():
                    if member[0] != "_" and member not in fields:
                        yield f"{path}.{member}{_call(found) if inspect.isfunction(found) else ''}"
            else:
                yield path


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
    inputs = {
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
    print(*surface(), sep="\n")
