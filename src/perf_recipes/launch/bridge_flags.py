"""The flags of Megatron-Bridge's launcher that are another way to give a setting of the site."""

import argparse
import re
from collections.abc import Callable, Iterator
from typing import Any

from perf_recipes.errors import ConfigError
from perf_recipes.resolve.flags import boolean

Settings = dict[str, list[str] | str | bool]


def _items(text: str, separator: str = ",") -> list[str]:
    return [item.strip() for item in text.split(separator) if item.strip()]


def _options(text: str) -> list[str]:
    """A comma ends an option only if another follows, since values hold commas too."""
    return [re.sub(r"^(--[\w-]+) +", r"\1=", item.strip()) for item in re.split(r",\s*(?=--)", text)]


def _slurm_params(text: str) -> Settings:
    """Bridge splits at semicolons if there are any, and otherwise at commas. A list of nodes keeps its own."""
    pairs = _items(text, ";") if ";" in text else re.split(r",(?=[\w-]+=)", text)
    split = [pair.strip().partition("=") for pair in pairs]
    options = {key.replace("_", "-"): value for key, _, value in split}
    own: Settings = {key: options.pop(key) for key in ("segment", "time") if key in options}
    return own | {"sbatch": [key + f"={value}" * (value.lower() not in ("true", "")) for key, value in options.items()]}


_FLAGS: dict[str, Callable[[str], Settings]] = {
    "--custom_mounts": lambda text: {"mounts": _items(text)},
    "-ce --custom_env_vars": lambda text: {"env": re.split(r",(?=\w+=)", text)},
    "-cs --custom_srun_args": lambda text: {"srun": _options(text)},
    "--additional_slurm_params": _slurm_params,
    "-w --nodelist": lambda text: {"sbatch": [f"nodelist={text}"]},
    "-x --exclude": lambda text: {"sbatch": [f"exclude={text}"]},
    "--gres": lambda text: {"sbatch": [f"gres={text}"]},
    "-nh --nemo_home": lambda text: {"mounts": [text], "env": [f"NEMO_HOME={text}"]},
    "-vb --enable_vboost": lambda text: {"vboost": boolean(text)},
    "--preempt_time": lambda text: {"save_time": f"{text}s"},
    "--nsys_trace": lambda text: {"nsys": [f"trace={text}"]},
    "--nsys_extra_args": lambda text: {"nsys": _options(text)},
    "--kubeflow_namespace": lambda text: {"namespace": text},
    "--kubeflow_image_pull_secrets": lambda text: {"pull_secrets": _items(text)},
}
_SWITCHES = {"--profiling_gpu_metrics": "gpu-metrics-devices=own", "--export_nsys_sqlite": "export=sqlite"}
OPTION_VALUED = ("-cs", "--custom_srun_args", "--nsys_extra_args")
"""Flags whose value is itself written like a flag."""
COMMANDS = ("-cb", "--custom_bash_cmds")
"""These take all the words up to the next flag."""


def add_bridge_flags(parser: argparse.ArgumentParser) -> None:
    """`take_bridge_flags` reads them."""
    add = parser.add_argument_group("Megatron-Bridge's launcher", "docs/launch.md says what each does.").add_argument
    for names in _FLAGS:
        add(*names.split(), action="append", default=[], metavar="X")
    for name in _SWITCHES:
        add(name, action="store_true")
    add(*COMMANDS, action="append", default=[], metavar="WORD...")
    add("--detach", type=boolean, metavar="BOOL")
    add("--enable_pct_binding", type=boolean, metavar="BOOL")
    add("--packager", choices=["git", "none"])
    add("--max_retries", metavar="N")
    add("--dump_env", action="store_true")
    add("-d", "--dryrun", action="store_true")


def take_bridge_flags(args: argparse.Namespace, *, slurm: bool) -> list[str]:
    """Add what they say to the site's flags in `args`. The result is a note for each that changes nothing."""
    for flag, settings in _settings(args, slurm):
        for name, value in settings.items():
            earlier: Any = getattr(args, f"site_{name}")
            if isinstance(value, list):
                value = [*(earlier or ()), *value]
            elif earlier not in (None, value):
                raise ConfigError(f"{flag} and --{name.replace('_', '-')} conflict. Use only one of them.", [flag])
            setattr(args, f"site_{name}", value if slurm or value else earlier)
    notes = {
        "--enable_pct_binding true has no effect: ranks are bound to their GPU's NUMA node, not to priority cores": (
            args.enable_pct_binding
        ),
        "--packager git has no effect: use --package or --clone to choose the job's code": args.packager == "git",
        "--max_retries has no effect: a failed Slurm job is not retried, so that the failure stays visible": (
            slurm and args.max_retries
        ),
        "--dump_env has no effect: the run's environment.json always records the environment variables": args.dump_env,
    }
    return [f"{text}." for text, applies in notes.items() if applies]


def _settings(args: argparse.Namespace, slurm: bool) -> Iterator[tuple[str, Settings]]:
    for names, read in _FLAGS.items():
        flag = names.split()[-1]
        for text in getattr(args, flag[2:]):
            try:
                yield flag, read(text) if text else {}
            except argparse.ArgumentTypeError as error:
                raise ConfigError(f"{flag} {error}.", [flag]) from None
    for flag, option in _SWITCHES.items():
        if getattr(args, flag[2:]):
            yield flag, {"nsys": [option]}
    if args.custom_bash_cmds:
        yield COMMANDS[1], {"setup": args.custom_bash_cmds}
    if args.max_retries and not slurm:
        yield "--max_retries", {"restarts": args.max_retries}
