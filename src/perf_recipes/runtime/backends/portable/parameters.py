"""Megatron-Core's conventions for making a parameter."""

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


def training_device() -> torch.device:
    """The current device as Megatron-Core sees it: the CPU when training there, even on a machine with a GPU."""
    return torch.device(layers.torch.cuda.current_device())


def initial_device(config: TransformerConfig) -> torch.device:
    """Where new weights are made."""
    return torch.device("cpu") if config.use_cpu_initialization else training_device()


def replicated(value: Tensor, config: TransformerConfig) -> nn.Parameter:
    """A parameter that all tensor-parallel ranks hold.

    Under sequence parallelism each sees other tokens, and the mark has their gradients summed.
    """
    parameter = nn.Parameter(value)
    parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return parameter
