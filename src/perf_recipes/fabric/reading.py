"""From a file in any of the formats to its runs, with what the log leaves unsaid worked out from the rows."""

import itertools
import re

from perf_recipes.errors import ConfigError
from perf_recipes.fabric.json_log import read_json
from perf_recipes.fabric.pair_table import HEADER, read_table
from perf_recipes.fabric.runs import Row, Run
from perf_recipes.fabric.text_log import read_text
from perf_recipes.logs import read_lines, source_name
from perf_recipes.logs.lines import Source
from perf_recipes.logs.prefixes import unwrapped

_LONGEST_JSON = 1 << 24
_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "double": 8, "int32": 4, "uint32": 4, "int64": 8, "uint64": 8}


def read_runs(source: Source, collective: str | None = None) -> list[Run]:
    """The runs in nccl-tests' text or JSON, or in a table of pairs. `collective` is for those that name none."""
    name, lines = source_name(source), map(unwrapped, read_lines(source, longest=_LONGEST_JSON))
    first = list(itertools.islice((line for line in lines if line.strip()), 1))
    if first and re.match(r'\s*\{\s*("|$)', first[0]):
        text, size = [], 0
        for line in itertools.chain(first, lines):
            if (size := size + len(line) + 1) > _LONGEST_JSON:
                raise ConfigError(
                    f"{name} is JSON of over 16 MiB, more than nccl-tests writes. Use the text log instead."
                )
            text.append(line)
        runs = read_json("\n".join(text), name)
    else:
        first += (line[:4096] for line in itertools.islice(lines, 8))  # A table may have a title.
        at = next((index for index, line in enumerate(first) if HEADER.search(line[:1024])), None)
        if at is not None and "busbw" in first[at].lower():
            runs = read_table(first[at][:4096], itertools.chain(first[at + 1 :], lines), name)
        else:
            runs = read_text(itertools.chain(first, lines), name)
    for run in runs:
        _complete(run, collective)
    return runs


def _complete(run: Run, collective: str | None) -> None:
    if run.devices and not run.ranks and not run.is_table_row:
        first_group = sum(device.group == 0 for device in run.devices)
        split = any(device.group for device in run.devices)
        run.ranks = (first_group or None) if split else max(device.rank for device in run.devices) + 1
    row = run.largest
    shares = round(row.size / (row.elements * _BYTES.get(row.dtype, 1))) if row and row.elements else 0
    if not run.collective and row and row.elements:
        run.collective, sure = _collective(row, shares, run.ranks)
        run.named = "inferred" if sure else "guessed"
    if collective and (
        not run.collective or run.named == "guessed" or (run.named, run.collective) == ("inferred", collective)
    ):
        run.collective, run.named = collective, "user"
    if not row or not row.elements:
        return
    if not run.hosts:  # The list of ranks is absent or cut, and the arithmetic knows better.
        run.ranks = (shares if shares > 1 else _ring_size(row) if run.collective == "all_reduce" else None) or run.ranks


def _collective(row: Row, shares: int, ranks: int | None) -> tuple[str, bool]:
    """The name, and whether no other fits. `shares` is how many ranks' counts make up the size."""
    first, last = row.halves[0], row.halves[-1]
    reduces, rooted = row.redop not in (None, "", "none"), row.root is not None and row.root >= 0
    checked, never_in_place = first.wrong is not None, first.wrong is not None and last.wrong is None
    if shares > 1:
        if reduces or rooted:
            return ("reduce_scatter", True) if reduces else ("gather", False)
        if never_in_place or row.redop == "":
            return "alltoall", True
        return ("hypercube", False) if first.busbw == first.algbw else ("all_gather", checked or row.redop is None)
    if rooted:
        return "reduce" if reduces else "broadcast", True
    if first.busbw != first.algbw:
        return "all_reduce", True
    if never_in_place or not reduces or (ranks or 2) > 2:
        return "sendrecv", True
    return "all_reduce", checked


def _ring_size(row: Row) -> int | None:
    """All-reduce's busbw is 2(n-1)/n of its algbw, which gives n where two decimals are enough."""
    _, algbw, busbw, _ = row.halves[0]
    gap = 2 * algbw - busbw
    if not 0.015 < gap < 1e9:
        return None
    least, most = (round(2 * algbw / (gap + slack)) for slack in (0.015, -0.015))
    return least if least == most else None
