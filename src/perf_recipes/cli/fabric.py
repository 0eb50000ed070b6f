"""`perf-recipes fabric`: look at a cluster's nodes, test its fabric, and judge the results."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from perf_recipes import fabric
from perf_recipes.checks import check
from perf_recipes.cli.status import FAILED
from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.fabric import display, nodes
from perf_recipes.fabric.runs import COLLECTIVES
from perf_recipes.fabric.sweep import IMAGE, job_warnings
from perf_recipes.fabric.traffic import BENCHED, Traffic, recipe_traffic, sweep_sizes
from perf_recipes.launch import sbatch, staging
from perf_recipes.launch.site import SETTINGS, Site, add_site_flags, flag_of, site_from, typed_settings
from perf_recipes.launch.submit import hand_over
from perf_recipes.resolve import add_flags, parse_args, resolve

_PLACEMENT = ("name", "namespace", "pull_secrets", "scheduler", "queue", "node_selector", "nodes", "tolerations")
_JOB = ("name", "time", "image", "mounts", "env", "cloud", "rack_nodes", "source")
_SITE = {
    "imex": (*_PLACEMENT, "cloud"),
    "mpijob": (*_JOB, *_PLACEMENT, "requests", "limits", "annotations", "topology"),
    "slurm": (*_JOB, "account", "partition", "segment", "sbatch", "srun", "no_container", "no_gres", "stage", "arch"),
}
_SWEEP = ("gpu", "nodes", "gpus_per_node", "collectives", "min_bytes", "max_bytes", "factor", "iters", "tests_dir")
_OWN = {"imex": (), "mpijob": (*_SWEEP, "runtime_class"), "slurm": (*_SWEEP, "pairs")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """One subcommand for each step of a validation."""
    actions = parser.add_subparsers(metavar="ACTION", dest="action", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return actions.add_parser(name, help=summary, description=description, allow_abbrev=False)

    sub = action("nodes", "list the NVLink domains and faulty nodes, and say whether a recipe can be placed")
    sub.usage = f"{nodes.COMMAND} | %(prog)s [RECIPE] [flags]\n       %(prog)s FILE... [RECIPE] [flags]"
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    add_flags(sub)

    sub = action("manifest", "print an nccl-tests job for Kubernetes or Slurm, or the IMEX channel test")
    add = sub.add_argument
    add("kind", nargs="?", choices=list(_SITE), default="mpijob", help="default: mpijob")
    add("-g", "--gpu", type=str.lower, choices=list(GPUS), help="default: gb200")
    add("--nodes", type=_count, metavar="N", help="default: one NVLink domain, which is 18 nodes on an NVL72 rack")
    add("-gn", "--gpus-per-node", "--gpus_per_node", type=_count, metavar="N", help="default: the system's")
    _add_sweep(sub, COLLECTIVES, "all_reduce", "2G", "32G", 100)
    add("--tests-dir", metavar="DIR", help="the directory of the nccl-tests binaries (default: /opt/nccl-tests/build)")
    add(
        "--runtime-class",
        metavar="NAME",
        help="the workers' RuntimeClass, or '' for none (default: nvidia, but none on a cloud)",
    )
    add("--pairs", action="store_true", default=None, help="test every pair of nodes, with a log for each [slurm]")
    add("--submit", action="store_true", help="submit the job with kubectl or sbatch")
    add_site_flags(sub, [name for name in SETTINGS if any(name in names for names in _SITE.values())])

    sub = action(
        "bench", "time and verify collectives under torchrun or srun; with a recipe, use its groups and message sizes"
    )
    sub.epilog = "This benchmark has been tested only with gloo, never with NCCL."
    _add_sweep(sub, BENCHED, "all", "32M, or 1M on a CPU", "16G, or 16M on a CPU", 20)
    sub.add_argument("--device", choices=["cuda", "cpu"], help="NCCL or gloo (default: cuda if there is a GPU)")
    sub.add_argument(
        "--timeout",
        type=_count,
        default=600,
        metavar="SECONDS",
        help="the timeout of one collective call (default: 600)",
    )
    add_flags(sub)

    sub = action("check", "judge nccl-tests logs, and name the suspect nodes in pairwise tests")
    add = sub.add_argument
    add("logs", nargs="+", metavar="LOG", help="text or JSON output, a table of pairs, a directory of them, or -")
    add("-g", "--gpu", type=str.lower, choices=list(GPUS), help="the system, where the log does not name it")
    add("--collective", choices=COLLECTIVES, metavar="NAME", help="the collective, where the log does not name it")
    add_min_busbw(sub)
    add("--json", action="store_true", help="print one JSON object")


def add_min_busbw(parser: argparse.ArgumentParser) -> None:
    """`report` has it too."""
    text = "the bus bandwidth required at the largest message size, in place of published figures; may be repeated"
    parser.add_argument("--min-busbw", type=_limit, action="append", default=[], metavar="[COLLECTIVE=]GB/S", help=text)


def _add_sweep(parser: argparse.ArgumentParser, names: Sequence[str], *defaults: object) -> None:
    add, (collective, smallest, largest, iters) = parser.add_argument_group("the sweep").add_argument, defaults
    text = f"{', '.join(names)}; may be repeated (default: {collective})"
    add("--collective", dest="collectives", action="append", choices=names, metavar="NAME", help=text)
    add("--min-bytes", type=_size, metavar="SIZE", help=f"default: {smallest}")
    add("--max-bytes", type=_size, metavar="SIZE", help=f"default: {largest}")
    add("--factor", type=_count, metavar="N", help="the multiplier between message sizes (default: 2)")
    add("--iters", type=_count, metavar="N", help=f"timed calls at each size (default: {iters})")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """`nodes` and `bench` take a recipe. Among the words of `nodes`, a file that is not a recipe is kubectl's."""
    if not words or words[0] not in ("nodes", "bench"):
        return parser.parse_args(words)
    files = [word for word in words[1:] if words[0] == "nodes" and _is_listing(word)]
    args = parse_args(parser, [words[0], *(word for word in words[1:] if word not in files)])
    args.files, args.bare = files, parser.parse_args(words[:1])
    return args


