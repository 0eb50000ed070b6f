"""Where an estimate lies outside what has been measured on a GPU."""

from collections.abc import Iterator

from perf_recipes.model.spec import ModelSpec


def caveats(spec: ModelSpec) -> Iterator[str]:
    """A sentence for each."""
    cfg, model = spec.cfg, spec.cfg.model
    if cfg.target.backend == "portable":
        yield "The portable backend's memory is taken to be that of the NVIDIA backend's fused kernels."
    used = {
        "offloading of whole layers": model.cpu_offloading,
        "an optimizer on the host": cfg.get("optimizer.optimizer_cpu_offload"),
        "captured per-layer CUDA graphs": model.cuda_graph_impl in ("local", "transformer_engine"),
    }
    if names := [name for name, is_used in used.items() if is_used]:
        yield f"Memory under {' and '.join(names)} has been compared with rehearsals only, not with a GPU."
    if not model.moe_expert_rank_capacity_factor and spec.load_spread():
        yield "Tokens are taken to be spread almost evenly over the experts. An untrained router may need far more."
    for key in spec.unmodelled():
        yield f"Neither the memory nor the step time allows for {key}."
