"""What `--quantize` does to the loss and the step time of `make demo`: its BF16 recipe against the quantized ones.

Each run is the demo's own: two ranks, 180 steps, on Python's documentation. The loss is the mean of the last 20 steps.
So short a run magnifies any rounding, so each precision is set against BF16 seed by seed, and the mean is given.
Times are medians over steps. On a busy machine, read the CPU time, which is the first rank's.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from perf_recipes import train
from perf_recipes.runtime.ranks import Ranks

RECIPE = "deepseek_v3_pretrain_256gpu_gb300_"
LAST_STEPS = 20
KEYS = ("loss", "step_s", "cpu_s")


class CpuClock:
    def __init__(self):
        self.readings = []

    def on_train_step_end(self, context):
        self.readings.append(time.process_time())


def train_one_rank(folder, words):
    clock = CpuClock()
    records = train(words, folder / "run", callbacks=[clock])
    if Ranks.from_environment().is_first:
        figures = {
            "loss": statistics.fmean(record.loss for record in records[-LAST_STEPS:]),
            "step_s": statistics.median(record.step_s for record in records),
            "cpu_s": statistics.median(after - before for before, after in itertools.pairwise(clock.readings)),
            "curve": [statistics.fmean(one.loss for one in part) for part in itertools.batched(records, LAST_STEPS)],
        }
        (folder / "figures.json").write_text(json.dumps(figures))


def measure(precision, steps, overrides):
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "python-docs.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        has_recipe = precision in ("bf16", "fp8cs", "fp8mx", "nvfp4")
        words = [RECIPE + precision] if has_recipe else [RECIPE + "fp8cs", "-c", precision]
        words += ["--proxy", "local", "--data", "text", "--dataset_paths", str(text), "--max_steps", str(steps)]
        words += ["--quantize"] * (precision != "bf16") + overrides
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, "--nproc-per-node=2", "--", __file__, "--rank-of", scratch, *words]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path(scratch, "figures.json").read_text())


def summarize(runs, plain):
    """One precision's runs, each over the unquantized one of its seed."""
    ratios = {key: [run[key] / base[key] for run, base in zip(runs, plain, strict=True)] for key in KEYS}
    losses = ratios["loss"]
    return {
        **{key: statistics.fmean(run[key] for run in runs) for key in KEYS},
        **{f"{key}_ratio": statistics.fmean(values) for key, values in ratios.items()},
        "loss_ratio_error": statistics.stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else None,
        "loss_ratios": losses,
        "runs": runs,
    }


def main():
    if sys.argv[1:2] == ["--rank-of"]:
        return train_one_rank(Path(sys.argv[2]), sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["fp8mx", "nvfp4"], help="also fp8cs, fp8ds and fp8sc")
    parser.add_argument("--steps", type=int, default=180)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1234, 1, 2, 3, 4])
    parser.add_argument("--fp32", action="store_true", help="the rest of the model in FP32, as `make demo` has it")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    runs = {precision: [] for precision in ("bf16", *args.precisions)}
    for seed, precision in itertools.product(args.seeds, runs):
        run = measure(precision, args.steps, [f"rng.seed={seed}"] + ["mixed_precision.bf16=false"] * args.fp32)
        runs[precision].append(run)
        curve = " ".join(f"{loss:.3f}" for loss in run["curve"])
        print(f"seed {seed}, {precision}: {run['step_s']:.3f} s a step; by {LAST_STEPS} steps {curve}", file=sys.stderr)
    rows = {precision: summarize(found, runs["bf16"]) for precision, found in runs.items()}
    if args.json:
        return print(json.dumps(rows))
    for precision, row in rows.items():
        error = f", standard error {row['loss_ratio_error']:.2%}" if row["loss_ratio_error"] else ""
        print(
            f"{precision:6} loss {row['loss']:.4f} ({row['loss_ratio'] - 1:+.2%}{error})   step {row['step_s']:.3f} s "
            f"({row['step_s_ratio']:.2f}x)   CPU time {row['cpu_s']:.3f} s ({row['cpu_s_ratio']:.2f}x)"
        )


if __name__ == "__main__":
    main()