def _is_listing(word: str) -> bool:
    if word == "-" or word.endswith((".json", ".json.gz")):
        return True
    return len(word) < 250 and Path(word).exists() and not Path(word).is_dir() and not word.endswith((".yaml", ".yml"))


def main(args: argparse.Namespace) -> int:
    """The status is 0 only for a pass."""
    return {"nodes": _nodes, "manifest": _manifest, "bench": _bench, "check": _check}[args.action](args)


def _nodes(args: argparse.Namespace) -> int:
    if not args.files and sys.stdin.isatty():
        raise ConfigError(f"There is nothing to read. Run: {nodes.COMMAND} | perf-recipes fabric nodes")
    report = fabric.check_nodes(args.files or ["-"], _recipe(args))
    _show(report.to_json() if args.json else None, display.nodes_text(report))
    return report.result.exit_status


def _check(args: argparse.Namespace) -> int:
    report = fabric.check_logs(args.logs, gpu=args.gpu, collective=args.collective, min_busbw=dict(args.min_busbw))
    _show(report.to_json() if args.json else None, display.logs_text(report))
    return report.result.exit_status


def _manifest(args: argparse.Namespace) -> int:
    given = {name: value for name in (*_SWEEP, "runtime_class", "pairs") if (value := getattr(args, name)) is not None}
    stray = [flag_of(name) for name in typed_settings(args) if name not in _SITE[args.kind]]
    stray += ["--" + name.replace("_", "-").replace("ives", "ive") for name in given if name not in _OWN[args.kind]]
    if stray:
        raise ConfigError(f"{stray[0]} does not apply to `fabric manifest {args.kind}`. Remove the flag.", stray)
    site, sweep = site_from(args), fabric.Sweep(**{name: given.pop(name) for name in _SWEEP if name in given})
    if args.kind == "imex":
        text = fabric.imex_manifest(site)
    elif args.kind == "mpijob":
        site = dataclasses.replace(site, runtime_class=given.get("runtime_class", site.runtime_class))
        text = fabric.mpijob_manifest(sweep, site, **given)
    else:
        text = fabric.slurm_script(sweep, site, **given)
    warnings = [] if args.kind == "imex" else job_warnings(sweep, site, kubernetes=args.kind == "mpijob")
    if args.submit and args.kind == "slurm":
        warnings += _stage(site, sweep)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    command = ["sbatch"] if args.kind == "slurm" else ["kubectl", "create", "-f", "-"]
    print(hand_over(command, text) if args.submit else text, end="")
    return 0


