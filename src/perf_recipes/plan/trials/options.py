"""The configs that a tuning may try: every one that the cost model cannot rule out as the fastest."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from perf_recipes.checks import Racks, check
from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import VP
from perf_recipes.errors import ConfigError
from perf_recipes.memory.estimate import MemoryEstimate, memory_of
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.hardware import CPU, Hardware, hardware_of
from perf_recipes.plan.pricing import CostModel, fitted, step_parts
from perf_recipes.plan.ranking import SIZES, layout_words, leaves_nvlink, overrides_of, tune
from perf_recipes.plan.search import Search, is_sound
from perf_recipes.plan.space import BATCH, GRANULARITY, MODULES, Changes, Sizes, Space
from perf_recipes.plan.trials import switches
from perf_recipes.plan.variants import Variants
from perf_recipes.plan.workload import Workload, workload_of
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.conflicts import find_conflicts

_SLOWEST = 1.15
"""How much slower than the best one that surely fits a layout may be predicted, and still be worth a thought."""
_ROOM, _DOUBTFUL, _SURE = 1.25, 1.12, 0.88
"""Shares of a GPU's memory: the most that a layout may need with its margin, and without; and what surely fits."""
_FEWEST_SIZES, _EACH_SIZE, _EACH_STYLE, _WITH_OVERLAPS = 8, 3, 100, 12
_NUDGE = 1.1
_PINNED = (
    *(BATCH, "optimizer.optimizer", "ddp.grad_reduce_in_fp32", "model.quant_recipe", "model.fp8_output_proj"),
    *("model.moe_expert_capacity_factor", "model.moe_router_force_load_balancing"),
)
"""With the number formats, what a choice must not drag along. `Variants` keeps the model's shape."""


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    """What the models say of one config.

    Attributes:
        changes: From the user's command line; none for the recipe itself.
        step_s: As predicted before any trial.
        slopes: For each constant of the cost model, the share by which the step grows when it grows by a share.
        traits: Its sizes, recompute and switches.
    """

    changes: Changes
    step_s: float
    slopes: dict[str, float]
    traits: dict[str, str]
    memory: MemoryEstimate


@dataclass(frozen=True, slots=True)
class Runnable:
    """An option that has passed `check`, as the user's own run."""

    config: ConfigContainer
    overrides: tuple[str, ...]
    layout: str
    warnings: tuple[str, ...] = ()
    force: bool = False


def option_of(cfg: ConfigContainer, changes: Changes, memory: MemoryEstimate | None = None) -> Option:
    """For a config whose layout is sound."""
    spec = ModelSpec(cfg)
    workload = workload_of(spec, system_of(cfg))
    step_s, slopes = _slopes(workload)
    traits = {name: str(cfg.get(key) or 1) for name, key in SIZES.items()} | switches.switches_of(cfg)
    traits["recompute"] = f"{cfg.get(GRANULARITY)} {sorted(cfg.get(MODULES) or ())}"
    return Option(changes, step_s, slopes, traits, memory or memory_of(spec))


def system_of(cfg: ConfigContainer) -> Hardware:
    """A local proxy is priced on CPUs, whatever GPU its recipe names."""
    return hardware_of(cfg, CPU if cfg.target.proxy == "local" else None)


class _Reads(dict[str, float]):
    """Constants that remember which of them were used."""

    def __init__(self) -> None:
        super().__init__(fitted()["constants"])
        self.used = dict[str, None]()

    def __getitem__(self, name: str) -> float:
        self.used[name] = None
        return super().__getitem__(name)

    def get(self, name: str, default: float) -> float:  # type: ignore[override]
        return self[name] if name in self else default  # noqa: SIM401


