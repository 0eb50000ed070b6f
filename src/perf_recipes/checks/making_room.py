"""Changes that make a config fit its GPU, by the memory model. `fixes` then tries them against every rule."""

import math
from collections.abc import Iterator
from typing import Any

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.arithmetic import CP, EP, PP, TP, VP
from perf_recipes.memory import MemoryEstimate, estimate_memory
from perf_recipes.model.spec import ModelSpec

Changes = dict[str, Any]

GPU_COUNT, MICRO_BATCH = "target.num_gpus", "train.micro_batch_size"
_GRANULARITY = "model.recompute_granularity"
_MOST_STEPS = 24
_WORTH_A_STEP = 0.97  # A split that leaves more than this share of the memory is not taken.


def ways_to_fit(cfg: ConfigContainer, *, all_of_them: bool) -> list[Changes]:
    """Those that cost the least come first: a smaller microbatch, cheap recompute, splits, full recompute, GPUs."""
    trial = _Trial(cfg)
    size = cfg.train.micro_batch_size
    smaller = [{MICRO_BATCH: less} for less in range(min(size // 2, 64), 0, -1) if size % less == 0]
    found = [changes for changes in smaller if trial.estimate(changes).fits][:1]
    least = smaller[-1] if smaller else {}
    full = least | {_GRANULARITY: "full"}
    found += [changes for changes in _selective(cfg, least) if trial.estimate(changes).fits]
    if all_of_them or not found:
        found += trial.split(least, more_gpus=False)
    if (all_of_them or not found) and not cfg.model.recompute_num_layers:
        found += trial.split(full, more_gpus=False)
    return found or trial.split(least, more_gpus=True) or trial.split(full, more_gpus=True)


def _selective(cfg: ConfigContainer, base: Changes) -> Iterator[Changes]:
    model, spec = cfg.model, ModelSpec(cfg)
    light = spec.recomputable("light")
    cheap = [*spec.recomputable("cheap"), *([*light, "layernorm"] if light else spec.recomputable("heavy"))]
    if model.recompute_granularity != "full":
        yield base | {"model.recompute_modules": list(dict.fromkeys([*(model.recompute_modules or ()), *cheap]))}


class _Trial:
    """Resolving each candidate would be slow, so a copy of the config takes the changes and their main effects."""

    def __init__(self, cfg: ConfigContainer) -> None:
        self._cfg, self._copy = cfg, cfg.copy()

    def estimate(self, changes: Changes) -> MemoryEstimate:
        values = changes | self._effects(changes)
        for key, value in values.items():
            self._copy.set(key, value)
        estimate = estimate_memory(self._copy)
        for key in values:
            self._copy.set(key, self._cfg.get(key))
        return estimate

    def split(self, changes: Changes, *, more_gpus: bool) -> list[Changes]:
        """Double whichever size saves the most, until the config fits."""
        estimate = self.estimate(changes)
        for _ in range(_MOST_STEPS):
            if estimate.fits:
                return [changes]
            tried = [(self.estimate(step), step) for step in self._doublings(changes)]
            best = min(tried, key=lambda pair: pair[0].peak_allocated_gib, default=None)
            if best and best[0].peak_allocated_gib < _WORTH_A_STEP * estimate.peak_allocated_gib:
                estimate, changes = best
            elif more_gpus and (count := self._value(changes, GPU_COUNT)) < 2**14:
                changes = changes | {GPU_COUNT: 2 * count}
                estimate = self.estimate(changes)
            else:
                break
        return []

    def _value(self, changes: Changes, key: str) -> Any:
        return changes.get(key, self._cfg.get(key))

    def _doublings(self, changes: Changes) -> Iterator[Changes]:
        """Tensor parallelism stays inside a node, and experts inside an NVLink domain if they began there."""
        cfg, model = self._cfg, self._cfg.model
        domain = GPUS[cfg.target.gpu].nvlink_domain if cfg.target.gpu else cfg.target.num_gpus
        groups = math.gcd(model.num_query_groups, model.mamba_num_groups if model.is_hybrid_model else 0)
        limits = {  # What each size must divide, and the most that it may be.
            TP: (groups, cfg.target.gpus_per_node),
            PP: (0, model.num_layers // 2),
            EP: (model.num_moe_experts or 1, domain if cfg.get(EP) <= domain else cfg.target.num_gpus),
            CP: (model.seq_length // 2, model.seq_length // 4096),
        }
        for key, (whole, most) in limits.items():
            size = 2 * self._value(changes, key)
            step = changes | {key: size} | ({VP: None} if key == PP and cfg.get(VP) else {})
            dense = math.prod(self._value(step, each) for each in (TP, PP, CP))
            experts = (model.expert_tensor_parallel_size or self._value(step, TP)) * self._value(step, EP)
            grids = math.lcm(dense, experts * self._value(step, PP))
            if size <= most and whole % size == 0 and self._value(step, GPU_COUNT) % grids == 0:
                yield step

    def _effects(self, changes: Changes) -> Changes:
        cfg, effects = self._cfg, dict[str, Any]()
        if TP in changes:
            effects["model.sequence_parallel"] = True
        if PP in changes:
            pattern = cfg.model.hybrid_layer_pattern
            effects["model.hybrid_layer_pattern"] = pattern and pattern.replace("|", "")
            effects["model.pipeline_model_parallel_layout"] = None
        if "model.recompute_modules" in changes:
            effects[_GRANULARITY] = "selective"
        if _GRANULARITY in changes:
            effects |= {"model.recompute_method": "uniform", "model.recompute_num_layers": 1}
        if GPU_COUNT in changes:
            effects["train.global_batch_size"] = cfg.train.global_batch_size * changes[GPU_COUNT] // cfg.target.num_gpus
        return effects
