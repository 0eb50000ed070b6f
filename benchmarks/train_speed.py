"""Time whole optimizer steps of the portable backend beside Transformers, torchtitan and stock Megatron-Core.

Each contender lives in a process of its own, so that its peak memory is its own, and they take their steps in
turn, so that a change in the machine's speed falls on all of them. docs/speed.md gives the method.
"""

import argparse
import contextlib
import dataclasses
import json
import logging
import math
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection

with warnings.catch_warnings(action="ignore"):  # Megatron-Core warns of each optional library that is absent
    import torch
    from contenders import OURS, Contender, contenders, matmul, matmul_flops
from shapes import FAMILIES, SIZES, benchmark_config

from perf_recipes.config import ConfigContainer, flops_per_token
from perf_recipes.runtime.backends.portable.allocator import keep_freed_memory

MATMUL = "matmul"


@dataclasses.dataclass
class Result:
    """One contender's measurements, or why it has none."""

    step_s: list[float] = dataclasses.field(default_factory=list)
    peak_mib: float = math.nan
    error: str | None = None


def _peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _serve(pipe: Connection, contender: Contender, cfg: ConfigContainer, args: argparse.Namespace) -> None:
    """In a contender's process: answer each request with one step's time and the peak memory so far."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the report alone
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    keep_freed_memory()  # our runtime does this by itself, and any peer could
    device = torch.device("cuda", 0) if args.device == "cuda" else torch.device("cpu")
    clock = time.process_time if args.cpu_time else time.perf_counter
    try:
        pipe.recv()
        idle_mib = _peak_mib(torch.device("cpu")) if args.device == "cpu" else 0
        with contender(cfg, device) as step:
            while True:
                if args.device == "cuda":
                    step()  # takes back the memory that was handed to the others
                began = clock()
                value = step()  # reading it waits for the device
                elapsed = clock() - began
                if not math.isfinite(value):
                    raise ArithmeticError(f"the loss is {value}")
                if args.device == "cuda":
                    torch.cuda.empty_cache()
                pipe.send((elapsed, _peak_mib(device) - idle_mib))
                pipe.recv()
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def _started(contender: Contender, cfg: ConfigContainer, args: argparse.Namespace) -> Iterator[Connection]:
    forks = multiprocessing.get_context("forkserver")
    ours, theirs = forks.Pipe()
    process = forks.Process(target=_serve, args=(theirs, contender, cfg, args))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def measure(cfg: ConfigContainer, args: argparse.Namespace) -> dict[str, Result]:
    """Every contender's result on one model."""
    entrants = contenders(cfg, compiled=not args.no_compile) | {MATMUL: matmul}
    results = {name: Result() for name in entrants}
    with contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(_started(contender, cfg, args)) for name, contender in entrants.items()}
        for turn in range(args.warmup + args.repeats):
            for name in list(pipes)[:: -1 if turn % 2 else 1]:
                try:
                    pipes[name].send("step")
                    reply = pipes[name].recv()
                except (EOFError, ConnectionError):
                    reply = "its process died"
                if isinstance(reply, str):
                    results[name] = Result(error=reply.splitlines()[0])
                    del pipes[name]
                elif turn >= args.warmup:
                    results[name].step_s.append(reply[0])
                    results[name].peak_mib = reply[1]
    return results


def summarize(cfg: ConfigContainer, results: dict[str, Result], device: torch.device) -> dict[str, object]:
    """Ratios of each contender's fastest step, since a shared machine only ever adds time."""
    fastest = {name: min(result.step_s) for name, result in results.items() if not result.error}
    peers = [name for name in fastest if name not in (OURS, MATMUL)]
    if OURS not in fastest or MATMUL not in fastest or not peers:
        sys.exit("\n".join(f"{name} did not run: {result.error}" for name, result in results.items() if result.error))
    best = min(peers, key=fastest.__getitem__)
    tokens = cfg.train.global_batch_size * cfg.model.seq_length
    matmul_rate = matmul_flops(device) / fastest[MATMUL]
    return {
        "ratio_to_best_peer": fastest[best] / fastest[OURS],
        "share_of_matmul_rate": flops_per_token(cfg) * tokens / fastest[OURS] / matmul_rate,
        "memory_ratio_to_leanest_peer": results[OURS].peak_mib / min(results[name].peak_mib for name in peers),
        "best_peer": best,
        "matmul_gflops": matmul_rate / 1e9,
        "contenders": {
            name: {"error": result.error}
            if result.error
            else {"tokens_per_s": tokens / fastest[name], "step_s": result.step_s, "peak_mib": result.peak_mib}
            for name, result in results.items()
            if name != MATMUL
        },
    }


def print_summary(family: str, summary: dict) -> None:
    print(
        f"{family}: {summary['ratio_to_best_peer']:.2f}x the best peer's speed, "
        f"{summary['memory_ratio_to_leanest_peer']:.2f}x the leanest peer's memory, "
        f"{summary['share_of_matmul_rate']:.0%} of the matmul rate ({summary['matmul_gflops']:,.0f} GFLOP/s)"
    )
    for name, row in summary["contenders"].items():
        if "error" in row:
            print(f"  {name:<62} did not run: {row['error']}")
        else:
            spread = f"{min(row['step_s']):.3f} to {max(row['step_s']):.3f} s a step"
            print(f"  {name:<62} {row['tokens_per_s']:>9,.0f} tokens/s  {spread}  {row['peak_mib']:>6,.0f} MiB")
    sys.stdout.flush()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by family")
    parser.add_argument("--device", choices=list(SIZES), default="cpu", help="cuda also takes larger shapes")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], help="default: fp32 on cpu, bf16 on cuda")
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--sequence", type=_positive, help="tokens in a sequence")
    parser.add_argument("--threads", type=_positive, default=torch.get_num_threads(), help="for each contender")
    parser.add_argument("--warmup", type=_positive, default=1, help="steps that are not counted")
    parser.add_argument("--repeats", type=_positive, default=5, help="steps that are counted")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine: count CPU time, on one thread")
    parser.add_argument("--no-compile", action="store_true", help="leave out the peers under torch.compile")
    args = parser.parse_args()
    if args.device == "cuda" and args.cpu_time:
        parser.error("--cpu-time says nothing about a GPU")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if args.cpu_time:
        args.threads = 1
    return args


def main() -> None:
    args = parse_args()
    size = SIZES[args.device]
    size = dataclasses.replace(size, sequence=args.sequence or size.sequence)
    bf16 = args.dtype == "bf16" if args.dtype else args.device == "cuda"
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    # Importing takes longer than a contender's turns. A process that has touched CUDA cannot fork, though.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(["contenders"] if args.device == "cpu" else [])
    summaries = {}
    for family in args.families:
        cfg = benchmark_config(family, size, bf16)
        summaries[family] = summarize(cfg, measure(cfg, args), torch.device(args.device))
        if not args.json:
            print_summary(family, summaries[family])
    if args.json:
        print(json.dumps(summaries, indent=2))


if __name__ == "__main__":
    main()
