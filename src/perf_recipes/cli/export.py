"""`perf-recipes export`: write a checkpoint's model in Hugging Face's format."""

import argparse
import dataclasses
import json
import math
import sys

from perf_recipes.errors import ConfigError
from perf_recipes.runtime.hugging_face.exporting import SHARD_BYTES, export

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The checkpoint, and what to write."""
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT_OR_RUN",
        help="one checkpoint, or a run directory to export its newest checkpoint",
    )
    add("--out", required=True, metavar="DIR", help="a new or empty directory")
    add(
        "--tokenizer",
        metavar="FOLDER_OR_ID",
        help="add this tokenizer's files (default: the data's, or the source model's)",
    )
    add(
        "--shard-gb",
        type=float,
        default=SHARD_BYTES / 1e9,
        metavar="GB",
        help="the maximum size of each weights file (default: %(default)g)",
    )
    add("--json", action="store_true", help="print one JSON object")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """This command takes no recipe, and so no overrides."""
    return parser.parse_args(words)


def main(args: argparse.Namespace) -> int:
    """Export, with a progress bar on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    if not 0 < args.shard_gb < math.inf:
        raise ConfigError(f"--shard-gb must be above 0, not {args.shard_gb:g}.", ["--shard-gb"])
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("exporting", total=None)
        result = export(
            args.checkpoint,
            args.out,
            tokenizer=args.tokenizer,
            shard_bytes=int(args.shard_gb * 1e9),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if args.json:
        print(json.dumps({"version": FORMAT_VERSION, "ok": True} | dataclasses.asdict(result), indent=2, default=str))
    else:
        print(f"Wrote {result.parameters:,} parameters from {result.checkpoint} to {result.folder}.")
        for note in result.notes:
            print(note)
    return 0
