"""Train in this process, or on several ranks forked from one warm process."""

import contextlib
import multiprocessing
import socket
import traceback
from multiprocessing.connection import wait

import torch

from perf_recipes.runtime.backends.nvidia.backend import NvidiaBackend
from perf_recipes.runtime.backends.portable.backend import PortableBackend
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.trainer import training

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["support.runs", "support.preloaded"]
)  # importing torch and Megatron-Core takes ten seconds


@contextlib.contextmanager
def trainer(cfg, device="cpu", ranks=None):
    """A trainer for a resolved config, on the backend that it names."""
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    backend = NvidiaBackend if cfg.target.backend == "nvidia" else PortableBackend
    with training(cfg, backend(cfg, ranks or Ranks(), device)) as started:
        yield started


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_rank(pipe, function, ranks, args):
    torch.set_num_threads(1)
    try:
        pipe.send((True, function(ranks, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def on_ranks(world_size, function, *args, timeout=180):
    """Each rank's result of `function(ranks, *args)`. The function must be importable, so put it under support/."""
    rendezvous = ("127.0.0.1", free_port())
    pipes, processes = {}, []
    for rank in range(world_size):
        receiver, sender = FORKS.Pipe(duplex=False)
        ranks = Ranks(rank, world_size, rank, world_size, rendezvous)
        processes.append(FORKS.Process(target=_run_rank, args=(sender, function, ranks, args), daemon=True))
        processes[-1].start()
        sender.close()
        pipes[receiver] = rank
    results = {}
    try:
        while pipes:
            ready = wait(list(pipes), timeout)
            assert ready, f"ranks {sorted(pipes.values())} did not finish in {timeout} s"
            for pipe in ready:
                rank = pipes.pop(pipe)
                succeeded, results[rank] = pipe.recv()
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(world_size)]
