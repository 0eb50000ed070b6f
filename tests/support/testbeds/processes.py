"""What the beds share: a folder, servers that are stopped afterwards, and commands that reach only those servers."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path


def wait_for(condition, what, seconds=120):
    """The condition's first true value. `what` may be a function, to describe the state at the time of failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.1)
    return value


class Bed(contextlib.ExitStack):
    def __init__(self, env):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bed-", ignore_cleanup_errors=True)))
        self.env, self.prefix = env, []

    def run(self, *command, input=None, cwd=None, env=None):
        return subprocess.run(
            [*self.prefix, *map(str, command)],
            input=input,
            stdin=subprocess.DEVNULL if input is None else None,
            cwd=cwd,
            env=self.env | (env or {}),
            capture_output=True,
            encoding="utf-8",
        )

    def serve(self, name, *command, gently=False):
        log = self.enter_context((self.folder / f"{name}.out").open("w"))
        server = subprocess.Popen(
            [*self.prefix, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=self.folder,
            env=self.env,
            start_new_session=True,
        )
        self.callback(server.wait)
        self.callback(server.terminate if gently else server.kill)
        return server

    def logs(self):
        return "".join(f"\n{path.name}:\n{path.read_text()[-1500:]}" for path in self.folder.glob("*.out"))