def _stage(site: Site, sweep: fabric.Sweep) -> list[str]:
    if site.log_dir:
        Path(site.log_dir).mkdir(parents=True, exist_ok=True)
    image = None if site.no_container else sbatch.registry_name(site.image or IMAGE)
    plan = staging.Staging(site.stage or staging.DEFAULT_FOLDER, staging.arch_of(site, sweep.gpu), image)
    return [
        f"{failure}. The job will try to fetch it, which requires internet access from the nodes."
        for failure in staging.stage(plan)[1]
    ]


def _bench(args: argparse.Namespace) -> int:
    from perf_recipes.runtime import machine
    from perf_recipes.runtime.ranks import Ranks

    ranks = Ranks.from_environment()
    if ranks.world_size < 2:
        start = "torchrun --nproc-per-node 2 -m perf_recipes.cli fabric bench"
        raise ConfigError(f"A collective needs two ranks or more. Start it with srun, or like this: {start}")
    if args.proxy == "local" and args.nproc is None:
        args.nproc = ranks.world_size
    cuda = args.device == "cuda" if args.device else machine.visible_gpus() > 0
    plan = _plan(args, ranks.world_size, cuda)
    if not machine.installed("torch"):
        raise ConfigError("The benchmark needs torch. Install this package with its [train] extra.")
    from perf_recipes.fabric.bench import bench

    return FAILED if bench(plan, ranks, cuda=cuda, iters=args.iters or 20, timeout_s=args.timeout) else 0


def _plan(args: argparse.Namespace, world_size: int, cuda: bool) -> list[Traffic]:
    if not (cfg := _recipe(args)):
        largest = args.max_bytes or max(16 << (30 if cuda else 20), args.min_bytes or 0)
        sizes = sweep_sizes(args.min_bytes or min((32 if cuda else 1) << 20, largest), largest, args.factor or 2)
        return [Traffic(name, [list(range(world_size))], sizes) for name in args.collectives or BENCHED]
    if args.min_bytes or args.factor:
        raise ConfigError(
            "--min-bytes and --factor do not apply with a recipe, which sets the message sizes. Remove them; "
            "--max-bytes still caps the sizes."
        )
    if cfg.target.num_gpus != world_size:
        message = f"The recipe is for {cfg.target.num_gpus} GPUs, but {world_size} ranks were started."
        raise ConfigError(f"{message} Use -ng {world_size} or --proxy {world_size}.", ["target.num_gpus"])
    plan = [
        Traffic(one.collective, one.groups, [min(one.sizes[0], args.max_bytes or one.sizes[0])], one.label)
        for one in recipe_traffic(cfg)
        if one.collective in (args.collectives or BENCHED)
    ]
    if not plan:
        raise ConfigError("The recipe uses no such collective. Leave out --collective.", ["--collective"])
    return plan


def _recipe(args: argparse.Namespace) -> ConfigContainer | None:
    """The checked config, if any flag or word speaks of a recipe."""
    own = {"json", "device", "timeout", "words", *_SWEEP} - {"gpu", "gpus_per_node"}
    if not args.overrides and all(
        getattr(args, key) == value for key, value in vars(args.bare).items() if key not in own
    ):
        return None
    resolution = resolve(args)
    if errors := check(resolution).errors:
        raise ConfigError("\n".join(error.message for error in errors), errors[0].keys)
    return resolution.config


def _show(summary: dict[str, Any] | None, lines: Iterable[str]) -> None:
    text = json.dumps(summary, indent=2) if summary else re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,14}) ?(?:([KMG])i?)?B?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 16G")
    return int(found[1]) << 10 * " KMG".index((found[2] or " ").upper())


def _limit(text: str) -> tuple[str | None, float]:
    name, _, number = text.rpartition("=")
    try:
        return name or None, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not GB/s, such as 800 or alltoall=40") from None
