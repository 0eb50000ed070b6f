"""A job on this machine, with processes as nodes. Like a scheduler's, it outlives the command that started it."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from perf_recipes.files.locks import try_lock
from perf_recipes.runtime.machine import NODE

PID, _STATUS, _LOCK = "pid", "status", ".running"
_TIMED_OUT = 124


@dataclass(frozen=True, slots=True)
class Order:
    """A module with its arguments, and the node of each rank."""

    words: list[str]
    nodes: list[str]
    seconds: int


def start(order: Order, folder: Path, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """The job inherits a lock, which shows that it runs from before it exists until it has gone."""
    with (folder / _LOCK).open("w") as lock, (folder / "job.log").open("ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [sys.executable, "-m", __name__, str(folder), json.dumps(asdict(order))]
        job = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    (folder / PID).write_text(str(job.pid), encoding="ascii")
    return job


def is_running(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open() as lock:
            return not try_lock(lock, shared=True)
    except FileNotFoundError:
        return False


def status(folder: Path) -> int | None:
    """`None` unless it has ended by itself."""
    try:
        return int((folder / _STATUS).read_text(encoding="ascii"))
    except (OSError, ValueError):
        return None


def _supervise(order: Order) -> int:
    """The first rank to fail ends the others."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    count, ranks, until = len(order.nodes), [], time.monotonic() + order.seconds
    for rank, node in enumerate(order.nodes):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, NODE: node}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env = os.environ | {name: str(value) for name, value in place.items()}
        ranks.append(subprocess.Popen([sys.executable, "-u", "-m", *order.words], env=env))
    while None in (statuses := [one.poll() for one in ranks]) and not any(statuses) and time.monotonic() < until:
        time.sleep(0.1)
    for one in ranks:
        one.kill()
        one.wait()
    return next(filter(None, statuses), _TIMED_OUT if None in statuses else 0)


if __name__ == "__main__":
    Path(sys.argv[1], _STATUS).write_text(str(_supervise(Order(**json.loads(sys.argv[2])))), encoding="ascii")
