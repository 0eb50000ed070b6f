"""What a forked rank does in the tests of `fabric bench`."""

import contextlib
import io
import os

import torch.distributed as dist

from perf_recipes.cli import main


def run_bench(ranks, words, fault=None):
    """The status and output of the command. On the last rank, `fault` spoils the result of an all-to-all."""
    host, port = ranks.rendezvous
    os.environ.update(RANK=str(ranks.rank), WORLD_SIZE=str(ranks.world_size), MASTER_ADDR=host, MASTER_PORT=str(port))
    exchange = dist.all_to_all_single

    def spoilt(received, sent, group):
        exchange(received, sent, group=group)
        received[-1] += 1

    if fault and ranks.is_last:
        dist.all_to_all_single = spoilt
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["fabric", "bench", "--device", "cpu", "--iters", "2", *words]), output.getvalue()
