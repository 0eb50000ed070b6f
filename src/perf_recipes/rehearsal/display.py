"""A rehearsal's report, for the terminal."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.rehearsal.processes import gpu_of
from perf_recipes.rehearsal.report import GIB, RankReport, Rehearsal

CANNOT_SHOW = (
    "losses or any other tensor values, as nothing is computed and tokens are routed evenly",
    "speed, or whether communication really overlaps",
    "the order of streams, faults inside kernels, or the network",
    "memory outside tensors: fragmentation, NCCL's and the dispatchers' buffers, and kernels' workspaces",
)

_FIGURES: dict[str, Callable[[RankReport], str]] = {
    "pipeline stage": lambda rank: str(rank.pipeline_stage),
    "parameters": lambda rank: f"{rank.parameters:,}",
    "TFLOP in a step": lambda rank: f"{rank.flops / 1e12:,.1f}",
    "peak GiB, estimated": lambda rank: f"{rank.peak_gib:.1f}",
    "GiB between steps": lambda rank: f"{rank.resident_gib:.1f}",
    "GiB offloaded in a step": lambda rank: f"{rank.offloaded_gib:,.1f}",
    "graphs replayed in a step": lambda rank: f"{rank.graph_replays:,}",
    "host reads in forward and backward": lambda rank: f"{rank.host_reads:,}",
}


def show(cfg: ConfigContainer, result: Rehearsal) -> None:
    """Print the report, with a column for each rank."""
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
    ranks = result.ranks
    console.print(
        f"{cfg.target.recipe or 'The config'} on {cfg.target.num_gpus} x {cfg.target.gpu}, "
        f"Transformer Engine {result.transformer_engine}: step {result.steps}, {_scaling(result)}"
    )
    console.print(_table([""], ranks, [[name, *map(figure, ranks)] for name, figure in _FIGURES.items()]))
    console.print(_table(["TFLOP by matmul", "precision"], ranks, _matmul_rows(ranks)))
    console.print(_table(["calls / GiB by group (size)", "collective"], ranks, _collective_rows(ranks)))
    console.print(_table(["host reads by phase", "location"], ranks, _host_read_rows(ranks)))
    for line in (*_stand_in_lines(result.stand_ins), "", *_verdict(cfg, result)):
        console.print(line)


def show_failures(result: Rehearsal) -> None:
    """Print each distinct error once, with the traceback of the first rank that has it."""
    for message in dict.fromkeys(failure.message for failure in result.errors):
        same = [failure for failure in result.errors if failure.message == message]
        ranks = ", ".join(str(failure.rank) for failure in same if failure.rank is not None)
        print(f"{same[0].traceback}error: {f'on rank {ranks}: ' if ranks else ''}{message}", file=sys.stderr)


def _scaling(result: Rehearsal) -> str:
    if result.rehearsed_microbatches == [result.microbatches]:
        return f"with all {result.microbatches} microbatches."
    counts = " and ".join(map(str, result.rehearsed_microbatches))
    return f"run with {counts} microbatches and scaled to {result.microbatches}."


def _table(labels: list[str], ranks: list[RankReport], rows: Iterable[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for label in labels:
        table.add_column(label, overflow="fold")
    for rank in ranks:
        table.add_column(f"rank {rank.rank}", justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    return table


def _matmul_rows(ranks: list[RankReport]) -> list[list[str]]:
    flops: defaultdict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for rank in ranks:
        for matmul in rank.matmuls:
            note = f" ({matmul['role']})" if matmul["role"] in ("recompute", "padding") else ""
            flops[matmul["name"] + note, matmul["precision"]][rank.rank] += matmul["flops"]
    return [
        [*key, *(f"{each[rank.rank] / 1e12:,.1f}" if each[rank.rank] else "" for rank in ranks)]
        for key, each in sorted(flops.items())
    ]


def _collective_rows(ranks: list[RankReport]) -> list[list[str]]:
    cells = {
        (f"{item['group']} ({item['group_size']})", item["op"], rank.rank): (
            f"{item['calls']:,} / {item['bytes'] / GIB:,.2f}"
        )
        for rank in ranks
        for item in rank.collectives
    }
    return _rows(cells, ranks)


def _host_read_rows(ranks: list[RankReport]) -> list[list[str]]:
    cells = {
        (item["phase"], item["place"], rank.rank): f"{item['count']:,}"
        for rank in ranks
        for item in rank.host_read_places
    }
    return _rows(cells, ranks)


def _rows(cells: dict[tuple[str, str, int], str], ranks: list[RankReport]) -> list[list[str]]:
    labels = sorted({key[:2] for key in cells})
    return [[*label, *(cells.get((*label, rank.rank), "") for rank in ranks)] for label in labels]


def _stand_in_lines(stand_ins: list[str]) -> list[str]:
    by_library = defaultdict(list)
    for name in stand_ins:
        library, _, kernel = name.partition(".")
        by_library[library].append(kernel)
    return ["Simulated kernels (shapes only, no values):"] + [
        f"  {library}: {', '.join(kernels)}" for library, kernels in by_library.items()
    ]


def _verdict(cfg: ConfigContainer, result: Rehearsal) -> list[str]:
    heaviest, memory = max(result.ranks, key=lambda rank: rank.peak_gib), GPUS[gpu_of(cfg)].memory_gib
    lines = ["A rehearsal cannot show:", *(f"  {limit}" for limit in CANNOT_SHOW), ""]
    if result.matched_stages:
        pairs = ", ".join(f"{a} and {b}" for a, b in result.matched_stages)
        lines.append(f"Sends and receives match in order and size between stages {pairs}.")
    lines.append(f"Rank {heaviest.rank} uses the most memory: an estimated {heaviest.peak_gib:.1f} of {memory} GiB.")
    if heaviest.peak_gib > memory:
        lines.append(
            "warning: the estimated peak exceeds the GPU's memory. Use more activation recomputation, or lower "
            "train.micro_batch_size."
        )
    return [*lines, "Rehearsed without an error." if result.ok else "The rehearsal failed."]
