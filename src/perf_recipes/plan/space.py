"""The choices that are open to `tune`. A key that the user typed has only its own value."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from perf_recipes.config import GPUS, parse_layout
from perf_recipes.config.arithmetic import CP, EP, PP, TP, VP
from perf_recipes.config.layout import LAYOUT_KEY
from perf_recipes.config.racks import Racks, block_nodes, nodes_of
from perf_recipes.model.spec import ModelSpec
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.shape import PATTERN, UNEVEN_SPLITS

MICRO, BATCH = "train.micro_batch_size", "train.global_batch_size"
GRANULARITY, MODULES = "model.recompute_granularity", "model.recompute_modules"
Changes = dict[str, object]

_WIDEST_TP, _DEEPEST_PP, _MOST_CHUNKS = 8, 64, 16
_SHORTEST_PART = 4096
"""No measured run leaves a context-parallel rank fewer tokens of a sequence."""
_MICRO_BATCHES = (1, 2, 4, 8)


class Sizes(NamedTuple):
    """What tells one candidate from another."""

    tp: int
    cp: int
    ep: int
    micro: int
    pp: int

    def changes(self) -> Changes:
        """By key."""
        return {TP: self.tp, PP: self.pp, CP: self.cp, EP: self.ep, MICRO: self.micro}


class Space:
    """The choices for one command line."""

    def __init__(self, resolution: Resolution, racks: Racks | None = None) -> None:
        self.resolution, self.cfg, self.racks = resolution, resolution.config, racks or Racks()
        pattern = (self.cfg.model.hybrid_layer_pattern or "").partition("/")[0]
        self.typed_stages: int | None = None
        if resolution.is_typed(LAYOUT_KEY) and self.cfg.get(LAYOUT_KEY):
            self.typed_stages = len(parse_layout(self.cfg.get(LAYOUT_KEY)))
        elif resolution.is_typed(PATTERN) and "|" in pattern:
            self.typed_stages = pattern.count("|") + 1
        splitters = (PATTERN if pattern else LAYOUT_KEY, *filter(self.cfg.get, UNEVEN_SPLITS))
        self.may_cut = not any(map(resolution.is_typed, splitters))

    def batches(self) -> list[int]:
        """The global batch, which every candidate keeps; then roundings of it, for when it suits no layout."""
        cfg, recipe = self.cfg, self.resolution.original
        if self.resolution.is_typed(BATCH) or cfg.target.proxy:
            return [cfg.train.global_batch_size]
        gpus = cfg.target.num_gpus
        scaled = max(recipe.train.global_batch_size * gpus // recipe.target.num_gpus, 1)
        return list(dict.fromkeys([scaled, cfg.train.global_batch_size, -(-scaled // gpus) * gpus]))

    def sizes(self, batch: int) -> Iterator[Sizes]:
        """Those that tile the GPUs and the batch, and that the racks can hold."""
        cfg, model, gpus = self.cfg, self.cfg.model, self.cfg.target.num_gpus
        reach = min(_WIDEST_TP, GPUS[cfg.target.gpu].nvlink_domain if cfg.target.gpu else gpus)
        choices = (
            self._open(TP, _divisors(model.num_attention_heads, reach)),
            self._open(CP, _divisors(gpus, model.seq_length // _SHORTEST_PART)),
            self._open(EP, _divisors(model.num_moe_experts or 1, gpus)),
            self._open(MICRO, _MICRO_BATCHES),
            self._open(PP, _divisors(gpus, min(_DEEPEST_PP, model.num_layers))),
        )
        placed = {(tp, ep) for tp in choices[0] for ep in choices[2] if self._is_placed(tp, ep)}
        for tp, cp, ep, micro, pp in product(*choices):
            replicas, rest = divmod(gpus, tp * cp * pp)
            experts_tile = gpus % ((model.expert_tensor_parallel_size or tp) * ep * pp) == 0
            if not rest and experts_tile and batch % (micro * replicas) == 0 and (tp, ep) in placed:
                yield Sizes(tp, cp, ep, micro, pp)

    def _is_placed(self, tp: int, ep: int) -> bool:
        """A typed expert size is for `check` to judge."""
        room = self.racks.room(self.cfg, block_nodes(self.cfg, (tp, ep)))
        return room >= nodes_of(self.cfg)[0] or self.resolution.is_typed(EP)

    def chunks(self, ranks: int, microbatches: int) -> list[int]:
        """The chunks that a rank may hold. Interleaving takes microbatches in groups, one for each rank."""
        if self.resolution.is_typed(VP):
            counts = [self.cfg.get(VP) or 1]
        elif self.typed_stages:
            counts = [self.typed_stages // ranks]
        else:
            counts = list(range(1, min((self.cfg.model.num_layers + 1) // ranks, _MOST_CHUNKS) + 1))
        return [
            count
            for count in counts
            if (count == 1 or (ranks > 1 and microbatches % ranks == 0)) and self.typed_stages in (None, count * ranks)
        ]

    def recomputes(self) -> list[Changes]:
        """From none to every layer, with the recipe's own among them."""
        model, offered = self.cfg.model, ModelSpec(self.cfg).recomputable
        keys = (GRANULARITY, MODULES, "model.recompute_method", "model.recompute_num_layers")
        if any(map(self.resolution.is_typed, keys)):
            return [{}]
        cheap = offered("cheap")
        light, heavy = ([*cheap, "layernorm", *offered(cost)] for cost in ("light", "heavy"))
        sets = dict.fromkeys(tuple(sorted(each)) for each in (cheap, model.recompute_modules or [], light, heavy))
        selective: list[Changes] = [{GRANULARITY: "selective", MODULES: list(each)} for each in sets if each]
        own = [{key: self.cfg.get(key) for key in keys}] if model.recompute_method == "block" else []
        full: Changes = {GRANULARITY: "full", "model.recompute_method": "uniform", "model.recompute_num_layers": 1}
        return [{GRANULARITY: None}, *selective, *own, full]

    def _open(self, key: str, values: Iterable[int]) -> list[int]:
        return [self.cfg.get(key)] if self.resolution.is_typed(key) else sorted({1, self.cfg.get(key), *values})


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]
