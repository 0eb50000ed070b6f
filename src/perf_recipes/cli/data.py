"""`perf-recipes data prepare`: text and JSON Lines to Megatron's indexed token files."""

import argparse
import dataclasses
import json
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path

from perf_recipes.data import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There is one action so far."""
    summary = "tokenize text or JSON Lines into .bin and .idx files"
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    add = actions.add_parser("prepare", help=summary, description=f"T{summary[1:]}.", allow_abbrev=False).add_argument
    add("inputs", nargs="+", metavar="FILE", help="text or JSON Lines: plain, gzip or zstd")
    add("--tokenizer", required=True, metavar="ID_OR_PATH", help="a Hugging Face id, a directory or a tokenizer.json")
    add("--out", required=True, metavar="PREFIX", help="writes PREFIX.bin, PREFIX.idx and PREFIX.meta.json")
    add("--text-key", default="text", metavar="KEY", help="the key of each JSON record's text (default: text)")
    add(
        "--format",
        choices=["jsonl", "text"],
        help="the input format (default: detected from each file's name and first line)",
    )
    add(
        "--document",
        choices=["line", "paragraph", "file"],
        default="line",
        help="what counts as one document in plain text (default: line)",
    )
    add(
        "--eod-token",
        metavar="TOKEN",
        help="the token appended to each document (default: the tokenizer's end of text)",
    )
    add("--overwrite", action="store_true", help="replace the files if they exist")
    add("--json", action="store_true", help="print {prefix, documents, tokens, blank, vocab_size, eod_id}")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """There is no recipe here, so a word with = in it is a file."""
    return parser.parse_args(words)


def main(args: argparse.Namespace) -> int:
    """The progress bar is on standard error, and only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the partial files are removed
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("starting", total=_size(args.inputs))
            made = prepare(
                args.inputs,
                args.out,
                args.tokenizer,
                text_key=args.text_key,
                format=args.format,
                document=args.document,
                eod_token=args.eod_token,
                overwrite=args.overwrite,
                progress=lambda read, tokens: bar.update(task, completed=read, description=f"{tokens:,} tokens"),
            )
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if args.json:
        print(json.dumps(dataclasses.asdict(made), indent=2))
        return 0
    left_out = f", skipping {made.blank:,} with no text" if made.blank else ""
    print(f"Wrote {made.tokens:,} tokens in {made.documents:,} documents to {made.prefix}.bin and .idx{left_out}.")
    print(f"Train with: --data indexed --dataset_paths {shlex.quote(made.prefix)}")
    return 0


def _size(inputs: list[str]) -> int | None:
    """None for a pipe, and for a file that `prepare` will refuse."""
    try:
        return sum(Path(path).stat().st_size for path in inputs) or None
    except OSError:
        return None
