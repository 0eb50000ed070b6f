"""The typed config, and what can be worked out from it without torch."""

from typing import TYPE_CHECKING

from perf_recipes.config.arithmetic import (
    data_parallel_size,
    expert_data_parallel_size,
    expert_tensor_parallel_size,
    num_microbatches,
    padded_vocab_size,
)
from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.gpus import GPUS, Gpu
from perf_recipes.config.layers import full_hybrid_pattern, moe_layer_mask
from perf_recipes.config.layout import balanced_layout, parse_layout
from perf_recipes.config.megatron import megatron_settings
from perf_recipes.config.model import ModelConfig
from perf_recipes.config.section import ValidationConfig
from perf_recipes.config.sections import (
    CheckpointConfig,
    CommOverlapConfig,
    DatasetConfig,
    DistributedDataParallelConfig,
    DistributedInitConfig,
    LoggerConfig,
    MixedPrecisionConfig,
    OptimizerConfig,
    ProfilingConfig,
    RerunStateMachineConfig,
    RNGConfig,
    SchedulerConfig,
    TargetConfig,
    TokenizerConfig,
    TrainingConfig,
)
from perf_recipes.config.storage import load_config, save_config, to_yaml

if TYPE_CHECKING:
    from perf_recipes.model.spec import flops_per_token, parameter_count
else:

    def __getattr__(name):
        """The counts are sums over the model, which is described in terms of this package."""
        if name not in ("flops_per_token", "parameter_count"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from perf_recipes.model import spec

        return getattr(spec, name)


__all__ = [
    "GPUS",
    "CheckpointConfig",
    "CommOverlapConfig",
    "ConfigContainer",
    "DatasetConfig",
    "DistributedDataParallelConfig",
    "DistributedInitConfig",
    "Gpu",
    "LoggerConfig",
    "MixedPrecisionConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ProfilingConfig",
    "RNGConfig",
    "RerunStateMachineConfig",
    "SchedulerConfig",
    "TargetConfig",
    "TokenizerConfig",
    "TrainingConfig",
    "ValidationConfig",
    "balanced_layout",
    "data_parallel_size",
    "expert_data_parallel_size",
    "expert_tensor_parallel_size",
    "flops_per_token",
    "full_hybrid_pattern",
    "load_config",
    "megatron_settings",
    "moe_layer_mask",
    "num_microbatches",
    "padded_vocab_size",
    "parameter_count",
    "parse_layout",
    "save_config",
    "to_yaml",
]
