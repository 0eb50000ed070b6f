"""Following a Slurm job: its state from squeue, and its log from the shared folder."""

import contextlib
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.launch.submit import answer_of
from perf_recipes.launch.submitted import Ending, Submitted

_FAILED = ("FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "PREEMPTED")
ENDED = ("COMPLETED", *_FAILED)
FORGOTTEN = "FORGOTTEN"
_LONGEST_PAUSE = 15  # Everyone shares the controller.


def watch(job: Submitted) -> Generator[str, None, Ending]:
    """The lines of its log, among which is one for each change of state, until it ends."""
    log, began, due, said = _Tail(Path(job.log or "")), time.monotonic(), 0.0, ""
    while True:
        if (now := time.monotonic()) >= due:
            state, reason = state_of(job.job)
            due = now + min(1 + (now - began) / 60, _LONGEST_PAUSE)
            if state in (*ENDED, FORGOTTEN):
                break
            if (words := f"Job {job.job} is {state}{f' ({reason})' * (reason not in ('', 'None'))}.\n") != said:
                yield (said := words)
        yield from log.lines()
        time.sleep(0.25)
    time.sleep(1)  # for the last lines to reach this host
    yield from log.lines(last=True)
    if state == FORGOTTEN:
        return Ending(None, f"Slurm no longer has a record of job {job.job}")
    return Ending(state == "COMPLETED", f"Job {job.job} ended as {state}")


def state_of(number: str) -> tuple[str, str]:
    """A controller that does not answer has not ended the job."""
    try:
        answer = answer_of(["squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%T|%r"]).strip()
    except TrainingError as error:
        if "Invalid job id" not in str(error):
            return "in an unknown state, as Slurm is unreachable", str(error).rpartition("\n")[2]
        answer = ""
    if not answer:  # Minutes after its end, only the accounts have it.
        with contextlib.suppress(TrainingError, ConfigError):
            answer = answer_of(["sacct", "--noheader", "-XP", f"--jobs={number}", "--format=State"]).strip()
        answer = next((word for word in answer.split()[:1] if word in ENDED), FORGOTTEN)
    state, _, reason = answer.splitlines()[0].partition("|")
    return state, reason


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def lines(self, *, last: bool = False) -> Iterator[str]:
        """It is opened each time, which is when NFS looks for new data."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n") or (line and last):
                self._offset += len(line)
                yield line.decode(errors="replace").removesuffix("\n") + "\n"
