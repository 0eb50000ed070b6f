"""Let Megatron-Core run without Transformer Engine, on a GPU or not."""

from typing import Any

import torch

from perf_recipes.runtime.patches.patch import Patch


class _NeverAnInstance:
    """Takes the place of a Transformer Engine class in `isinstance`."""


def _gradient_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:
        norms = torch.stack(torch._foreach_norm(tensors, dtype=torch.float32))
        return norms.square().sum().sqrt().reshape(1)
    # On CPU a dot product is several times faster than torch's norm, and loses fewer digits on long vectors.
    flat = (tensor.reshape(-1).float() for tensor in tensors)
    return torch.stack([values @ values for values in flat]).sum().sqrt().reshape(1)


def _scale(chunk_size: int, overflow: torch.Tensor, tensors: list[list[torch.Tensor]], factor: Any) -> None:
    gradients, results = tensors
    assert gradients is results, "clipping scales in place"
    if gradients:
        torch._foreach_mul_(gradients, factor.reshape(()))


def _refill_storage(released: torch.Tensor, rebuilt: torch.Tensor) -> None:
    """Through the storages, so that every view sees the values and autograd sees no write."""
    source = rebuilt.untyped_storage()
    released.untyped_storage().resize_(source.nbytes())
    released.untyped_storage().copy_(source)


def _wrapping_fp32(layer_wise: Any) -> Any:
    from megatron.core.optimizer.optimizer import FP32Optimizer

    def build(optimizers: list[Any], config: Any, groups: Any, **rest: Any) -> Any:
        if not config.bf16:
            pairs = zip(optimizers, rest["init_state_fn_list"], strict=True)
            optimizers = [FP32Optimizer(optimizer, config, init_state) for optimizer, init_state in pairs]
        return layer_wise(optimizers, config, groups, **rest)

    return build


_CLIP = "megatron.core.optimizer.clip_grads"
_PER_TENSOR = "without Transformer Engine or Apex, clipping reads one norm per parameter on the host"

PATCHES = (
    Patch(
        "megatron.core.activation_policy.recompute.checkpointing:_get_share_storage",
        lambda _: lambda: _refill_storage,
        "selective recompute builds an extension to save one copy, which takes a minute, ninja and a C++ compiler",
    ),
    Patch(
        "megatron.core.transformer.multi_token_prediction:is_inference_column_parallel_linear",
        lambda _: lambda module: False,
        "it calls isinstance on the mocks that stand for Transformer Engine's classes",
    ),
    Patch(
        "megatron.core.transformer.multi_latent_attention:QuantizedTensor",
        lambda real: real or _NeverAnInstance,
        "it is None without Transformer Engine, and is passed to isinstance",
    ),
    Patch(
        f"{_CLIP}:multi_tensor_applier",
        lambda _: lambda op, overflow, tensors, *args: op(0, overflow, tensors, *args),
        "where Transformer Engine is installed, its applier expects its own kernels",
    ),
    Patch(f"{_CLIP}:l2_norm_impl", lambda _: lambda _n, _o, lists, _p: (_gradient_norm(lists[0]), None), _PER_TENSOR),
    Patch(f"{_CLIP}:multi_tensor_scale_tensor_impl", lambda _: _scale, _PER_TENSOR),
)

WHILE_BUILDING_OPTIMIZER = (
    Patch(
        "megatron.core.optimizer:USING_PYTORCH_OPTIMIZER",
        lambda _: True,
        "where Transformer Engine is installed its Adam would be used, which needs CUDA",
    ),
    Patch(
        "megatron.core.optimizer:LayerWiseDistributedOptimizer",
        _wrapping_fp32,
        "it gives Muon the wrapper that copies and measures gradients only in BF16",
    ),
)
