"""What the runtime costs beyond the model's arithmetic, on CPUs. docs/speed.md gives the method.

Each figure is a ratio within one run of this script. The timed ones need a machine that is otherwise idle.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from shapes import SIZES, benchmark_config

from perf_recipes.config import ConfigContainer, save_config
from perf_recipes.resolve import resolve

PROXY = ["llama3_8b_pretrain_8gpu_gb300_bf16", "--proxy", "local", "mixed_precision.bf16=false"]
RUN = [sys.executable, "-m", "perf_recipes.cli", "run"]
REPEATS = 3


def _saved(cfg: ConfigContainer, folder: Path) -> str:
    cfg.target.num_gpus = 1
    save_config(cfg, path := folder / "recipe.yaml")
    return str(path)


def _in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _train(words: list[str], folder: Path, after_step: Callable[[], None] = lambda: None) -> list[tuple[float, float]]:
    """A whole run, with its log, metrics and watchdog. For each step, when it began and its time in Megatron-Core."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    from perf_recipes.runtime import train
    from perf_recipes.runtime.trainer import Trainer

    began, inside, step = [], [], Trainer.step

    def timed(function: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            start, result = time.perf_counter(), function()
            inside[-1] += time.perf_counter() - start
            return result

        return call

    def watched(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not began:  # Zeroing the gradients, the schedule and the optimizer are all that a bare loop calls.
            trainer._compute_gradients, trainer._update = timed(trainer._compute_gradients), timed(trainer._update)
        began.append(time.perf_counter())
        inside.append(0.0)
        record = step(trainer, *arguments, **keywords)
        after_step()
        return record

    with mock.patch.object(Trainer, "step", watched):
        train(resolve(words), folder / "run")
    return list(zip(began, inside, strict=True))


def loop_overhead(folder: Path) -> dict[str, float]:
    """The time that our loop adds to a step, over the time in Megatron-Core's own calls."""
    found = {}
    llama = [_saved(benchmark_config("llama", SIZES["cpu"], bf16=False), folder), "-ms", "12"]
    for name, words in (("benchmark", llama), ("local_proxy", [*PROXY, "-ms", "60"])):
        began, inside = zip(*_in_own_process(_train, words, folder)[1:], strict=True)
        found[name] = (began[-1] - began[0]) / sum(inside[:-1]) - 1
    return found


def _step_s(recipe: str, ranks: int, folder: Path) -> float:
    command = [*RUN, recipe, "-ng", str(ranks), "-ms", "6", "--out", str(folder / "run")]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    rows = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return statistics.median(json.loads(row)["step_s"] for row in rows[1:])


def two_ranks(folder: Path) -> dict[str, float]:
    """Tokens per second of two data-parallel ranks over one's, at one thread and the same microbatches for each."""
    recipe = _saved(benchmark_config("llama", SIZES["cpu"], bf16=False), folder)
    ratios = [2 * _step_s(recipe, 1, folder) / _step_s(recipe, 2, folder) for _ in range(REPEATS)]
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def _seconds_until(command: list[str], text: str) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout and any(text in line for line in process.stdout), f"{command} never printed {text!r}"
        elapsed = time.perf_counter() - began
        process.stdout.read()
    return elapsed


def first_step(folder: Path) -> dict[str, float]:
    """The time from the command to the line of its first step, over that of importing torch and Megatron-Core."""
    words = [*PROXY, "-ms", "1", "--out", str(folder / "run")]
    commands = {
        "import": ([sys.executable, "-uc", "import torch, megatron.core; print('imported')"], "imported"),
        "one_rank": ([*RUN, *words], " iteration "),
        "two_ranks": ([*RUN, *words, "--nproc", "2"], " iteration "),
    }
    turns = [{name: _seconds_until(*command) for name, command in commands.items()} for _ in range(1 + REPEATS)]
    fastest = {name: min(turn[name] for turn in turns[1:]) for name in commands}
    base = fastest.pop("import")
    return {name: seconds / base for name, seconds in fastest.items()} | {"import_s": base}


def _resident_mib(words: list[str], folder: Path) -> list[float]:
    sizes, process = [], psutil.Process()
    _train(words, folder, lambda: sizes.append(process.memory_info().rss / 2**20))
    return sizes


def long_run(folder: Path) -> dict[str, float]:
    """Resident memory after 200 and after 2,000 steps of a small DeepSeek-V3."""
    small = ["deepseek_v3_pretrain_256gpu_gb300_bf16", *PROXY[1:], "-sl", "32", "-mb", "1", "-gb", "1", "-ms", "2000"]
    sizes = _in_own_process(_resident_mib, small, folder)
    return {"step_200_mib": sizes[199], "step_2000_mib": sizes[-1]}


def _peak_mib(words: list[str], folder: Path) -> float:
    _train(words, folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def long_sequences(folder: Path) -> dict[str, float]:
    """Peak memory for each token at 10,240 tokens a sequence, over that at 1,024: 1 is linear and 10 quadratic."""
    found = {}
    for family in ("llama", "deepseek", "nemotronh", "qwen", "gpt_oss"):
        peaks = []
        for sequence in (128, 1024, 10240):  # the first stands for what does not grow
            size = dataclasses.replace(SIZES["cpu"], sequence=sequence, micro_batch=1, global_batch=1)
            words = [_saved(benchmark_config(family, size, bf16=False), folder), "-ms", "2"]
            peaks.append(_in_own_process(_peak_mib, words, folder))
        found[family] = ((peaks[2] - peaks[0]) / (10240 - 128)) / ((peaks[1] - peaks[0]) / (1024 - 128))
    return found


MEASURES = {measure.__name__: measure for measure in (loop_overhead, two_ranks, first_step, long_run, long_sequences)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MEASURES), default=list(MEASURES))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            figures = MEASURES[name](Path(folder))
        print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
