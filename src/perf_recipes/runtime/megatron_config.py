"""From the plain data of a `ConfigContainer` to Megatron-Core's config objects."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from perf_recipes.config import ConfigContainer, megatron_settings
from perf_recipes.config.megatron import foreign_settings
from perf_recipes.errors import ConfigError

# Megatron-Core picks its fused kernels by the identity of these functions.
_ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "quick_gelu": quick_gelu,
    "squared_relu": squared_relu,
}


def _settings(cfg: ConfigContainer, section: Literal["model", "ddp", "optimizer"]) -> dict[str, Any]:
    settings = megatron_settings(cfg, section)
    for name, value in settings.items():
        # The MoE and sparse-attention fields of that ending take short names such as "fp32".
        if name.endswith("dtype") and not name.startswith(("moe_", "dsa_")) and value is not None:
            settings[name] = getattr(torch, value)
    return settings


def transformer_config(cfg: ConfigContainer, **backend_settings: Any) -> Any:
    """The model's config, which also steers the pipeline schedules."""
    settings = _settings(cfg, "model")
    settings["activation_func"] = _ACTIVATIONS[cfg.model.activation_func]
    settings["attention_backend"] = AttnBackend[cfg.model.attention_backend]
    config_class = MLATransformerConfig if cfg.model.multi_latent_attention else TransformerConfig
    if cfg.model.window_size is not None:
        settings["window_size"] = tuple(cfg.model.window_size)
    if cfg.dataset.reset_attention_mask:  # NCCL EP sizes its buffers by the packed row
        settings["max_seq_length_per_sample"] = cfg.train.micro_batch_size * cfg.model.seq_length
    config = config_class(**settings | backend_settings)
    if cfg.model.position_embedding_type == "yarn":  # the models read these from the config, which has no such fields
        for key, value in cfg.flat(aliases=False).items():
            if key.startswith("model.yarn_"):
                setattr(config, key.removeprefix("model."), value)
    return config


def ddp_config(cfg: ConfigContainer) -> Any:
    """The config of Megatron-Core's DDP or FSDP wrapper."""
    return DistributedDataParallelConfig(**_settings(cfg, "ddp"))


def optimizer_config(cfg: ConfigContainer) -> Any:
    """The optimizer's config."""
    return OptimizerConfig(**_settings(cfg, "optimizer"))


def check_passed_on(cfg: ConfigContainer, **backend_settings: Any) -> None:
    """Megatron-Core's objection to a key that our rules do not cover is bad input, like any other refusal."""
    if keys := list(foreign_settings(cfg)):
        try:
            validated(cfg, **backend_settings)
        except (AssertionError, ValueError, NotImplementedError) as error:
            message = f"Megatron-Core refuses this config, which sets {', '.join(keys)}: {str(error).rstrip('.')}."
            raise ConfigError(f"{message} `perf-recipes check` suggests a fix.", keys) from error


def validated(cfg: ConfigContainer, **backend_settings: Any) -> dict[str, Any]:
    """All three by section, after the checks that Megatron-Core puts off until it builds the wrapper and optimizer."""
    model, ddp, optimizer = transformer_config(cfg, **backend_settings), ddp_config(cfg), optimizer_config(cfg)
    ddp.finalize()
    if not ddp.use_megatron_fsdp:
        DistributedDataParallel._validate_config(model, ddp)
    optimizer.validate()
    optimizer.finalize_optimizer_config()
    return {"model": model, "ddp": ddp, "optimizer": optimizer}
