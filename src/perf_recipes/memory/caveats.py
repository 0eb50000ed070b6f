"""Where an estimate lies outside what has been measured on a GPU."""

from collections.abc import Iterator

from perf_recipes.config.megatron import foreign_settings
from perf_recipes.config.optimizers import is_layer_wise, uses_muon
from perf_recipes.config.standing import PASSED_ON
from perf_recipes.model.spec import ModelSpec


def caveats(spec: ModelSpec) -> Iterator[str]:
    """A sentence for each."""
    cfg, model = spec.cfg, spec.cfg.model
    if cfg.target.backend == "portable":
        yield "The memory estimate assumes the NVIDIA backend's fused kernels; the portable backend may differ."
    used = {
        "offloading of whole layers": model.cpu_offloading,
        "optimizer CPU offload": cfg.get("optimizer.optimizer_cpu_offload"),
        "Muon": uses_muon(cfg),
        "captured per-layer CUDA graphs": model.cuda_graph_impl in ("local", "transformer_engine"),
    }
    if names := [name for name, is_used in used.items() if is_used]:
        yield f"The memory estimate for {' and '.join(names)} has been validated only against `rehearse`, not on a GPU."
    if is_layer_wise(cfg) and cfg.optimizer.layer_wise_param_layout == "padded":
        yield "The estimates leave out the padding of optimizer.layer_wise_param_layout=padded; `rehearse` counts it."
    if not model.moe_expert_rank_capacity_factor and spec.load_spread():
        yield "The memory estimate assumes nearly balanced expert load. An untrained router may need far more memory."
    if keys := [key for key in foreign_settings(cfg) if key in PASSED_ON]:
        yield f"Not modelled in the memory or step time estimates: {', '.join(keys)}."
