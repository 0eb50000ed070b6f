"""What the health, GPU and fabric stages run on a node. Each prints its evidence, so the job's log carries it."""

import json
import platform
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from perf_recipes.accept.health import TOOLS
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.runtime import machine
from perf_recipes.runtime.ranks import Ranks

MODULE = "perf_recipes.accept.probe"
MARK = "perf-recipes accept: "
_HUNG = 124


def main(stage: str, device: str, *words: str) -> int:
    """`health DEVICE`, `gpu DEVICE GPUS SECONDS`, or `fabric DEVICE BYTES COLLECTIVE...`. DEVICE is cuda or cpu."""
    if stage == "health":
        _say(_health(cuda=device == "cuda"))
    elif stage == "gpu":
        from perf_recipes.accept.load import measure

        _say(measure(device, int(words[0]), float(words[1])))
    else:
        return _fabric(device == "cuda", int(words[0]), words[1:])
    return 0


def _say(evidence: dict[str, Any]) -> None:
    print(MARK + json.dumps({"node": machine.node_name(), **evidence}), flush=True)


def _health(*, cuda: bool) -> dict[str, Any]:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return {
        "machine": f"{socket.gethostname()} {boot.read_text(encoding='ascii').strip() if boot.exists() else ''}",
        "uptime_s": time.monotonic(),
        "software": {"Kernel": platform.release()},
        "tools": {name: _output(command) for name, command in TOOLS.items() if cuda},
    }


def _output(command: list[str]) -> tuple[int | None, str]:
    if (program := shutil.which(command[0]) or shutil.which(command[0], path="/usr/sbin:/sbin")) is None:
        return None, ""
    try:
        done = subprocess.run(
            [program, *command[1:]], stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=False
        )
    except subprocess.TimeoutExpired:
        return _HUNG, "no answer in two minutes"
    return done.returncode, (done.stdout or done.stderr).decode(errors="replace")


def _fabric(cuda: bool, largest: int, collectives: tuple[str, ...]) -> int:
    from perf_recipes.fabric.bench import bench
    from perf_recipes.fabric.traffic import Traffic, sweep_sizes

    ranks, sizes = Ranks.from_environment(), sweep_sizes(largest >> (10 if cuda else 6), largest, 4)
    plan = [Traffic(name, [list(range(ranks.world_size))], sizes) for name in collectives]
    bench(plan, ranks, cuda=cuda, iters=10, warmup=3, timeout_s=600 if cuda else 120)
    return 0  # Wrong values are in the log. Failing here could end the first rank before it has printed them.


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (ConfigError, TrainingError) as error:
        sys.exit(f"error: {error}")
