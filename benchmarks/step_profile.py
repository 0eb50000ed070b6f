"""Where a CPU step of the portable backend goes, on the models of `train_speed.py`, by PyTorch's profiler.

Each operation counts its own time, less that of the operations it calls.
"""

import argparse
import collections
import logging
import re
import time
import warnings

with warnings.catch_warnings(action="ignore"):  # Megatron-Core warns of each optional library that is absent
    import torch
    from contenders import OURS, contenders
from shapes import FAMILIES, SIZES, benchmark_config

KINDS = {
    "matmuls": r"aten::(mm|addmm_?|bmm|baddbmm_?)$|mkldnn::",
    "optimizer": r"aten::(_fused_adam|_foreach)",
    "compiled kernels": r"## Call CompiledFxGraph",
    "other operations": r"aten::",
    "Python and autograd": r"",
}
WARMUP, STEPS = 2, 4


def profile(family: str, bf16: bool) -> tuple[float, collections.Counter[str]]:
    """A step's seconds, and each operation's."""
    cfg = benchmark_config(family, SIZES["cpu"], bf16)
    with contenders(cfg, compiled=False)[OURS](cfg, torch.device("cpu")) as step:
        for _ in range(WARMUP):
            step()
        with torch.profiler.profile() as profiler:
            began = time.perf_counter()
            for _ in range(STEPS):
                step()
            step_s = (time.perf_counter() - began) / STEPS
    seconds = {event.key: event.self_cpu_time_total / 1e6 / STEPS for event in profiler.key_averages()}
    return step_s, collections.Counter(seconds | {"outside any operation": step_s - sum(seconds.values())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--top", type=int, default=0, help="also list this many of the longest operations")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for family in args.families:
        torch.compiler.reset()
        step_s, operations = profile(family, args.dtype == "bf16")
        kinds = dict.fromkeys(KINDS, 0.0)
        for name, seconds in operations.items():
            kinds[next(kind for kind, pattern in KINDS.items() if re.match(pattern, name))] += seconds
        print(f"{family}: {step_s:.3f} s;", ", ".join(f"{kind} {part / step_s:.0%}" for kind, part in kinds.items()))
        for name, seconds in operations.most_common(args.top):
            print(f"  {seconds * 1000:7.1f} ms  {name}")


if __name__ == "__main__":
    main()
