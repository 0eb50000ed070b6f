"""Settings that run, as some of NVIDIA's recipes show, and that Megatron-LM's entry point refuses or warns of."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.needs import ENGINE, unsafe_kernels

UNSAFE_KERNEL = Rule("unsafe-kernel", "policy")
GATHER_OVERLAP_ALONE = Rule("gather-overlap-alone", "policy")
ROUTER_PRECISION = Rule("router-precision", "policy")

_GATHER, _REDUCE = "comm_overlap.overlap_param_gather", "comm_overlap.overlap_grad_reduce"
_ROUTER, _EXPERTS = "model.moe_router_dtype", "model.num_moe_experts"
_MANY_EXPERTS = 32


def problems(resolution: Resolution, running: bool) -> Iterator[Problem]:
    """A run knows its libraries' versions, and refuses a kernel that is unsafe with them."""
    cfg = resolution.config
    for need in () if running or cfg.target.backend == "portable" else unsafe_kernels(cfg):
        message = (
            f"{setting(cfg, need.key)} can make training unstable before Transformer Engine {need.libraries[ENGINE]}, "
            f"and the job will not start on an older one. Check your image with --image, or set {need.without}."
        )
        yield UNSAFE_KERNEL.warning((need.key,), message)
    if cfg.get(_GATHER) and not cfg.get(_REDUCE) and resolution.changed(_GATHER, _REDUCE):
        message = (
            f"Megatron-LM does not allow {setting(cfg, _GATHER)} with {setting(cfg, _REDUCE)}. Try {_GATHER}=false."
        )
        yield GATHER_OVERLAP_ALONE.warning((_GATHER, _REDUCE), message, {_GATHER: False})
    if _routes_coarsely(cfg) and not _routes_coarsely(resolution.original):
        message = f"Routing among {cfg.get(_EXPERTS)} experts can be unstable with {setting(cfg, _ROUTER)}. Try fp32."
        yield ROUTER_PRECISION.warning((_ROUTER, _EXPERTS), message, {_ROUTER: "fp32"})


def _routes_coarsely(cfg: ConfigContainer) -> bool:
    return (cfg.get(_EXPERTS) or 0) >= _MANY_EXPERTS and not cfg.get(_ROUTER)
