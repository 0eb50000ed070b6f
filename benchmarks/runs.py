"""Runs that others measured, each with the config that it ran. `evidence/README.md` gives the format."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

from published_rows import config_as_run, published_rows

from perf_recipes.config import ConfigContainer
from perf_recipes.memory import estimate_memory
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.hardware import hardware_of
from perf_recipes.plan.workload import workload_of
from perf_recipes.resolve import resolve

EVIDENCE = Path(__file__).with_name("evidence")
_HELD_OUT_MODELS = ("deepseek_v4_flash", "kimi_k2")


@dataclass
class Run:
    """What was not measured is None."""

    id: str
    config: ConfigContainer = field(repr=False)
    source: str = ""
    args: list[str] | None = None
    container: str | None = None
    step_s: float | None = None
    allocated_gib: float | None = None
    reserved_gib: float | None = None
    used_gib: float | None = None
    rank: str = "max"
    before_capture: bool = False
    reconstructed: bool = False
    is_tuned: bool = True

    @property
    def release(self):
        """The container, without its patch number."""
        return (self.container or "")[:5] or None

    @property
    def group(self):
        """The model and the GPU. A model is known by its widths, so that a shallower copy is the same model."""
        model = self.config.model
        widths = (
            (model.moe_ffn_hidden_size, model.num_moe_experts)
            if model.num_moe_experts
            else (model.hidden_size, model.ffn_hidden_size)
        )
        return self.config.target.gpu, *widths

    @functools.cached_property
    def workload(self):
        return workload_of(ModelSpec(self.config), hardware_of(self.config))

    def predicted_memory(self):
        """Of the rank that was measured, at the time when it was."""
        cfg = self.config.copy()
        if self.before_capture:
            cfg.model.cuda_graph_impl = "none"
        ranks = estimate_memory(cfg).ranks
        return {"first": ranks[0], "last": ranks[-1]}.get(self.rank) or max(ranks, key=lambda one: one.allocated_gib)


@functools.cache
def read(name):
    """The runs of `fit`, `held_out` or `out_of_memory`."""
    found = []
    for line in (EVIDENCE / f"{name}.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        cfg = resolve(row["args"], environ={}).config if "args" in row else ConfigContainer()
        for key, value in row.pop("config", {}).items():
            cfg.set(key, value)
        found.append(Run(config=cfg, **row))
    return found


def from_row(row):
    """A row of `measured_rows`. Raises `ConfigError` if it cannot be described."""
    measured = row["measured"]
    return Run(
        row.get("id", "a row"),
        config_as_run(row),
        container=row.get("container"),
        step_s=measured.get("step_s"),
        allocated_gib=measured.get("peak_allocated_gib"),
        reserved_gib=measured.get("peak_reserved_gib"),
        rank=measured.get("memory_rank", "max"),
        is_tuned="megatron_args" not in row and "regression" not in row.get("notes", ""),
    )


@functools.cache
def published(*, held_out=False):
    """NVIDIA's published results: those that the fit may see, or those of the models that it may not."""
    return [from_row(row) for row in published_rows() if (row["model"]["name"] in _HELD_OUT_MODELS) == held_out]


def training(others=()):
    """All that the fit may see, and `others`. A run that is there twice counts once."""
    unique = {}
    for one in [*published(), *read("fit"), *others]:
        unique.setdefault((one.group, one.step_s and round(one.step_s, 2), one.config.train.global_batch_size), one)
    return list(unique.values())
