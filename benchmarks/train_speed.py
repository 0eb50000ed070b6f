"""Time whole optimizer steps of the portable backend beside Transformers, torchtitan and stock Megatron-Core.

docs/speed.md gives the method.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import re
import statistics
import sys
import warnings

with warnings.catch_warnings(action="ignore"):  # Megatron-Core warns of each optional library that is absent
    import torch
    from contenders import OURS, contenders, matmul, matmul_flops
from shapes import FAMILIES, SIZES, benchmark_config
from turns import Result, Rules, stepping, take_turns

from perf_recipes.config import ConfigContainer, flops_per_token

MATMUL = "matmul"


def measure(cfg: ConfigContainer, args: argparse.Namespace) -> dict[str, Result]:
    """Every contender's result on one model."""
    entrants = contenders(cfg, compiled=not args.no_compile) | {MATMUL: matmul}
    loops = {name: functools.partial(stepping, contender) for name, contender in entrants.items()}
    loops = {name: loop for name, loop in loops.items() if name in (OURS, MATMUL) or re.search(args.peers, name)}
    rules = Rules(args.device, args.threads, args.warmup, args.repeats, args.cpu_time, args.device == "cpu")
    return take_turns(loops, cfg, rules)


def summarize(cfg: ConfigContainer, results: dict[str, Result], device: torch.device) -> dict[str, object]:
    """Ratios of each contender's median step."""
    median = {name: statistics.median(result.step_s) for name, result in results.items() if not result.error}
    peers = [name for name in median if name not in (OURS, MATMUL)]
    if OURS not in median or MATMUL not in median or not peers:
        sys.exit("\n".join(f"{name} did not run: {result.error}" for name, result in results.items() if result.error))
    best = min(peers, key=median.__getitem__)
    tokens = cfg.train.global_batch_size * cfg.model.seq_length
    matmul_rate = matmul_flops(device) / median[MATMUL]
    return {
        "ratio_to_best_peer": median[best] / median[OURS],
        "share_of_matmul_rate": flops_per_token(cfg) * tokens / median[OURS] / matmul_rate,
        "memory_ratio_to_leanest_peer": results[OURS].peak_mib / min(results[name].peak_mib for name in peers),
        "memory_ratio_to_best_peer": results[OURS].peak_mib / results[best].peak_mib,
        "best_peer": best,
        "matmul_gflops": matmul_rate / 1e9,
        "contenders": {
            name: {"error": result.error}
            if result.error
            else {"tokens_per_s": tokens / median[name], "step_s": result.step_s, "peak_mib": result.peak_mib}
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
    parser.add_argument("--vocabulary", type=_positive, help="words in the vocabulary")
    parser.add_argument("--threads", type=_positive, default=torch.get_num_threads(), help="for each contender")
    parser.add_argument("--warmup", type=_positive, default=1, help="steps that are not counted")
    parser.add_argument("--repeats", type=_positive, default=5, help="steps that are counted")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine: count CPU time, on one thread")
    parser.add_argument("--peers", default="", metavar="PATTERN", help="only the peers whose names match")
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
    size = dataclasses.replace(size, vocabulary=args.vocabulary or size.vocabulary)
    bf16 = args.dtype == "bf16" if args.dtype else args.device == "cuda"
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(["contenders"])  # importing takes longer than a contender's turns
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
