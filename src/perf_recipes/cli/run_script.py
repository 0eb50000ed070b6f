"""What `scripts/performance/run_script.py` does: one rank of a job that torchrun or Slurm started."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence

from perf_recipes.checks import check, summary
from perf_recipes.cli.orphans import end_with_launcher
from perf_recipes.cli.status import BAD_INPUT, exit_status
from perf_recipes.config import save_config, to_yaml
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import Resolution, add_flags, apply_flags, apply_overrides, derive, parse_args, select_recipe
from perf_recipes.resolve.explain import explain
from perf_recipes.resolve.flags import Parser
from perf_recipes.resolve.launcher_flags import accept_launcher_flags, launcher_note
from perf_recipes.runtime import choose_backend, train
from perf_recipes.runtime.ranks import Ranks

Hook = Callable[[Resolution, argparse.Namespace], Resolution]
"""Takes the recipe and the parsed command line, and sets what the user asks for."""


def set_what_was_typed(resolution: Resolution, args: argparse.Namespace) -> Resolution:
    """The hook of a run that has no `utils/overrides.py`."""
    return apply_overrides(apply_flags(resolution, args), args.overrides)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `run_script.py`, which `perf-recipes run` shares."""
    add_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="DIR", help="the run directory (default: a new one under runs/)")
    add("-d", "--dryrun", action="store_true", help="resolve and check, print the config, and stop; needs no torch")
    add("--json", action="store_true", help="with --dryrun, print one JSON object")
    add("--save_config_filepath", metavar="FILE", help="also write the resolved config here")
    accept_launcher_flags(parser)


def main(argv: Sequence[str] | None = None, hook: Hook = set_what_was_typed) -> int:
    """Train, or with `--dryrun` only check. The result is the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    return exit_status(lambda: _run(words, hook), as_json="--json" in words)


def _run(words: list[str], hook: Hook) -> int:
    parser = Parser(prog="run_script.py", description="Train a recipe, as one rank of a job under torchrun or srun.")
    add_arguments(parser)
    args = parse_args(parser, words)
    if args.dryrun or args.json:
        return dry_run(args, hook)
    end_with_launcher()
    ranks = Ranks.from_environment()
    resolution = resolve_for_run(args, ranks.world_size, hook)
    if args.save_config_filepath and ranks.is_first:
        save_config(resolution.config, args.save_config_filepath)
    train(resolution, args.out)
    return 0


def resolve_for_run(args: argparse.Namespace, world_size: int | None, hook: Hook = set_what_was_typed) -> Resolution:
    """Resolve for this machine, whose GPUs decide the backend."""
    return derive(choose_backend(_as_typed(args, hook)), world_size=world_size)


def _as_typed(args: argparse.Namespace, hook: Hook) -> Resolution:
    resolution = select_recipe(args)
    resolution.notes += launcher_note(args)
    return hook(resolution, args)


def dry_run(args: argparse.Namespace, hook: Hook = set_what_was_typed) -> int:
    """Resolve for the cluster, whatever machine this is. The config goes to standard output, and words to errors."""
    if not args.dryrun:
        raise ConfigError(
            "--json requires --dryrun. A run's metrics are in metrics.jsonl in its run directory.", ["--json"]
        )
    ranks = Ranks.from_environment()
    resolution = derive(_as_typed(args, hook), world_size=ranks.world_size if ranks.rendezvous else None)
    findings = check(resolution)
    if ranks.is_first:
        if args.save_config_filepath and findings.ok:
            save_config(resolution.config, args.save_config_filepath)
        if args.json:
            print(json.dumps(summary(resolution, findings), indent=2))
        else:
            print(to_yaml(resolution.config) if findings.ok else "", end="")
            for line in [*explain(resolution), *(f"warning: {warning.message}" for warning in findings.warnings)]:
                print(line, file=sys.stderr)
        for error in findings.errors:
            print(f"error: {error.message}", file=sys.stderr)
    return 0 if findings.ok else BAD_INPUT


if __name__ == "__main__":
    raise SystemExit(main())
