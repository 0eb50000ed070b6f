"""A workload at each number of nodes."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from perf_recipes.accept.cluster import Cluster
from perf_recipes.checks import check
from perf_recipes.config import ConfigContainer
from perf_recipes.config.published import Published
from perf_recipes.config.racks import Racks, block_nodes, nodes_of
from perf_recipes.errors import ConfigError
from perf_recipes.plan.prediction import predict
from perf_recipes.published_runs import published_for
from perf_recipes.resolve import resolve

_CPU_STEP_S = 0.5


@dataclass(frozen=True, slots=True)
class Layout:
    """A command line that passes `check`. `step_s` is predicted."""

    args: tuple[str, ...]
    cfg: ConfigContainer
    step_s: float
    warnings: tuple[str, ...]

    @property
    def nodes(self) -> int:
        return nodes_of(self.cfg)[0]

    @property
    def block(self) -> int:
        return block_nodes(self.cfg)

    @property
    def published(self) -> Published | None:
        """The result that it can be compared with."""
        return published_for(self.cfg)


def layout_of(args: str | Sequence[str], cluster: Cluster, nodes: int | None = None) -> Layout:
    """At its own size, or with data parallelism over `nodes`. Raises `ConfigError` if it cannot run there."""
    words = tuple(shlex.split(args) if isinstance(args, str) else args)
    own = _layout(words, cluster.gpu, cluster.gpus_per_node, cluster.rack_nodes)
    if nodes in (None, own.nodes):
        return own
    size = ("-ng" if cluster.has_gpus else "--nproc", str((nodes or 0) * cluster.gpus_per_node))
    rest = [word for before, word in zip(("", *words), words, strict=False) if size[0] not in (before, word)]
    return _layout((*rest, *size), cluster.gpu, cluster.gpus_per_node, cluster.rack_nodes)


@functools.lru_cache(maxsize=512)
def _layout(words: tuple[str, ...], gpu: str, each: int, rack_nodes: int) -> Layout:
    try:
        resolution = resolve(words, environ={})
        cfg, findings = resolution.config, check(resolution, racks=Racks(rack_nodes=rack_nodes))
        findings.raise_errors()
        ran_on = "cpu" if cfg.target.proxy == "local" else cfg.target.gpu
        if ran_on != gpu or nodes_of(cfg)[1] != each or cfg.target.num_gpus % each:
            fix = "Add --proxy local -gn 1 --nproc N" if gpu == "cpu" else "Choose another recipe, or change -ng"
            raise ConfigError(f"The workload does not run on whole nodes of {each} x {gpu}. {fix}.")
        predicted = None if gpu == "cpu" else predict(cfg)
        if predicted and predicted.memory.verdict == "does not fit" and not resolution.force:
            raise ConfigError(
                "The workload is predicted to run out of GPU memory. Find a layout with `tune`, or add --force to "
                "try it anyway."
            )
    except ConfigError as error:
        raise ConfigError(f"{shlex.join(words)}: {error}", error.keys) from None
    warnings = tuple(problem.message for problem in findings.warnings)
    return Layout(words, cfg, predicted.step_s if predicted else _CPU_STEP_S, warnings)


def unit_of(own: Layout, cluster: Cluster) -> int:
    """The fewest nodes by which it can grow."""
    for unit in range(own.block, own.nodes, own.block):
        try:
            if own.nodes % unit == 0 and layout_of(own.args, cluster, own.nodes + unit):
                return unit
        except ConfigError:
            continue
    return own.nodes
