"""The warm process: it poses as a GPU machine, imports the libraries once, and forks for each rehearsed rank."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal.processes import Job, RehearsalError


def serve(connection: Connection, engine_folder: str, gpu_name: Any) -> None:
    """Answer lists of jobs until the caller hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller hears it too, and stops this process
    signal.signal(signal.SIGTERM, _leave)
    _warm_up(engine_folder, gpu_name)
    while True:
        try:
            jobs, at_once, path = connection.recv()
        except EOFError:
            _leave()
        sys.path += [folder for folder in path if folder not in sys.path]
        connection.send(_fork_each(jobs, at_once, connection))


def _leave(*signal_and_frame: object) -> NoReturn:
    for fork in multiprocessing.active_children():
        fork.terminate()
    os._exit(0)


def _warm_up(engine_folder: str, gpu_name: Any) -> None:
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.disable()
    from perf_recipes.rehearsal import gpu, stand_ins

    gpu.install(gpu_name)
    stand_ins.install(engine_folder)
    import perf_recipes.rehearsal.measure  # noqa: F401 (with it come Megatron-Core and the loop)

    gc.freeze()
    gc.enable()


def _fork_each(jobs: list[bytes], at_once: int, caller: Connection) -> list[bytes]:
    context = multiprocessing.get_context("fork")
    waiting, results = list(enumerate(jobs)), [b""] * len(jobs)
    running: dict[Any, tuple[int, Any]] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            index, job = waiting.pop(0)
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(job, writer), daemon=True)
            process.start()
            writer.close()
            running[reader] = index, process
        ready: Any = wait([caller, *running])[0]
        if ready is caller:  # it has nothing more to say, so it has died
            _leave()
        index, process = running.pop(ready)
        with ready:
            try:
                results[index] = ready.recv_bytes()
            except EOFError:
                process.join()
                message = f"The rehearsal process died with status {process.exitcode}. If it is -9, free some memory."
                results[index] = pickle.dumps(RehearsalError(message))
        process.join()
    return results


def _answer(job: bytes, writer: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        result = pickle.dumps(_run(pickle.loads(job)))
    except Exception as error:
        message = str(error) if isinstance(error, ConfigError) else "".join(traceback.format_exception_only(error))
        result = pickle.dumps(RehearsalError(message.strip(), traceback.format_exc()))
    writer.send_bytes(result)
    os._exit(0)  # tearing a model down takes seconds


def _run(job: Job) -> Any:
    import torch

    from perf_recipes.rehearsal import gpu
    from perf_recipes.rehearsal.ledger import LEDGER
    from perf_recipes.rehearsal.stand_ins import engine
    from perf_recipes.runtime.backends.nvidia.backend import NvidiaBackend
    from perf_recipes.runtime.ranks import Ranks

    cfg, target = job.cfg, job.cfg.target
    os.environ.update({name: str(value) for name, value in cfg.env_vars.items()})
    on_node = min(target.gpus_per_node or target.num_gpus, target.num_gpus)
    ranks = Ranks(job.rank, target.num_gpus, job.rank % on_node, on_node)
    with gpu.posing_as(cfg, ranks):
        engine.forget_gpu()
        return job.function(cfg, NvidiaBackend(cfg, ranks, torch.device("cuda", 0)), LEDGER, *job.args)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])
