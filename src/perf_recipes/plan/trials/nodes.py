"""Running each trial on all the nodes of a job. The first node gives the orders, through torch's key-value store.

The store, and not the run folder, because a network file system may hide a new file from another node for a minute.
"""

import contextlib
import datetime
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from perf_recipes.config import to_yaml
from perf_recipes.errors import TrainingError
from perf_recipes.plan.trials.options import Runnable
from perf_recipes.plan.trials.running import Exit, outcome_of, supervise, trial_words
from perf_recipes.plan.trials.surrogate import Outcome

_GRACE_S = 10
"""What a node has to fail by itself and say why, once another has failed."""
_ANSWER_S = 300
"""What a node has to clear up after a trial."""


class Order(NamedTuple):
    """A trial, as every node is told of it. `{recipe}` in the command is a file that holds `recipe`."""

    command: list[str]
    recipe: str
    variables: dict[str, str]
    folder: str
    seconds: float


class Node:
    """One of a job's nodes. It waits for the others for at most `seconds`, and then for each order as long."""

    def __init__(self, index: int, count: int, host: str, port: int, seconds: float) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self.index, self.count, self._orders, self._grace_s = index, count, 0, _GRACE_S
        with _talking("The job's nodes did not all start"):
            self._store: Any = TCPStore(host, port, count, index == 0, datetime.timedelta(seconds=max(seconds, 1)))

    def run(self, runnable: Runnable, folder: Path, seconds: float) -> Outcome:
        """On the first node: run a trial on all."""
        with socket.create_server(("127.0.0.1", 0)) as free:  # The last trial's port may still be closing.
            variables = {"PET_MASTER_PORT": str(free.getsockname()[1])}
        variables |= {name: str(value) for name, value in runnable.config.env_vars.items()}
        out = str(folder).replace("$", "$$")  # torchrun reads each word as a template
        command = ["-m", "perf_recipes.cli.torchrun", "--module", "--", "perf_recipes.cli.run_script"]
        command += ["--recipe={recipe}", f"--out={out}", *trial_words(runnable)]
        return outcome_of(folder, self.lead(Order(command, to_yaml(runnable.config), variables, str(folder), seconds)))

    def lead(self, order: Order) -> list[Exit]:
        """On the first node: have every node's Python carry out an order, and collect how each ended."""
        with _talking("A node stopped answering"):
            self._store.set(f"order/{self._orders + 1}", json.dumps(order))
            self._obey(order)
            keys = [f"exit/{self._orders}/{index}" for index in range(self.count)]
            self._store.wait(keys, datetime.timedelta(seconds=order.seconds + _ANSWER_S))
            return [Exit(*json.loads(self._store.get(key))) for key in keys]

    def dismiss(self) -> None:
        """On the first node: let the others end, and keep the store until they have heard."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"order/{self._orders + 1}", "null")
            keys = [f"gone/{index}" for index in range(1, self.count)]
            self._store.wait(keys, datetime.timedelta(seconds=self._grace_s))

    def follow(self) -> None:
        """On any other node: carry out orders until there are no more."""
        with _talking("The first node stopped answering"):
            while order := json.loads(self._store.get(f"order/{self._orders + 1}")):
                self._obey(Order(*order))
            self._store.set(f"gone/{self.index}", "")

    def _obey(self, order: Order) -> None:
        self._orders += 1
        failed, heard = f"failed/{self._orders}", list[float]()

        def must_stop() -> bool:
            if not heard and self._store.check([failed]):
                heard.append(time.monotonic())
            return bool(heard) and time.monotonic() > heard[0] + self._grace_s

        with tempfile.TemporaryDirectory() as scratch:
            (recipe := Path(scratch, "recipe.yaml")).write_text(order.recipe, encoding="utf-8")
            words = [f"--recipe={recipe}" if word == "--recipe={recipe}" else word for word in order.command]
            env = os.environ | order.variables | {"PET_NODE_RANK": str(self.index)}
            log = Path(order.folder, f"node-{self.index}.log")
            ended = supervise([sys.executable, *words], log, order.seconds, env, must_stop)
        if ended.status:
            if heard and not ended.out_of_memory:  # It followed another node's failure.
                ended = ended._replace(distance=ended.distance + 100)
            self._store.set(failed, "")
        self._store.set(f"exit/{self._orders}/{self.index}", json.dumps(ended))


@contextlib.contextmanager
def _talking(what: str) -> Iterator[None]:
    from torch.distributed import DistError

    try:
        yield
    except DistError as error:
        cause = str(error).partition("\n")[0]
        raise TrainingError(f"{what} ({cause}). Submit the same command with the same --out to resume.") from None
