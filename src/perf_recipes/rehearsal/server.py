"""The warm process: it poses as a GPU machine, imports the libraries once, and forks for each rehearsed rank."""

import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal import wheel
from perf_recipes.rehearsal.processes import Job, RehearsalError
from perf_recipes.runtime import machine


def serve(connection: Connection, engine_folder: str, gpu_name: Any) -> None:
    """Answer lists of jobs until the caller hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller hears it too, and stops this process
    signal.signal(signal.SIGTERM, _leave)
    try:
        _warm_up(engine_folder, gpu_name)
    except Exception as error:
        connection.recv()
        connection.send(_cannot_start(error, engine_folder))
        _leave()
    while True:
        try:
            jobs, at_once, path, preload = connection.recv()
        except EOFError:
            _leave()
        sys.path += [folder for folder in path if folder not in sys.path]
        if preload and preload not in sys.modules:
            importlib.import_module(preload)
            gc.freeze()
        connection.send(_fork_each(jobs, at_once, connection))


def _cannot_start(error: Exception, engine_folder: str) -> ConfigError:
    """No config has been seen yet, so this says nothing of what the cluster would do."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return ConfigError(
        f"The rehearsal cannot load {Path(engine_folder).name} under torch {machine.version_of('torch')}: "
        f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno}). This is a problem with the "
        f"rehearsal's environment, not with your config. Use --te {wheel.DEFAULT_VERSION}, and the torch that this "
        "package's [rehearse] extra installs.",
        ["--te"],
    )


def _leave(*signal_and_frame: object) -> NoReturn:
    for fork in multiprocessing.active_children():
        fork.terminate()
    os._exit(0)


def _warm_up(engine_folder: str, gpu_name: Any) -> None:
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.disable()
    if gpu_name:
        from perf_recipes.rehearsal import gpu, stand_ins

        gpu.install(gpu_name)
        stand_ins.install(engine_folder)
    # With either come Megatron-Core and the rest of what a job needs.
    importlib.import_module(f"perf_recipes.{'rehearsal.measure' if gpu_name else 'runtime.backends.portable.backend'}")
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
                message = (
                    f"The rehearsal process died with status {process.exitcode}. Status -9 usually means that this "
                    "machine ran out of memory."
                )
                results[index] = pickle.dumps(RehearsalError(message))
        process.join()
    return results


def _answer(job: bytes, writer: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        result = pickle.dumps(
            _run_portable(loaded) if (loaded := pickle.loads(job)).cfg.target.backend == "portable" else _run(loaded)
        )
    except Exception as error:
        message = str(error) if isinstance(error, ConfigError) else "".join(traceback.format_exception_only(error))
        result = pickle.dumps(RehearsalError(message.strip(), traceback.format_exc()))
    writer.send_bytes(result)
    os._exit(0)  # tearing a model down takes seconds


def _run_portable(job: Job) -> Any:
    import torch

    from perf_recipes.runtime.backends.portable.backend import PortableBackend
    from perf_recipes.runtime.ranks import Ranks

    backend = PortableBackend(job.cfg, Ranks(), torch.device("cpu"))
    with backend.active():
        return job.function(job.cfg, backend, None, *job.args)


def _run(job: Job) -> Any:
    import torch

    from perf_recipes.rehearsal import gpu
    from perf_recipes.rehearsal.ledger import LEDGER
    from perf_recipes.rehearsal.stand_ins import engine
    from perf_recipes.runtime.backends.nvidia.backend import NvidiaBackend
    from perf_recipes.runtime.environment import exported
    from perf_recipes.runtime.ranks import Ranks

    cfg, target = job.cfg, job.cfg.target
    on_node = min(target.gpus_per_node or target.num_gpus, target.num_gpus)
    ranks = Ranks(job.rank, target.num_gpus, job.rank % on_node, on_node)
    with exported(cfg.env_vars), gpu.posing_as(cfg, ranks):
        engine.forget_gpu()
        return job.function(cfg, NvidiaBackend(cfg, ranks, torch.device("cuda", 0)), LEDGER, *job.args)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])
