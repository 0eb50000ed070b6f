"""Each rehearsed rank gets a fresh process, forked from one that has already imported the libraries.

A rehearsal rewrites parts of torch for good, so it never runs in the caller's process.
"""

import atexit
import importlib.util
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.gpus import GpuName
from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal import wheel

_MAX_WARM = 4
_FOR_PORTABLE = ("torch", "megatron.core", "einops")
_NEEDED = (*_FOR_PORTABLE, "triton", "onnx", "onnxscript", "pydantic")

# Transformer Engine reads its other variables while it is imported, so they decide which warm process serves.
_READ_ON_USE = (
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "NVTE_BWD_LAYERNORM_SM_MARGIN",
    "NVTE_FWD_LAYERNORM_SM_MARGIN",
    "NVTE_NORM_BWD_USE_CUDNN",
    "NVTE_NORM_FWD_USE_CUDNN",
    "NVTE_USE_FAST_MATH",
)


@dataclass(frozen=True, slots=True)
class Job:
    """A call of `function(cfg, backend, ledger, *args)` as one rank of the config's job."""

    cfg: ConfigContainer
    rank: int
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()


class RehearsalError(RuntimeError):
    """A rehearsed rank raised. The message is that exception's, and `trace` is its traceback."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message, trace)
        self.message, self.trace = message, trace

    def __str__(self) -> str:
        return self.message


def run_in_rehearsal(
    cfg: ConfigContainer, rank: int, function: Callable[..., Any], *args: Any, te: str = wheel.DEFAULT_VERSION
) -> Any:
    """What `function(cfg, backend, ledger, *args)` returns in a rehearsal process. It must be importable."""
    (result,) = run_jobs([Job(cfg, rank, function, args)], te)
    if isinstance(result, RehearsalError):
        result.add_note(result.trace)
        raise result
    return result


def run_jobs(jobs: Sequence[Job], te: str, at_once: int = 1, preload: str | None = None) -> list[Any]:
    """The result or the `RehearsalError` of each job. Their configs must have one `warm_process`.

    `preload` names a module that is slow to import. Jobs that name one get a warm process of their own, which has.
    """
    with _lock:
        server = _server_for(jobs[0].cfg, te, preload)
        try:
            server.connection.send(([pickle.dumps(job) for job in jobs], at_once, sys.path, preload))
            if isinstance(results := server.connection.recv(), ConfigError):
                raise results
            return [pickle.loads(result) for result in results]
        except (EOFError, ConnectionError):
            server.stop()
            raise RehearsalError("The rehearsal process ended early; see its error above.") from None
        except BaseException:  # Ctrl-C, after which its answer would reach the wrong question
            server.stop()
            raise


class _Server:
    def __init__(self, arguments: Sequence[str], variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NVTE_")}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "perf_recipes.rehearsal.server", str(theirs.fileno()), *arguments],
                env=inherited | variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # the caller's may be JSON
            )
        self.connection = Connection(ours.detach())

    def stop(self) -> None:
        self.connection.close()
        self.process.terminate()
        self.process.wait()


_lock = threading.Lock()
_servers: dict[tuple[object, ...], _Server] = {}


def gpu_of(cfg: ConfigContainer) -> GpuName:
    """The GPU to pose as."""
    if cfg.target.gpu is None:
        raise ConfigError(
            f"A rehearsal requires a GPU type to simulate. Add -g with one of {', '.join(GPUS)}.", ["target.gpu"]
        )
    return cfg.target.gpu


def warm_process(cfg: ConfigContainer) -> tuple[int, tuple[tuple[str, str], ...]]:
    """The GPU's generation and the variables read on import. Configs that agree on them share a warm process."""
    variables = {
        name: str(value)
        for name, value in (dict(os.environ) | cfg.env_vars).items()
        if name.startswith("NVTE_") and name not in _READ_ON_USE
    }
    return GPUS[gpu_of(cfg)].compute_capability[0], tuple(sorted(variables.items()))


def _server_for(cfg: ConfigContainer, te: str, preload: str | None) -> _Server:
    portable = cfg.target.backend == "portable"  # whose process poses as nothing, and loads no Transformer Engine
    generation, variables = (0, ()) if portable else warm_process(cfg)
    if absent := [name for name in (_FOR_PORTABLE if portable else _NEEDED) if not _is_installed(name)]:
        raise ConfigError(f"A rehearsal needs {', '.join(absent)}. Install this package with its [rehearse] extra.")
    folder = "" if portable else str(wheel.fetch(te))
    key = (folder, generation, variables, preload)
    server = _servers.pop(key, None)
    if server is None or server.process.poll() is not None:
        while len(_servers) >= _MAX_WARM:
            _servers.pop(next(iter(_servers))).stop()
        server = _Server([folder, "" if portable else gpu_of(cfg)], dict(variables))
    _servers[key] = server  # last, as the most recently used
    return server


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


@atexit.register
def _stop_all() -> None:
    while _servers:
        _servers.popitem()[1].stop()
