"""`make rehearse-all`: every pipeline stage of each named recipe at full size, held to the analytic counts."""

import argparse
import sys

from comparison.sets import DOCUMENTED
from support.rehearsals import GUIDE, every_stage, flops_ratio, memory_error, parameters_missing

from perf_recipes.rehearsal import rehearse
from perf_recipes.rehearsal.wheel import DEFAULT_VERSION
from perf_recipes.resolve import resolve

MAX_SECONDS, MAX_GIB = 120, 4


def faults(cfg, result):
    stages = cfg.model.pipeline_model_parallel_size
    if missing := parameters_missing(cfg, result):
        yield f"{missing:,} parameters are missing"
    if abs(flops_ratio(cfg, result) - 1) > 0.01:
        yield "FLOPs are more than 1% from the formula"
    if abs(memory_error(cfg, result)) > 0.03:
        yield "the memory model is more than 3% from the live tensors"
    if not {(stage, stage + 1) for stage in range(stages - 1)} <= set(result.matched_stages):
        yield "some neighbouring stages exchange nothing"
    for rank in result.ranks:
        if cfg.model.cuda_graph_impl == "full_iteration" and rank.host_reads:
            yield f"rank {rank.rank} reads on the host in forward or backward"
        if cfg.model.cuda_graph_impl != "none" and not rank.graph_replays:
            yield f"rank {rank.rank} replays no graph"
        if rank.rehearsal_cpu_s > MAX_SECONDS or rank.rehearsal_host_gib > MAX_GIB:
            yield f"rank {rank.rank} takes more than {MAX_SECONDS} s or {MAX_GIB} GiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=[*DOCUMENTED, "guide"])
    parser.add_argument("--te", default=DEFAULT_VERSION)
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    print(f"{'':52} FLOPs/formula  peak GiB  model | slowest rank: CPU s  host GiB")
    failed = 0
    for name in args.recipes:
        resolution = resolve(GUIDE.split() if name == "guide" else [name])
        cfg = resolution.config
        result = rehearse(resolution, every_stage(cfg), te=args.te, processes=args.processes)
        problems = [error.message for error in result.errors] or list(faults(cfg, result))
        failed += bool(problems)
        line = f"{name:52}"
        if result.ok:
            peak, seconds, gib = (
                max(getattr(rank, figure) for rank in result.ranks)
                for figure in ("peak_gib", "rehearsal_cpu_s", "rehearsal_host_gib")
            )
            line += f" {flops_ratio(cfg, result):13.4f} {peak:9.1f} {memory_error(cfg, result):+6.1%}"
            line += f" {seconds:21.0f} {gib:9.1f}"
        print(line, *(f"\n  FAILED: {problem}" for problem in problems), flush=True)
    print(f"{len(args.recipes) - failed} of {len(args.recipes)} passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
