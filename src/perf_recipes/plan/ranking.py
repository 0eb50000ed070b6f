"""The best few layouts of a recipe, each checked and each with its reason."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from perf_recipes.checks import Racks, check
from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.arithmetic import CP, EP, PP, TP, VP
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError
from perf_recipes.plan.calibration import Calibration
from perf_recipes.plan.hardware import hardware_of
from perf_recipes.plan.prediction import Plan, is_about_memory, predict
from perf_recipes.plan.pricing import PARTS
from perf_recipes.plan.search import Search, is_sound
from perf_recipes.plan.space import BATCH, MICRO, Changes, Sizes, Space
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.stages import Subject, resolved

_MOST_REFUSALS = 20
_LAYOUT_RULES = {
    *("rank-grid", "batch-size", "microbatch-groups", "layout", "even-split", "hybrid-stages"),
    *("quantization-alignment", "sequence-split", "weight-shards", "optimizer-instances", "layout-alone"),
}
SIZES = {"TP": TP, "PP": PP, "VP": VP, "CP": CP, "EP": EP, "micro-batch": MICRO}


@dataclass(frozen=True, slots=True)
class Candidate:
    """A layout that passes `check`. `overrides` go at the end of the command line that `tune` was given."""

    overrides: tuple[str, ...]
    plan: Plan
    reason: str = ""
    measured_step_s: float | None = None
    run: str | None = None
    """The folder of its trial, if it had one."""

    @property
    def layout(self) -> str:
        """Its sizes and its recompute, in a few words."""
        return layout_words(self.plan.config)

    def to_json(self) -> dict[str, Any]:
        """An entry of `tune --json`. Once it has been measured, `step_s` and the rates are the measured ones."""
        found = self.plan.to_json()
        found |= {"overrides": list(self.overrides), "layout": self.layout, "reason": self.reason}
        found |= {"predicted_step_s": self.plan.step_s, "measured_step_s": self.measured_step_s, "run": self.run}
        if self.measured_step_s:
            gain = self.plan.step_s / self.measured_step_s
            found |= {key: found[key] * gain for key in ("tokens_per_s_per_gpu", "tflops_per_gpu")}
            found |= {"source": "measured", "step_s": self.measured_step_s}
            found |= {"gpu": None} if self.plan.config.target.proxy == "local" else {}
        return found


def layout_words(cfg: ConfigContainer) -> str:
    """The sizes and the recompute."""
    model = cfg.model
    sizes = [f"{name} {size}" for name, key in SIZES.items() if (size := cfg.get(key) or 1) > 1]
    redone = "every layer" if model.recompute_method == "uniform" else " + ".join(model.recompute_modules or [])
    redone = f"{model.recompute_num_layers} layers per stage" if model.recompute_method == "block" else redone
    return ", ".join([*(sizes or ["data parallelism only"]), *[f"recompute {redone}"] * bool(redone)])


def tune(
    resolution: Subject, top: int = 5, calibration: Calibration | None = None, racks: Racks | None = None
) -> list[Candidate]:
    """The fastest layouts that fit, best first, no two with the same sizes. Whatever the user typed is kept.

    Args:
        resolution: What `perf_recipes.resolve` returned. Its own layout need not suit its number of GPUs.
        top: How many to return at most.
        calibration: What `calibrate` made of your own runs.
        racks: The cluster that each layout must be placed on; by default the fewest racks that hold the job.

    Raises:
        ConfigError: No layout passes `check` and fits. The message says what stood in the way.
    """
    if top < 1:
        raise ConfigError(f"--top must be 1 or more, not {top}.", ["--top"])
    resolution = resolved(resolution)
    cfg, space, found = resolution.config, Space(resolution, racks), list[Candidate]()
    hardware = calibration.hardware_for(cfg) if calibration else hardware_of(cfg)
    _refuse_what_no_layout_mends(resolution, racks)
    refusals, least = list[str](), list[float]()
    room = hardware.gpu.memory_gib / (calibration.reserved if calibration else 1) if cfg.target.gpu else math.inf
    for batch, last_resort in product(space.batches(), (False, True)):
        search = Search(space, batch, hardware, room)
        search.settled = {sizes for sizes in space.sizes(batch) if leaves_nvlink(resolution, sizes) != last_resort}
        for sizes, changes, _, _ in search:
            again, changes = search.variants.resolve(changes)
            again.force = False
            findings = check(again, racks=racks)
            refusals += [problem.message for problem in findings.errors[:1]]
            if (
                findings.ok
                and (one := predict(again.config, calibration, tuple(w.message for w in findings.warnings))).fits
            ):
                search.settled.add(sizes)
                found.append(Candidate(overrides_of(resolution, changes), one))
            if len(found) == top or len(refusals) > _MOST_REFUSALS + top:
                break
        if found:
            return _with_reasons(sorted(found, key=lambda one: one.plan.step_s), resolution, calibration)
        least += filter(None, [search.least_gib])
    raise _nothing_found(space, refusals, min(least, default=None))


def leaves_nvlink(resolution: Resolution, sizes: Sizes) -> bool:
    """Whether `check` would warn that it sends experts' tokens further than the recipe does, over the network."""
    gpu = resolution.config.target.gpu
    return gpu is not None and sizes.ep > max(GPUS[gpu].nvlink_domain, resolution.original.get(EP))


