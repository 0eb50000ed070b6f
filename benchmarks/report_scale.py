"""The memory and CPU time of `perf-recipes report` on very large logs, and on files that are no logs.

Linearity is the time for a whole log over four times that for a quarter of it, so 1 is linear.
"""

import argparse
import datetime
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

STEP = (
    "63: [{}] iteration {:8d}/{:8d} | consumed samples: {:12d} | elapsed time per iteration (ms): {:.1f} | throughput "
    "per GPU (TFLOP/s/GPU): 500.0 | learning rate: 3.000000E-04 | global batch size:   512 | lm loss: 2.500000E+00 | "
    "loss scale: 1.0 | grad norm: 1.250 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
NOISE = "12: node01:110:6465 [1] NCCL INFO Channel 00/1 : 1[1] -> 0[0] via P2P/MNNVL\n"


def lines(steps: int, noise: int) -> Iterator[str]:
    chance, now = random.Random(0), datetime.datetime(2026, 1, 1)
    for step in range(1, steps + 1):
        now += datetime.timedelta(milliseconds=(taken := round(chance.uniform(1990, 2010), 1)))
        yield STEP.format(now, step, steps, step * 512, taken) + NOISE * noise


def measure(path: Path) -> tuple[int, str, float, float]:
    """The status, the output, CPU seconds and peak MB."""
    command = [sys.executable, "-m", "perf_recipes.cli", "report", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    size = int(parser.parse_args().gigabytes * 1e9)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for name, chunk in (("a 100 MB line", b"iteration 1" * 90_910), ("100 MB of binary", os.urandom(10**6))):
            with path.open("wb") as raw:
                raw.writelines([chunk] * 100)
            status, output, seconds, peak = measure(path)
            assert status == 2, output
            print(f"{name}: refused in {seconds:.1f} s with {peak:.0f} MB", flush=True)
        for name, noise in (("mostly NCCL's lines", 200), ("step lines alone", 0)):
            times = []
            for share in (4, 1):
                steps = size // share // len(next(lines(1, noise)))
                with path.open("w") as file:
                    file.writelines(lines(steps, noise))
                status, output, seconds, peak = measure(path)
                found = json.loads(output)
                assert (status, found["steps"]) == (0, steps) and abs(found["step_s"] - 2) < 0.002, output
                times.append(seconds)
            print(f"{name}: {seconds:.0f} s, {peak:.0f} MB, linearity {times[1] / times[0] / 4:.2f}", flush=True)


if __name__ == "__main__":
    main()
