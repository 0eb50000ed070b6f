"""A resolved config at a glance, and the difference between two."""

from typing import Any

from perf_recipes import config
from perf_recipes.callable_package import calls
from perf_recipes.config import ConfigContainer
from perf_recipes.credentials import masked
from perf_recipes.memory import state_gib
from perf_recipes.model.pipeline import stages
from perf_recipes.tuning import precision_of

__all__ = ["describe", "differences"]


def describe(cfg: ConfigContainer) -> dict[str, Any]:
    """The facts that `perf-recipes show` prints, for a config that passes the checks. Layers count from 1."""
    model, has_experts = cfg.model, bool(cfg.model.num_moe_experts)
    return {
        "recipe": cfg.target.recipe,
        "gpu": cfg.target.gpu,
        "num_gpus": cfg.target.num_gpus,
        "nodes": -(-cfg.target.num_gpus // cfg.target.gpus_per_node),
        "precision": precision_of(cfg),
        "parameters": config.parameter_count(cfg),
        "flops_per_token": config.flops_per_token(cfg),
        "static_memory_gib": round(state_gib(cfg), 1),
        "parallel": {
            "tp": model.tensor_model_parallel_size,
            "pp": model.pipeline_model_parallel_size,
            "vp": model.virtual_pipeline_model_parallel_size,
            "cp": model.context_parallel_size,
            "dp": config.data_parallel_size(cfg),
            "ep": model.expert_model_parallel_size if has_experts else None,
            "expert_tp": config.expert_tensor_parallel_size(cfg) if has_experts else None,
            "expert_dp": config.expert_data_parallel_size(cfg) if has_experts else None,
        },
        "microbatches": config.num_microbatches(cfg),
        "tokens_per_step": cfg.train.global_batch_size * model.seq_length,
        "stages": [
            {
                "rank": stage.rank,
                "layers": [layer + 1 for layer in stage.layers],
                "embedding": stage.has_embedding,
                "mtp": stage.has_mtp,
                "loss": stage.has_loss,
            }
            for stage in stages(cfg)
        ],
        "environment": masked(dict(sorted(cfg.env_vars.items()))),
    }


def differences(first: ConfigContainer, second: ConfigContainer) -> dict[str, tuple[Any, Any]]:
    """The two values of each key that differs, under one spelling. The recipes' names are not a difference."""
    keys = [key for key in first.flat(aliases=False) | second.flat(aliases=False) if key != "target.recipe"]
    keys.sort(key=lambda key: key.startswith("env_vars."))
    return {key: (masked(a, key), masked(b, key)) for key in keys if (a := first.get(key)) != (b := second.get(key))}


calls(__name__, describe)
