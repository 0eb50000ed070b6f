"""Pipeline layouts in Megatron-Core's notation: E embedding, t decoder layer, m MTP layer, L loss, | next stage."""

import heapq
import re
from collections.abc import Sequence
from itertools import groupby

from perf_recipes.config.model import MAX_LAYERS
from perf_recipes.errors import ConfigError

LAYOUT_KEY = "model.pipeline_model_parallel_layout"
_MAX_SYMBOLS = 4 * MAX_LAYERS
_TERM = re.compile(r"(?:\(([^()]+)\)(?=\*)|([EtmL|]))(?:\*([0-9]+))?")


def parse_layout(layout: str) -> list[str]:
    """The stages of a layout, written out: "Et|(tt|)*2L" gives ["Et", "tt", "tt", "L"]."""
    return _expand(layout.replace(",", ""), layout).split("|")


def _expand(text: str, layout: str) -> str:
    """Write out the repeats, measuring each before it is built."""
    expanded, position = "", 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise ConfigError(
                f"{LAYOUT_KEY}={layout} cannot be read at {text[position : position + 12]!r}. Use E (embedding), "
                "t (decoder layer), m (MTP layer), L (loss), | (next stage), x*N and (...)*N, as in Et*4|(t*4|)*14tmL.",
                [LAYOUT_KEY],
            )
        group, symbol, count = term.groups(default="")
        unit = symbol or _expand(group, layout)
        if len(count) > 9 or len(expanded) + max(len(unit), 1) * int(count or 1) > _MAX_SYMBOLS:
            raise ConfigError(
                f"{LAYOUT_KEY}={layout} describes more than {MAX_LAYERS:,} layers. Lower its repeat counts.",
                [LAYOUT_KEY],
            )
        expanded += unit * int(count or 1)
        position = term.end()
    return expanded


def balanced_layout(num_layers: int, mtp_layers: int, stages: int) -> str:
    """Spread the layers over `stages`, counting the embedding, each MTP layer and the loss as one layer each."""
    counts = [0] * stages
    load = [0] * stages
    load[0] += 1
    load[-1] += mtp_layers + 1
    # Give each stage a layer before any gets two; then fill the lightest, earliest first.
    waiting = sorted((False, weight, stage) for stage, weight in enumerate(load))
    for _ in range(num_layers):
        _, weight, stage = waiting[0]
        heapq.heapreplace(waiting, (True, weight + 1, stage))
        counts[stage] += 1
    return write_layout(counts, mtp_layers)


def write_layout(counts: Sequence[int], mtp_layers: int) -> str:
    """The layout whose stages have so many decoder layers each."""
    written = [_repeat("t", count) for count in counts]
    written[0] = "E" + written[0]
    written[-1] += _repeat("m", mtp_layers) + "L"
    runs = [(f"{stage}|", len(list(run))) for stage, run in groupby(written[:-1])]
    return "".join(stage if count == 1 else f"({stage})*{count}" for stage, count in runs) + written[-1]


def _repeat(symbol: str, count: int) -> str:
    return symbol * count if count < 3 else f"{symbol}*{count}"
