"""A run against the published result of the same model, precision, system and shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from perf_recipes import catalog
from perf_recipes.config import ConfigContainer, flops_per_token, parameter_count
from perf_recipes.config.published import PROXY_CHANGES, Published, published_results
from perf_recipes.errors import ConfigError
from perf_recipes.tuning import RecipeName, precision_of

_ARCHITECTURE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "vocab_size"),
    *("num_moe_experts", "moe_ffn_hidden_size", "moe_router_topk", "mtp_num_layers", "hybrid_layer_pattern"),
)
_LAYOUT = {
    "micro_batch_size": "train.micro_batch_size",
    "tp": "model.tensor_model_parallel_size",
    "pp": "model.pipeline_model_parallel_size",
    "cp": "model.context_parallel_size",
    "vp": "model.virtual_pipeline_model_parallel_size",
    "ep": "model.expert_model_parallel_size",
}


@dataclass(frozen=True, slots=True)
class Comparison:
    """Either a result and the run's share of its tokens per second, or why there is none."""

    why_not: str | None = None
    published: Published | None = None
    ratio: float | None = None
    caveats: list[str] = field(default_factory=list)
    other_containers: dict[str, int] = field(default_factory=dict)


def compare(
    cfg: ConfigContainer, gpu: str | None, tokens_per_s: float | None, container: str | None = None
) -> Comparison:
    """By tokens per second, since FLOP counts differ between releases. `gpu` is the one that the config ran on."""
    if cfg.target.proxy == "local":
        return Comparison("a local proxy is a smaller model than any that was published")
    if (model := _model_of(cfg)) is None:
        return Comparison(
            f"the recipe {cfg.target.recipe or 'of this run'} does not match the name of a built-in model"
        )
    rows = [row for row in published_results() if row.model == model]
    if not rows:
        return Comparison(f"no result is published for {model}")
    variant, changes = _variant(cfg, model)
    if changes:
        return Comparison(f"the model differs from {model}: {', '.join(changes)}")
    tests: list[tuple[str, Any, Callable[[Published], Any]]] = [
        ("the model", variant or "as it is", lambda row: row.variant or "as it is"),
        ("the GPU", gpu or "of another kind", lambda row: row.gpu),
        ("the precision", precision_of(cfg), lambda row: row.precision),
        ("the number of GPUs", cfg.target.num_gpus, lambda row: row.num_gpus),
        ("the sequence length", cfg.model.seq_length, lambda row: row.seq_length),
        ("the global batch", cfg.train.global_batch_size, lambda row: row.global_batch_size),
    ]
    for what, ours, theirs in tests:
        offered = ", ".join(map(str, sorted({theirs(row) for row in rows})))
        if not (rows := [row for row in rows if theirs(row) == ours]):
            return Comparison(
                f"{what} differs: {ours} here, but {offered} in the closest published results for {model}"
            )
    if tokens_per_s is None:
        return Comparison("the run has no step time")
    chosen = max(rows, key=lambda row: (_is_release(row, container), row.release, -len(_layout(cfg, row))))
    others = {row.container: row.tokens_per_s_per_gpu for row in rows if row.container != chosen.container}
    return Comparison(
        None, chosen, tokens_per_s / chosen.tokens_per_s_per_gpu, _caveats(cfg, chosen, container), others
    )


def published_for(cfg: ConfigContainer) -> Published | None:
    """The result that a run of this config on its own GPUs would be compared with."""
    return compare(cfg, cfg.target.gpu, 1).published


def is_reduced(cfg: ConfigContainer) -> bool:
    """Whether it has clearly fewer parameters than the model that its recipe is named for."""
    model = _model_of(cfg)
    return model is not None and parameter_count(cfg) < 0.9 * parameter_count(_full_scale(cfg, model))


def _full_scale(cfg: ConfigContainer, model: str) -> ConfigContainer:
    plain = [recipe for recipe in catalog.list_recipes() if recipe.model == model and not recipe.variant]
    return catalog.load_recipe(max(plain, key=lambda recipe: (recipe.gpu == cfg.target.gpu, recipe.num_gpus)).name)


def _model_of(cfg: ConfigContainer) -> str | None:
    try:
        model = RecipeName.parse(cfg.target.recipe or "").model
    except ConfigError:
        return None
    return model if any(recipe.model == model for recipe in catalog.list_recipes()) else None


def _variant(cfg: ConfigContainer, model: str) -> tuple[str, Sequence[str]]:
    """The published variant that the config is, and how it differs from that. Some recipes are proxies themselves."""
    full = _full_scale(cfg, model)
    variant = "with token dropping" if cfg.get("model.moe_expert_capacity_factor") else ""
    if model == "deepseek_v3" and all(cfg.get(key) == value for key, value in PROXY_CHANGES.items()):
        variant = "proxy"
        for key, value in PROXY_CHANGES.items():
            full.set(key, value)
    elif model == "deepseek_v3" and not cfg.model.mtp_num_layers:
        variant, full.model.mtp_num_layers = "without MTP", cfg.model.mtp_num_layers
    keys = [key for name in _ARCHITECTURE if cfg.get(key := f"model.{name}") != full.get(key)]
    changes = [f"{key} is {cfg.get(key)}, not {full.get(key)}" for key in keys]
    full.model.seq_length = cfg.model.seq_length
    if not changes and abs((ratio := flops_per_token(cfg) / flops_per_token(full)) - 1) > 0.001:
        changes = [f"{ratio:.3f} times the FLOPs per token"]
    return variant, changes


def _is_release(row: Published, container: str | None) -> bool:
    return container is not None and row.container.removesuffix(".00") == container.removesuffix(".00")


def _layout(cfg: ConfigContainer, row: Published) -> list[str]:
    pairs = {name: (getattr(row, name), cfg.get(key)) for name, key in _LAYOUT.items()}
    if row.fsdp is not None:
        pairs["fsdp"] = bool(row.fsdp), cfg.ddp.use_megatron_fsdp
    return [f"{name} {theirs} (here {ours})" for name, (theirs, ours) in pairs.items() if theirs != ours]


def _caveats(cfg: ConfigContainer, row: Published, container: str | None) -> list[str]:
    caveats = [row.note] if row.note else []
    if container and not _is_release(row, container):
        caveats.append(f"nothing is published for container {container}, so the newest published result is used")
    if layout := _layout(cfg, row):
        caveats.append(f"the published run used {', '.join(layout)}")
    if cfg.model.num_moe_experts and not cfg.model.moe_router_force_load_balancing:
        caveats.append("the published run forced balanced routing, and this run did not")
    if cfg.target.backend == "portable":
        caveats.append("the published run used NVIDIA's kernels, and this run used the portable backend")
    return caveats
