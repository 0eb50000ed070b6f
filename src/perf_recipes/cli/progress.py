"""Pass a job's output on and, on a terminal, keep a progress bar beneath it."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_TAIL_BYTES = 4096


def follow(output: Iterable[str], metrics: Path | None, steps: int) -> None:
    """Print `output` until it ends. The bar reads `metrics`, so it moves on steps that log no line too."""
    if metrics is None or not sys.stdout.isatty():
        for line in output:
            print(line, end="", flush=True)
        return

    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    began, ended = time.time(), threading.Event()
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("starting", total=steps)

        def advance() -> None:
            while not ended.wait(0.25):
                if row := _last_row(metrics, began):
                    loss = "not finite" if row["loss"] is None else f"{row['loss']:.3f}"
                    progress.update(task, completed=row["step"], description=f"loss {loss}")

        threading.Thread(target=advance, daemon=True).start()
        for line in output:
            progress.console.print(line.rstrip("\n"), markup=False, emoji=False, highlight=False, soft_wrap=True)
        ended.set()


def _last_row(metrics: Path, since: float) -> Any:
    """The last whole line, unless the file is still that of an earlier run."""
    try:
        with metrics.open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - _TAIL_BYTES, 0))
            lines = file.read().rpartition(b"\n")[0].strip().splitlines()
    except OSError:
        return None
    return json.loads(lines[-1]) if lines and status.st_mtime >= since else None
