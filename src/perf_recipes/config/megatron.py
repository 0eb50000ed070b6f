"""The config as keyword arguments for Megatron-Core's config classes."""

from typing import Any, Literal

from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.layers import compress_ratios, has_compressed_attention, has_delta_net
from perf_recipes.config.optimizers import is_layer_wise, optimizer_name
from perf_recipes.config.standing import OURS

# Names that Megatron-Core has deprecated for another spelling, which is passed instead.
_DEPRECATED = {"model.cuda_graph_scope", "model.moe_hybridep_num_sms", "model.moe_deepep_num_sms"}


def foreign_settings(cfg: ConfigContainer) -> dict[str, Any]:
    """The keys that are not ours and differ from Megatron-Core's defaults, each with that default."""
    held = {
        f"{section.NAME}.{name}": value
        for section in (cfg.model, cfg.ddp, cfg.optimizer)
        for name, value in section._undeclared.items()
    }
    if not held:
        return {}
    from perf_recipes.config.megatron_fields import FIELDS

    return {key: FIELDS[key][1] for key, value in held.items() if key not in OURS and value != FIELDS[key][1]}


def megatron_settings(cfg: ConfigContainer, section: Literal["model", "ddp", "optimizer"]) -> dict[str, Any]:
    """The arguments of `(MLA)TransformerConfig`, `DistributedDataParallelConfig` or `OptimizerConfig`.

    They are plain data. The caller turns these names into objects: every `*dtype` but `moe_*_dtype` and
    `dsa_*_dtype`, `activation_func` and `attention_backend`; and it builds `quant_recipe`, which is left out.
    """
    from perf_recipes.config.megatron_fields import FIELDS, LATENT_ATTENTION_ONLY

    skipped = _DEPRECATED if cfg.model.multi_latent_attention else _DEPRECATED | LATENT_ATTENTION_ONLY
    settings = {
        key.removeprefix(f"{section}."): value
        for key, value in cfg.flat().items()
        if key.startswith(f"{section}.") and key in FIELDS and key not in skipped
    }
    if section == "model":
        settings["mtp_num_layers"] = cfg.model.mtp_num_layers or None  # Megatron-Core tests it against None.
        settings["offload_modules"] = cfg.model.offload_modules or []  # Megatron-Core iterates over it.
        settings["is_hybrid_model"] = cfg.model.hybrid_layer_pattern is not None
        if has_delta_net(cfg):  # Its layers differ in their weights, so each has its own keys in a checkpoint.
            settings |= {"experimental_attention_variant": "gdn", "hetereogenous_dist_checkpoint": True}
        if has_compressed_attention(cfg):
            settings["csa_compress_ratios"] = compress_ratios(cfg)
        if cfg.model.moe_flex_dispatcher_backend is None:
            del settings["moe_flex_dispatcher_backend"]
    if section == "optimizer":
        settings["optimizer"] = optimizer_name(cfg)
        if is_layer_wise(cfg):
            settings |= {"use_layer_wise_distributed_optimizer": True, "use_distributed_optimizer": False}
        else:
            del settings["layer_wise_param_layout"]  # Megatron-Core refuses any but its own default.
    by_engine = (cfg.mixed_precision.fp8 or cfg.mixed_precision.fp4) and cfg.target.backend != "portable"
    if section == "optimizer" and not by_engine:
        settings["fp8_recipe"] = None  # The optimizer takes any recipe to mean that weights are quantized.
    return settings
