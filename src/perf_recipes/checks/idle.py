"""Features that are on, and are left with nothing to do."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import layer_symbols, window_mask
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.model.layers import KINDS
from perf_recipes.model.spec import kinds_of
from perf_recipes.resolve import Resolution

IDLE_RECOMPUTE = Rule("idle-recompute", "policy")
IDLE_FEATURE = Rule("idle-feature", "policy")

_RECOMPUTED, _GRANULARITY = "model.recompute_modules", "model.recompute_granularity"
_MODULE_LISTS = (_RECOMPUTED, "model.offload_modules", "model.cuda_graph_modules")


def problems(resolution: Resolution) -> Iterator[Problem]:
    """Warnings, and only where the user changed one of the keys concerned."""
    for problem in (*_modules(resolution.config), *_features(resolution.config)):
        if any(resolution.is_typed(key) and resolution.changed(key) for key in problem.keys):
            yield problem


def _modules(cfg: ConfigContainer) -> Iterator[Problem]:
    model, layers = cfg.model, layer_symbols(cfg)
    recomputed = model.recompute_modules if model.recompute_modules is not None else ["core_attn"]
    fused = model.attention_backend not in ("unfused", "local")
    if fused and model.recompute_granularity == "selective" and "core_attn" in recomputed:
        message = f"core_attn in {_RECOMPUTED} saves almost no memory: fused attention never stores its scores."
        yield IDLE_RECOMPUTE.warning(
            (_RECOMPUTED, _GRANULARITY), f"{message} Recompute mlp, moe_act or layernorm instead."
        )
    kinds = kinds_of(cfg)
    present = {name for symbol in kinds.keys() & layers for name in kinds[symbol].modules.split()}
    absent = {name: kind.title for kind in reversed(KINDS) for name in kind.modules.split() if name not in present}
    if not model.moe_shared_expert_intermediate_size:
        absent.setdefault("shared_experts", "shared-expert")
    for key in _MODULE_LISTS:
        for name in (name for name in cfg.get(key) or () if name in absent):
            message = f"{name} in {key} has no effect, because the model has no {absent[name]} layers. Remove it."
            yield IDLE_FEATURE.warning((key,), message)


def _features(cfg: ConfigContainer) -> Iterator[Problem]:
    model, precision = cfg.model, cfg.mixed_precision
    edges = ("mixed_precision.num_layers_at_start_in_bf16", "mixed_precision.num_layers_at_end_in_bf16")
    balancing, weight = "model.moe_router_load_balancing_type", "model.moe_aux_loss_coeff"
    weighted, by_loss = any(_listed(cfg.get(weight))), any("aux" in kind for kind in _listed(cfg.get(balancing)))
    quantizes = precision.fp8 or precision.fp4
    for key, is_idle, outcome, *others in (
        (
            _GRANULARITY,
            model.recompute_granularity == "selective" and model.recompute_modules == [],
            "recomputes nothing",
            _RECOMPUTED,
        ),
        (
            "model.cpu_offloading",
            not model.cpu_offloading_num_layers,
            "offloads nothing",
            "model.cpu_offloading_num_layers",
        ),
        (
            "model.fine_grained_activation_offloading",
            not cfg.get(share := "model.activation_offload_fraction"),
            "offloads nothing",
            share,
        ),
        (
            "optimizer.optimizer_cpu_offload",
            not cfg.get(share := "optimizer.optimizer_offload_fraction"),
            "offloads nothing",
            share,
        ),
        (
            "mixed_precision.first_last_layers_bf16",
            quantizes and not any(map(cfg.get, edges)),
            "leaves no layer in BF16",
            *edges,
        ),
        (
            "mixed_precision.first_last_layers_bf16",
            quantizes and sum(map(cfg.get, edges)) >= model.num_layers,
            "leaves no layer to quantize",
            *edges,
        ),
        ("model.window_size", not any(window_mask(cfg)), "applies to no layer", "model.window_attn_skip_freq"),
        ("model.rope_scaling", model.rope_scaling_factor == 1, "scales nothing", "model.rope_scaling_factor"),
        (
            "model.use_mup",
            cfg.get(base := "model.mup_base_hidden_size") in (None, model.hidden_size),
            "scales no learning rate",
            base,
        ),
        (
            "model.mtp_num_layers",
            not model.mtp_loss_scaling_factor,
            "adds layers that learn nothing",
            "model.mtp_loss_scaling_factor",
        ),
        (balancing, model.num_moe_experts and by_loss and not weighted, "balances nothing", weight),
        (weight, model.num_moe_experts and weighted and not by_loss, "weights no loss", balancing),
        (
            "model.num_moe_experts",
            "E" not in layer_symbols(cfg),
            "is used by no layer",
            "model.moe_layer_freq" if model.hybrid_layer_pattern is None else "model.hybrid_layer_pattern",
        ),
        (
            "model.cuda_graph_impl",
            model.cuda_graph_impl != "none" and model.cuda_graph_warmup_steps >= cfg.train.train_iters,
            "captures nothing before the run ends",
            "model.cuda_graph_warmup_steps",
        ),
    ):
        if is_idle and cfg.get(key):
            given = " and ".join(setting(cfg, other) for other in others)
            yield IDLE_FEATURE.warning((key, *others), f"{setting(cfg, key)} {outcome} with {given}. Change either.")


def _listed[T](value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]
