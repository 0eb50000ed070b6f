"""A best-first search for the fastest layouts that fit.

Each choice enters a queue at an optimistic step time, and is looked at more closely only when it reaches the front:
first its sizes, then its recompute, then its stages, and last the whole config with its memory. So the work depends on
how many layouts come near the best, and not on the number of GPUs.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import NamedTuple

from perf_recipes.checks import alignment, grids, pipeline
from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import VP
from perf_recipes.memory import estimate_memory
from perf_recipes.memory.estimate import MemoryEstimate
from perf_recipes.model.pipeline import stages
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.balancing import Costs, Counts, cuts, written
from perf_recipes.plan.hardware import Hardware
from perf_recipes.plan.pricing import CostModel, pipeline_seconds, step_parts
from perf_recipes.plan.space import BATCH, Changes, Sizes, Space
from perf_recipes.plan.variants import Variants
from perf_recipes.plan.workload import block_load, overlapped, workload_of

_RECUT = 1.15
"""The most by which another cut or interleaving lowers the memory of a plain pipeline's first rank."""


class Layout(NamedTuple):
    """One that fits. Its `config` is valid until the search goes on."""

    sizes: Sizes
    changes: Changes
    config: ConfigContainer
    memory: MemoryEstimate


class Search:
    """The search at one global batch, for layouts that need at most `room_gib` of a GPU."""

    def __init__(self, space: Space, batch: int, hardware: Hardware, room_gib: float) -> None:
        self.room_gib = room_gib
        self.space, self.batch, self.hardware, self.costs = space, batch, hardware, CostModel(hardware)
        self.variants = Variants(space, batch)
        self.recomputes = space.recomputes()
        self.settled: set[Sizes] = set()
        """Sizes that the caller wants no more of."""
        self.slowest_s = math.inf
        """The step time beyond which the caller wants no more."""
        self.least_gib: float | None = None
        """The least memory among the layouts that did not fit."""
        self._queue: list[tuple[float, int, Sizes, Callable[[], Layout | None]]] = []
        self._order = itertools.count()
        self._costs: dict[tuple[object, ...], Costs] = {}
        self._state_gib: dict[tuple[int, ...], float] = {}
        self._activations_gib: dict[tuple[int, ...], float] = {}
        self._straggling = 1 + self.costs.straggling(space.cfg.target.num_gpus)
        self._own_cut = _cut_of(space.resolution.original)

    def __iter__(self) -> Iterator[Layout]:
        """Layouts that fit, fastest first."""
        for sizes in self.space.sizes(self.batch):
            if chunks := self.space.chunks(sizes.pp, self._microbatches(sizes)):
                self._push(self._bound(sizes, 0, max(chunks)), sizes, partial(self._try_sizes, sizes, chunks))
        while self._queue and self._queue[0][0] <= self.slowest_s:
            _, _, sizes, look_closer = heapq.heappop(self._queue)
            if sizes not in self.settled and (layout := look_closer()):
                yield layout

    def _push(self, seconds: float, sizes: Sizes, look_closer: Callable[[], Layout | None]) -> None:
        heapq.heappush(self._queue, (seconds, next(self._order), sizes, look_closer))

    def _try_sizes(self, sizes: Sizes, chunks: list[int]) -> None:
        spec = ModelSpec(self._config(sizes, 0, 1))
        if any(grids.problems(spec.cfg)) or any(spec.constraints()) or any(alignment.problems(spec)):
            return
        for level in range(len(self.recomputes)):
            if self.space.may_cut and not self._has_room(self._least_gib(sizes, level)):
                continue
            self._push(self._bound(sizes, level, max(chunks)), sizes, partial(self._try_level, sizes, level, chunks))

    def _try_level(self, sizes: Sizes, level: int, chunks: list[int]) -> None:
        if self.space.may_cut and len(chunks) > 1:
            ranks = estimate_memory(self._config(sizes, level, 1, self._cuts(sizes, level, 1)[0])).ranks
            if not self._has_room(max(fmean(one.used_gib for one in ranks), ranks[0].used_gib / _RECUT)):
                return
        for count in chunks:
            self._push(self._bound(sizes, level, count), sizes, partial(self._try_chunks, sizes, level, count))

    def _try_chunks(self, sizes: Sizes, level: int, chunks: int) -> None:
        if not self.space.may_cut:
            if not any(pipeline.problems(self._config(sizes, level, chunks))):
                self._try_cut(sizes, level, chunks, None)
            return
        for cut in self._cuts(sizes, level, chunks):
            seconds = self._layer_costs(sizes, level, chunks).stages(cut)
            bound = pipeline_seconds(seconds, sizes.pp, self._microbatches(sizes))
            self._push(bound, sizes, partial(self._try_cut, sizes, level, chunks, cut))

    def _try_cut(self, sizes: Sizes, level: int, chunks: int, cut: Counts | None) -> None:
        workload = workload_of(ModelSpec(self._config(sizes, level, chunks, cut)), self.hardware)
        seconds = sum(step_parts(workload, self.costs).values())
        self._push(seconds, sizes, partial(self._try_memory, sizes, level, chunks, cut))

    def _try_memory(self, sizes: Sizes, level: int, chunks: int, cut: Counts | None) -> Layout | None:
        cfg = self._config(sizes, level, chunks, cut)
        if not self._has_room((memory := estimate_memory(cfg)).needed_gib):
            return None
        layout = written(cfg, cut) if cut and sizes.pp > 1 else {}
        chosen = sizes.changes() | {VP: chunks if chunks > 1 else None, BATCH: self.batch}
        return Layout(sizes, chosen | layout | self.recomputes[level] | self.variants.extras(sizes), cfg, memory)

    def _has_room(self, gib: float) -> bool:
        if gib <= self.room_gib:
            return True
        self.least_gib = min(self.least_gib or gib, gib)
        return False

    def _least_gib(self, sizes: Sizes, level: int) -> float:
        """The state and activations of a plain pipeline's average rank, scaled from layouts that were estimated before.

        No other cut or interleaving takes less on its fullest rank.
        """
        tokens = sizes.micro / (sizes.tp * sizes.cp)
        holding, running = (sizes.tp, sizes.ep, sizes.pp), (sizes.pp, min(self._microbatches(sizes), sizes.pp), level)
        if holding not in self._state_gib or running not in self._activations_gib:
            plain = self._cuts(sizes, level, 1)[0]
            ranks = estimate_memory(self._config(sizes, level, 1, plain)).ranks
            self._state_gib[holding] = fmean(one.weights_gib + one.gradients_gib + one.optimizer_gib for one in ranks)
            self._activations_gib[running] = fmean(one.activations_gib for one in ranks) / tokens
        return self._state_gib[holding] + tokens * self._activations_gib[running]

    def _microbatches(self, sizes: Sizes) -> int:
        return self.batch * sizes.tp * sizes.cp * sizes.pp // (sizes.micro * self.space.cfg.target.num_gpus)

    def _config(self, sizes: Sizes, level: int, chunks: int, cut: Counts | None = None) -> ConfigContainer:
        cfg = self.variants.config(sizes, chunks, self.recomputes[level])
        for key, value in written(cfg, cut).items() if cut else ():
            cfg.set(key, value)
        return cfg

    def _bound(self, sizes: Sizes, level: int, chunks: int) -> float:
        """With perfectly even stages, and nothing after the last microbatch."""
        costs = self._layer_costs(sizes, level, chunks)
        each = (sum(costs.layers) + costs.first + costs.last) / sizes.pp
        return each * (self._microbatches(sizes) * self._straggling + (sizes.pp - 1) / chunks)

    def _cuts(self, sizes: Sizes, level: int, chunks: int) -> list[Counts]:
        cfg, count = self._config(sizes, level, chunks), sizes.pp * chunks
        bare_loss = count > 1 and not (cfg.model.is_hybrid_model or cfg.comm_overlap.overlap_moe_expert_parallel_comm)
        found = cuts(self._layer_costs(sizes, level, chunks), count, bare_loss and cfg.model.cuda_graph_impl == "none")
        own = self._own_cut
        return found + [own] * ((len(own), sum(own)) == (count, cfg.model.num_layers) and own not in found)

    def _layer_costs(self, sizes: Sizes, level: int, chunks: int) -> Costs:
        key = sizes[:4], level, sizes.pp > 1, chunks > 1
        if key not in self._costs:
            spec = ModelSpec(self._config(sizes, level, chunks))
            blocks, hidden, spread, layers = spec.blocks(), overlapped(spec.cfg), spec.load_spread(), len(spec.decoder)
            loads = {block: block_load(spec, self.hardware, block) for block in set(blocks)}
            each = {block: sum(self.costs.block(load, hidden, spread).values()) for block, load in loads.items()}
            first, *seconds = (each[block] for block in blocks)
            self._costs[key] = Costs(seconds[:layers], first, sum(seconds[layers:]))
        return self._costs[key]


def is_sound(cfg: ConfigContainer) -> bool:
    """Whether the model splits over the config's own layout."""
    return not (any(grids.problems(cfg)) or any(pipeline.problems(cfg)) or any(ModelSpec(cfg).constraints()))


def _cut_of(recipe: ConfigContainer) -> Counts:
    return tuple(len(stage.layers) for stage in stages(recipe)) if is_sound(recipe) else ()
