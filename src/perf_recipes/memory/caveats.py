"""Where an estimate lies outside what has been measured on a GPU."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer


def caveats(cfg: ConfigContainer) -> Iterator[str]:
    """A sentence for each."""
    model, precision = cfg.model, cfg.mixed_precision
    if cfg.target.backend == "portable":
        yield "The portable backend's memory is taken to be that of the NVIDIA backend's fused kernels."
    if cfg.target.gpu == "vrnvl72":
        yield "No memory has been measured on VRNVL72, and its capacity is the nominal 288 GB."
    used = {
        "FP8": precision.fp8,
        "FP4": precision.fp4,
        "offloading": model.cpu_offloading or model.fine_grained_activation_offloading,
        "the paged stash": model.moe_paged_stash,
        "Megatron-FSDP": cfg.ddp.use_megatron_fsdp,
        "CUDA graphs": model.cuda_graph_impl != "none",
    }
    if names := [name for name, is_used in used.items() if is_used]:
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        yield f"Memory under {listed} has been compared with rehearsals only, not with a GPU."
    is_capped = model.moe_expert_rank_capacity_factor or cfg.get("model.moe_expert_capacity_factor")
    if model.num_moe_experts and not model.moe_router_force_load_balancing and not is_capped:
        yield "Tokens are taken to be spread evenly over the experts. A rank that is sent more needs more."
