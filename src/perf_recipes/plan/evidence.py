"""Where a step time rests on nothing that was measured."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import layer_symbols
from perf_recipes.config.optimizers import uses_muon
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.hardware import hardware_of
from perf_recipes.plan.pricing import fitted, measured_as
from perf_recipes.tuning import precision_of


def features_of(cfg: ConfigContainer) -> set[str]:
    """Ways of running that differ enough for each to need measurements of its own."""
    model, has_experts = cfg.model, bool(cfg.model.num_moe_experts)
    has_mamba = "M" in layer_symbols(cfg)
    used = {
        "the portable backend": cfg.target.backend == "portable",
        "a hybrid (Mamba) model with fused experts": has_mamba
        and has_experts
        and model.use_transformer_engine_op_fuser,
        "Megatron-FSDP with MoE": cfg.ddp.use_megatron_fsdp and has_experts,
        "context parallelism with MoE": model.context_parallel_size > 1 and has_experts,
        "a hybrid (Mamba) model with pipeline parallelism": has_mamba and model.pipeline_model_parallel_size > 1,
        "NVFP4 experts in a non-hybrid model": has_experts and cfg.mixed_precision.fp4 and not model.is_hybrid_model,
        "Muon": uses_muon(cfg),
        "deterministic kernels": cfg.get("model.deterministic_mode"),
        "optimizer CPU offload": cfg.get("optimizer.optimizer_cpu_offload"),
    }
    return {name for name, is_used in used.items() if is_used}


def outside_evidence(spec: ModelSpec, *, calibrated: bool = False) -> Iterator[str]:
    """A sentence for each way in which the config is unlike every row that the constants were fitted to."""
    evidence, cfg, model, gpu = fitted()["evidence"], spec.cfg, spec.cfg.model, spec.cfg.target.gpu
    if cfg.target.proxy == "local":
        if calibrated:
            yield "A local proxy's time is scaled from your run, and its breakdown is only a guess."
        else:
            yield (
                f"This is a local proxy's time on {gpu}, not on this machine. For this machine, run the proxy and "
                "then add --calibrate RUN_DIR."
            )
        return
    if gpu not in evidence["precisions"]:
        like = measured_as(hardware_of(cfg))
        yield (
            f"Extrapolated: no calibration run used {gpu}, so this applies {like}'s efficiencies to {gpu}'s published "
            "peaks."
        )
    elif precision_of(cfg) not in evidence["precisions"][gpu]:
        yield f"Extrapolated: no calibration run used {precision_of(cfg)} on {gpu}."
    for key, (least, most) in evidence["sizes"].items():
        if not least <= cfg.get(key) <= most:
            yield f"Extrapolated: {key}={cfg.get(key)} is outside the calibrated range of {least:,} to {most:,}."
    for kind in sorted({type(layer).__name__ for layer in spec.layers} - set(evidence["layers"])):
        yield f"Extrapolated: no calibration run used {kind} layers."
    for feature in sorted(features_of(cfg) - set(evidence["features"])):
        yield f"Extrapolated: no calibration run used {feature}."
    if spec.load_spread() and not model.moe_expert_rank_capacity_factor:
        yield (
            "The prediction assumes the expert load imbalance typical of step 100. Earlier steps are slower, and "
            "later steps faster."
        )
