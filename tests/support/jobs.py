"""Whole runs, as separate processes with their own statuses, forked from a warm process to skip the imports."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from torch.distributed.checkpoint import load
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from perf_recipes.config import save_config
from perf_recipes.runtime.checkpoints import store
from perf_recipes.runtime.checkpoints.reader import reader
from support import faulty_rank
from support.runs import FORKS, free_port


def _enter(output, environment):
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _rank(output, environment, words):
    _enter(output, environment)
    faulty_rank.main(words)


def _torchrun(output, environment, ranks, words):
    _enter(output, environment)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--shutdown-timeout=3"]
    if os.environ.get("COLD_START"):
        command = [sys.executable, "-m", "torch.distributed.run", *options, "--", faulty_rank.__file__, *words]
        os.execv(sys.executable, command)
    torch.distributed.run.main([*options, "--run-path", "--start-method=fork", "--", faulty_rank.__file__, *words])


class Job:
    """Under torchrun or, as under srun, one bare process for each rank."""

    def __init__(self, words, ranks=1, fault="", torchrun=False):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the job)
        words, environment = list(map(str, words)), {"FAULT": fault}
        if torchrun:
            self.processes = [FORKS.Process(target=_torchrun, args=(self._output.name, environment, ranks, words))]
        else:
            environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())}
            places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
            self.processes = [
                FORKS.Process(target=_rank, args=(self._output.name, environment | place, words)) for place in places
            ]
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return Path(self._output.name).read_text(errors="replace")

    def wait(self, ranks=None, timeout=120):
        """The statuses of `ranks`, or of all. Whatever still runs after that is killed."""
        awaited = [self.processes[rank] for rank in ranks] if ranks else self.processes
        try:
            for process in awaited:
                process.join(timeout)
                assert process.exitcode is not None, f"the job did not end:\n{self.output}"
        finally:
            self.kill()
        return [process.exitcode for process in awaited]

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                for child in _descendants(process.pid):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
        for process in self.processes:
            process.join()


def _descendants(pid):
    """A rank may end by itself at any moment once another has been killed."""
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def command(cfg, out, *words, ranks=1):
    """The words that run a config object."""
    cfg.target.num_gpus = cfg.target.gpus_per_node = ranks
    save_config(cfg, recipe := out.with_suffix(".yaml"))
    return ["--recipe", recipe, "--out", out, *words]


def finish(cfg, out, *words, ranks=1, status=0, **options):
    """Run to the end, and return what was printed."""
    job = Job(command(cfg, out, *words, ranks=ranks), ranks, **options)
    assert set(job.wait(timeout=120 + 5 * cfg.train.train_iters)) == {status}, job.output
    return job.output


def tensors(run):
    """Every tensor of the newest checkpoint, weights and optimizer state alike."""
    files = reader(store.find(run))
    entries = files.read_metadata().state_dict_metadata.items()
    found = {
        k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in entries if isinstance(v, TensorStorageMetadata)
    }
    load(found, storage_reader=files, no_dist=True)
    return found


def assert_identical(run, other):
    first, second = tensors(run), tensors(other)
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []
