"""Constructed nccl-tests output, in the layout of version 2.17."""

import json
import statistics
from pathlib import Path

import pytest

from perf_recipes.cli import main

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "contracts").exists(), reason="needs the shared logs and guides")
GIB = 2**30


def nccl_log(rates, *, hosts=("a1",), each=8, gpu="NVIDIA H100 80GB HBM3", collective="all_reduce", wrong=0):
    """`rates` maps sizes in GiB to bus bandwidths."""
    ranks = len(hosts) * each
    lines = [
        "# nccl-tests version 2.17.8 nccl-headers=22902 nccl-library=22902",
        f"# Collective test starting: {collective}_perf",
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 17179869184 step: 2(factor) warmup iters: 5 iters: 20 validation: 1",
        *(
            f"#  Rank {r:2} Group  0 Pid {77 + r} on {hosts[r // each]} device  0 [0000:1{r % each}:00] {gpu}"
            for r in range(ranks)
        ),
        "#       size   count   type   redop   root   time   algbw   busbw  #wrong   time   algbw   busbw  #wrong",
    ]
    for gib, busbw in rates.items():
        size, algbw = int(gib * GIB), busbw / (2 * (ranks - 1) / ranks if collective == "all_reduce" else 1)
        half = f"  {size / algbw / 1e3:7.1f}  {algbw:6.2f}  {busbw:6.2f}  {wrong:6}"
        lines.append(f"{size:12}  {size // 4:12}     float     sum      -1{half}{half}")
    lines.append(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}")
    return "\n".join([*lines, f"# Avg bus bandwidth    : {statistics.fmean(rates.values()):g} ", "#", ""])


def fabric_json(capsys, *words):
    """The status and the JSON of a `perf-recipes fabric` command."""
    status = main(["fabric", *map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)