def _refuse_what_no_layout_mends(resolution: Resolution, racks: Racks | None) -> None:
    open_keys = {key for key in SIZES.values() if not resolution.is_typed(key)}
    for problem in check(resolution, racks=racks).errors:
        if not (open_keys & set(problem.keys) or problem.rule in _LAYOUT_RULES or is_about_memory(problem)):
            raise ConfigError(problem.message, problem.keys)


def overrides_of(resolution: Resolution, changes: Changes) -> tuple[str, ...]:
    """The words that make these changes at the end of the command line."""
    target = resolution.config.target
    count = {"target.num_gpus": target.num_gpus} if resolution.changed("target.num_gpus") else {}
    return tuple(f"{key}={show(value)}" for key, value in (count | changes).items())


def _nothing_found(space: Space, refusals: list[str], least_gib: float | None) -> ConfigError:
    resolution, target = space.resolution, space.cfg.target
    held = [resolution.typed[key] for key in (*SIZES.values(), BATCH) if resolution.is_typed(key)]
    where = f"{target.num_gpus} x {target.gpu}" + (f" with {', '.join(held)}" if held else "")
    if refusals:
        return ConfigError(f"No layout passes check on {where}. The fastest layout fails with: {refusals[0]}")
    fewer = ", or fix fewer sizes on the command line" * bool(held)
    if (size := space.racks.size(space.cfg)) > 1 and (total := space.racks.total(space.cfg)) > size:
        where += f" among {total} nodes in racks of {size} (--cluster-nodes)"
    if least_gib:
        message = f"No layout fits on {where}: the smallest needs at least {least_gib:,.0f} GiB per GPU."
        return ConfigError(f"{message} Use more GPUs (-ng) or a shorter sequence (-sl){fewer}.", ["target.num_gpus"])
    said = "".join(f" {problem.message}" for problem in check(resolution).errors[:1])
    return ConfigError(f"No layout divides the model and the batch over {where}. Change -ng or -gb{fewer}.{said}")


def _with_reasons(found: list[Candidate], resolution: Resolution, calibration: Calibration | None) -> list[Candidate]:
    plans, cfg = [one.plan for one in found], resolution.config
    reasons = [_reason(plan, plans, resolution.original) for plan in plans]
    if is_sound(cfg) and cfg.train.global_batch_size == plans[0].config.train.global_batch_size:
        own = predict(cfg, calibration)
        if own.memory.verdict == "too close to call" and (gain := plans[0].step_s / own.step_s - 1) > 0.005:
            reasons[0] += f" Your own layout is {gain:.0%} faster, but may run out of memory."
    return [replace(one, reason=reason) for one, reason in zip(found, reasons, strict=True)]


def _reason(own: Plan, plans: list[Plan], recipe: ConfigContainer) -> str:
    """How it compares with the best, or the best with the runner-up."""
    is_best, other = own is plans[0], plans[min(1, len(plans) - 1)] if own is plans[0] else plans[0]
    gaps = {name: (own.parts_s[key] - other.parts_s[key]) / other.step_s for key, name in PARTS.items()}
    gain, loss = min(gaps, key=lambda name: gaps[name]), max(gaps, key=lambda name: gaps[name])
    if is_best:
        said = "The fastest predicted" if len(plans) > 1 else "The fastest that fits"
        said += f": less time than the runner-up on {gain}" * (gaps[gain] < 0)
    else:
        said = f"{own.step_s / other.step_s - 1:.1%} slower than the best, mostly in {loss}"
        said += f"; less time on {gain}" * (gaps[gain] < -0.002)
    if len(plans) > 1 and own is min(plans, key=lambda plan: plan.memory.peak_reserved_gib):
        said += "; the most memory headroom"
    if all(own.config.get(key) == recipe.get(key) for key in SIZES.values()):
        said += "; the recipe's default parallel sizes"
    return f"{said}."
