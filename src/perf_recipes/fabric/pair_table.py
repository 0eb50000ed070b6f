"""A table of pairwise results, with a row for each run."""

import csv
import math
import re
from collections.abc import Iterable

from perf_recipes.errors import ConfigError
from perf_recipes.fabric.runs import Device, Row, Run, Timing

HEADER = re.compile(r"\bnode[_ ][ab]\b.*[,;\t|]|[,;\t|].*\bnode[_ ][ab]\b", re.IGNORECASE)


def read_table(header: str, lines: Iterable[str], source: str) -> list[Run]:
    """It needs node_a, node_b and busbw_largest, and may have collective, status, gpus_per_node, avg_busbw_footer."""
    delimiter = max(",;\t|", key=header.count)
    names = [name.strip().lower().replace(" ", "_") for name in next(csv.reader([header], delimiter=delimiter))]
    if not {"node_a", "node_b", "busbw_largest"} <= set(names):
        raise ConfigError(
            f"{source} needs the columns node_a, node_b and busbw_largest (GB/s). Use these names in the header."
        )
    runs = []
    for number, line in enumerate(lines, start=1):
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if any(cells[len(names) :]):
                raise ValueError("it has more cells than the header")
            if any(cells) and line != header:
                runs.append(_run(dict(zip(names, cells + [""] * len(names), strict=False)), source))
        except (ValueError, csv.Error) as error:
            raise ConfigError(f"{source}, row {number} after the header: {error}. Correct the row.") from None
    if not runs:
        raise ConfigError(f"{source} has a header and no rows. Add a row for each run on a pair of nodes.")
    return runs


def _run(cells: dict[str, str], source: str) -> Run:
    pair, status = (cells["node_a"], cells["node_b"]), cells.get("status", "complete").lower()
    if not all(pair) or pair[0] == pair[1]:
        raise ValueError("node_a and node_b must be two different nodes")
    if status not in ("complete", "failed", "truncated"):
        raise ValueError(f"status is {status!r}, not complete, failed or truncated")
    each, busbw = _number(cells, "gpus_per_node"), _number(cells, "busbw_largest")
    run = Run(source, cells.get("collective", "").lower() or None, "log", ranks=2 * int(each) if each else None)
    run.is_table_row = True
    run.devices = [Device(rank, 0, host, "") for rank, host in enumerate(pair)]
    run.rows = [] if busbw is None else [Row(0, 0, "", None, None, (Timing(0, 0, busbw, None),))]
    run.avg_busbw, run.ended = _number(cells, "avg_busbw_footer"), status == "complete"
    run.error = "its status in the table is 'failed'" if status == "failed" else None
    return run


def _number(cells: dict[str, str], name: str) -> float | None:
    if not (text := cells.get(name)):
        return None
    if not re.fullmatch(r"\d+(\.\d*)?([eE][+-]?\d+)?", text) or not math.isfinite(float(text)):
        raise ValueError(f"{name} is {text!r}, not a plain number with a decimal point")
    return float(text)
