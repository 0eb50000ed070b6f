"""Generalized tensor parallelism: weights sharded over more ranks than compute is, and gathered for each use."""

from typing import Any

from megatron.core.process_groups_config import resolve_gtp_remat_group
from megatron.core.tensor_parallel import gtp_api

from perf_recipes.config import ConfigContainer


def _in_use(config: Any) -> bool:
    return bool(config.gtp_weight_remat_size > 1 or config.expert_gtp_weight_remat_size > 1)


def configure(cfg: ConfigContainer, config: Any, groups: Any) -> None:
    """Shards are padded for the precision, and may live in registered memory, so this precedes the model."""
    if not _in_use(config):
        return
    gtp_api.configure_gtp_remat_from_recipe(
        fp4=config.fp4 is not None,
        fp8=config.fp8 is not None,
        fp8_recipe=config.fp8_recipe,
        calculate_per_token_loss=config.calculate_per_token_loss,
        reduce_scatter_with_fp32_accumulation=cfg.get("ddp.gtp_remat_reduce_scatter_with_fp32_accumulation"),
    )
    for is_expert, collectives in ((False, config.gtp_remat_nccl_ub), (True, config.gtp_expert_remat_nccl_ub)):
        if collectives:
            gtp_api.register_gtp_symm_pool(
                resolve_gtp_remat_group(groups, is_expert=is_expert), collectives=collectives
            )


def connect(config: Any, chunks: list[Any]) -> None:
    """Once the optimizer has placed the weights: register them, and order their prefetches around any graphs."""
    if not _in_use(config):
        return
    gtp_api.move_gtp_weights_to_symm_pool(chunks)
    gtp_api.classify_gtp_remat_chains(
        chunks,
        cuda_graph_modules=config.cuda_graph_modules,
        moe_shared_expert_overlap=config.moe_shared_expert_overlap,
        cuda_graph_impl=config.cuda_graph_impl,
    )


def release(config: Any) -> None:
    """NCCL cannot shut down while it holds the registered memory."""
    if _in_use(config) and (config.gtp_remat_nccl_ub or config.gtp_expert_remat_nccl_ub):
        gtp_api.deregister_and_clear_gtp_symm_pools()
