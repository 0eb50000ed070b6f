"""The rate of `data prepare` against the tokenizer alone, and its peak memory against the size of the input.

docs/data.md gives the method.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from perf_recipes.data import prepare
from perf_recipes.data.tokenizer import load

BATCH = 1000


def texts(megabytes: float) -> Iterator[str]:
    """Pieces of Python's own library, code and prose, of the lengths of web pages."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    rng, left = random.Random(0), megabytes * 1e6
    while left > 0:
        length = min(int(rng.lognormvariate(7.5, 1)) + 100, 100_000)
        start = rng.randrange(len(source) - length)
        left -= length
        yield source[start : start + length]


def write_corpus(path: Path, megabytes: float) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts(megabytes))
    return path


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and on all cores together."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def rate(folder: Path, tokenizer: str, megabytes: float, rounds: int) -> dict[str, float]:
    """The two take turns, and each loads its tokenizer. Alone, it has the texts in memory and keeps nothing."""
    corpus, batches = write_corpus(folder / "rate.jsonl", megabytes), list(itertools.batched(texts(megabytes), BATCH))

    def alone() -> None:
        encoder = load(tokenizer, None)[0]
        for batch in batches:
            encoder.encode_batch_fast(batch)

    def ours() -> None:
        prepare([corpus], folder / "out", tokenizer, overwrite=True)

    load(tokenizer, None)  # Any download is not timed.
    turns = [{work: seconds(work) for work in (alone, ours)[:: (-1) ** turn]} for turn in range(rounds)]
    return {
        "share_of_tokenizer_rate": statistics.median(turn[alone][0] / turn[ours][0] for turn in turns),
        "share_by_cpu_time": statistics.median(turn[alone][1] / turn[ours][1] for turn in turns),
        "mb_per_s": statistics.median(megabytes / turn[ours][0] for turn in turns),
    }


def peak_mib(folder: Path, tokenizer: str, megabytes: float) -> float:
    """Of the whole command."""
    corpus = write_corpus(folder / "memory.jsonl", megabytes)
    words = ["data", "prepare", str(corpus), "--tokenizer", tokenizer, "--out", str(folder / "out"), "--overwrite"]
    process = subprocess.Popen([sys.executable, "-m", "perf_recipes.cli", *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("data prepare failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--rate-mb", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves out the rate")
    parser.add_argument("--memory-mb", type=float, nargs="*", default=[20, 200])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        # Memory comes first, because a child's peak starts from this process's.
        result = {f"peak_mib_at_{size:g}_mb": peak_mib(Path(name), args.tokenizer, size) for size in args.memory_mb}
        if args.rounds:
            result |= rate(Path(name), args.tokenizer, args.rate_mb, args.rounds)
    print(json.dumps({key: round(value, 3) for key, value in result.items()}, indent=2))


if __name__ == "__main__":
    main()
