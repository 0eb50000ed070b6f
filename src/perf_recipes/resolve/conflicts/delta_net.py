"""What the gated delta net's kernels cannot do."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.documents import ATTENTION
from perf_recipes.config.layers import layer_symbols
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import GRANULARITY, RECOMPUTED, Conflict, requires, without

DELTA_NET_KERNEL = Rule("delta-net-kernel", "impossible")

_KERNEL, _DETERMINISTIC, _WIDTH = "model.gdn_kernel_backend", "model.deterministic_mode", "model.linear_key_head_dim"
_WIDEST_KEY = 256  # in flash-linear-attention's kernels


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """The portable backend has a kernel of its own, whatever `model.gdn_kernel_backend` says."""
    rule, is_built = DELTA_NET_KERNEL, "G" in layer_symbols(cfg)
    if cfg.get(GRANULARITY) == "selective":
        if not is_built:
            yield from without(cfg, rule, RECOMPUTED, {"gdn", "gdn_norm_out"}, "the model has no gated delta net")
        elif "gdn" in (cfg.get(RECOMPUTED) or ()):
            yield from without(cfg, rule, RECOMPUTED, {"gdn_norm_out"}, "gdn already recomputes the output norm")
    if not is_built:
        return
    if cfg.get(_DETERMINISTIC):
        if cfg.get(ATTENTION):
            why = "the deterministic gated delta net does not take packed sequences"
            yield Conflict(rule, why, {_DETERMINISTIC: False}, (ATTENTION,))
        why = "the fused kernel before the delta rule is not deterministic"
        yield from requires(cfg, rule, "model.gdn_pre_gated_delta_rule_fusion", False, why, _DETERMINISTIC)
    if cfg.get(_KERNEL) == "fla" and cfg.get(_DETERMINISTIC):
        yield Conflict(rule, "fla's delta rule is not deterministic", {_KERNEL: "torch"}, (_DETERMINISTIC,))
    if cfg.target.backend == "portable":
        return
    if cfg.get(_KERNEL) == "fla" and cfg.get(_WIDTH) > _WIDEST_KEY:
        yield Conflict(rule, f"fla's delta rule takes keys up to {_WIDEST_KEY} wide", {_KERNEL: "torch"}, (_WIDTH,))
    if cfg.get(_KERNEL) == "torch" and cfg.get(ATTENTION):
        yield Conflict(rule, "torch's delta rule does not take packed sequences", {_KERNEL: "fla"}, (ATTENTION,))