def _slopes(workload: Workload) -> tuple[float, dict[str, float]]:
    def seconds(constants: dict[str, float]) -> float:
        return sum(step_parts(workload, CostModel(workload.hardware, constants)).values())

    usual, constants = seconds(reads := _Reads()), fitted()["constants"]
    moved = {name: seconds(constants | {name: constants[name] * _NUDGE}) for name in reads.used}
    return usual, {name: math.log(other / usual, _NUDGE) for name, other in moved.items() if other != usual}


class Options:
    """Those of one command line. Whatever the user typed is kept, and so are the model, batch and precision.

    Args:
        suits: Whether the job's image and placement can run a config.

    Raises:
        ConfigError: Neither the recipe's own layout nor any other can run.
    """

    def __init__(
        self,
        resolution: Resolution,
        racks: Racks | None = None,
        suits: Callable[[ConfigContainer], bool] = lambda cfg: True,
    ) -> None:
        self.resolution, self.racks, self.suits = resolution, racks, suits
        cfg, self.hardware = resolution.config, system_of(resolution.config)
        is_valid = is_sound(cfg) and check(resolution, racks=racks).ok
        self.own = option_of(cfg, {}) if is_valid else None
        """The recipe itself, unless `check` refuses its layout."""
        self.first = cfg if is_valid else tune(resolution, 1, racks=racks)[0].plan.config
        """A config that can run, with the batch and the precision of all."""
        self.variants = Variants(Space(resolution, racks), self.first.train.global_batch_size)
        self._pinned = _pinned(self.first)
        self._runnables: dict[Option, Runnable | None] = {}

    def runnable(self, option: Option) -> Runnable | None:
        """`None` if it breaks a rule. That takes too long to find for every option, so it is asked of those chosen."""
        if option not in self._runnables:
            self._runnables[option] = self.checked(option.changes)
        return self._runnables[option]

    def checked(self, changes: Changes) -> Runnable | None:
        """The command line with these changes, if it may run."""
        again = self.resolution
        if changes:
            again, changes = self.variants.resolve(changes)
            again.force = False
            if not self.allows(again.config) or not self.suits(again.config):
                return None
        findings = check(again, racks=self.racks, ask_megatron=False)
        if not findings.ok:
            return None
        cfg, before = again.config, switches.switches_of(self.resolution.config)
        thrown = [f"{name} {now}" for name, now in switches.switches_of(cfg).items() if now != before[name]]
        overrides = overrides_of(self.resolution, changes) if changes else ()
        warnings = tuple(problem.message for problem in findings.warnings)
        return Runnable(cfg, overrides, ", ".join([layout_words(cfg), *thrown]), warnings, again.force)

    def allows(self, cfg: ConfigContainer) -> bool:
        """Whether its settings go together, and leave the numbers of the run as they were."""
        return _pinned(cfg) == self._pinned and not any(find_conflicts(cfg))

    def styles(self) -> Iterator[Changes]:
        """The ways to set the graphs, combined 1F1B and the dispatcher, starting with the recipe's own."""
        own, sizes = self.resolution, set(SIZES.values())
        offered = filter(self._is_offered, switches.dispatchers(own))
        for graph, overlap, dispatcher in product(switches.graphs(own), switches.expert_overlaps(own), offered):
            clashes = find_conflicts(self.styled(style := graph | overlap | dispatcher).config)
            # What clashes with the recipe's sizes alone may yet go with others.
            if not style or not any(sizes.isdisjoint((*one.causes, *one.remedies)) for one in clashes):
                yield style

    def styled(self, style: Changes) -> Resolution:
        """The command line with these switches typed."""
        return self.variants.resolve(style)[0]

    def search(self, style: Changes) -> Search:
        """For the layouts under these switches that may fit. Experts stay within NVLink if the first config's do."""
        space, cfg = Space(self.styled(style), self.racks), self.first
        room = self.hardware.gpu.memory_gib * _ROOM if cfg.target.gpu else math.inf
        search = Search(space, self.variants.batch, self.hardware, room)
        widest = cfg.model.expert_model_parallel_size
        search.settled = {
            one for one in space.sizes(search.batch) if one.ep > widest and leaves_nvlink(self.resolution, one)
        }
        return search

    def gather(self) -> list[Option]:
        """The recipe itself, and then the rest from the fastest predicted."""
        found, slowest = list[Option](), math.inf
        for style in self.styles():
            search, kept = self.search(style), defaultdict[Sizes, list[Option]](list)
            for sizes, changes, cfg, memory in search:
                if _adds_to(kept[sizes], changes, memory) and self.allows(cfg) and self.suits(cfg):
                    kept[sizes].append(option := option_of(cfg, changes | style, memory))
                    if _surely_fits(memory) and option.step_s * _SLOWEST < slowest and self.runnable(option):
                        slowest = option.step_s * _SLOWEST
                    if _surely_fits(memory) and len(kept[sizes]) >= _EACH_SIZE:
                        search.settled.add(sizes)
                    found.append(option)
                if style or sum(map(bool, kept.values())) >= _FEWEST_SIZES:
                    search.slowest_s = slowest
                if sum(one.memory.fits for each in kept.values() for one in each) >= _EACH_STYLE:
                    break
        found.sort(key=lambda option: option.step_s)
        own = [self.own] if self.own else []
        found += self._with_overlaps([*own, *found])
        distinct: dict[object, Option] = {}
        for option in (*own, *sorted(found, key=lambda option: option.step_s)):
            distinct.setdefault((*option.traits.values(), f"{option.step_s:.3e}"), option)
        if not distinct:
            raise ConfigError("No layout suits this job's image and placement. Check --image and --segment.")
        return list(distinct.values())

    def _is_offered(self, dispatcher: Changes) -> bool:
        """Whether the GPU has it."""
        errors = check(self.styled(dispatcher), ask_megatron=False).errors if dispatcher else []
        return not any(switches.BACKEND in problem.keys for problem in errors)

    def _with_overlaps(self, options: list[Option]) -> list[Option]:
        """The first option of each of the best few sizes, with each overlap thrown."""
        found, seen = list[Option](), set[tuple[str, ...]]()
        for option in options:
            sizes = tuple(option.traits[name] for name in SIZES if name != "VP")
            is_likely = option.memory.peak_used_gib <= (option.memory.capacity_gib or math.inf)
            if len(seen) < _WITH_OVERLAPS and sizes not in seen and is_likely and (runnable := self.runnable(option)):
                seen.add(sizes)
                for thrown in switches.overlaps(self.resolution, runnable.config)[1:]:
                    cfg = self.variants.resolve(changes := option.changes | thrown)[0].config
                    if self.allows(cfg) and is_sound(cfg):
                        found.append(option_of(cfg, changes))
        return found


def _adds_to(kept: list[Option], changes: Changes, memory: MemoryEstimate) -> bool:
    """Beside faster layouts of its sizes, one is worth having for another interleaving, or to fall back on."""
    as_light = [option for option in kept if _surely_fits(option.memory) or not _surely_fits(memory)]
    is_new = len(as_light) < _EACH_SIZE and all(option.changes[VP] != changes[VP] for option in as_light)
    is_lighter = all(
        not _surely_fits(option.memory) and memory.peak_used_gib < 0.99 * option.memory.peak_used_gib for option in kept
    )
    return (is_new or is_lighter) and memory.peak_used_gib <= _DOUBTFUL * (memory.capacity_gib or math.inf)


def _surely_fits(memory: MemoryEstimate) -> bool:
    return memory.capacity_gib is None or (memory.fits and memory.peak_used_gib <= _SURE * memory.capacity_gib)


def _pinned(cfg: ConfigContainer) -> dict[str, object]:
    return {
        key: value
        for key, value in cfg.flat(aliases=False).items()
        if key in _PINNED or key.endswith("_dtype") or (key.startswith("mixed_precision.") and "reuse" not in key)
    }
