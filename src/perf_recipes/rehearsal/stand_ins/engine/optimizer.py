"""The optimizer's kernels, and those that cast a shard of the master weights to a quantized format."""

from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.stand_ins.library import in_place, require


def _update(chunk_size: int, skip: Any, lists: list[list[torch.Tensor]], *options: Any) -> None:
    for tensors in zip(*lists, strict=True):
        require(len({tensor.numel() for tensor in tensors}) == 1, "Size mismatch among one parameter's tensors")


def _norm(chunk_size: int, skip: Any, lists: list[list[torch.Tensor]], *options: Any) -> tuple[Any, Any]:
    per_tensor = bool(options) and options[-1] is True
    return empty([1], torch.float32), empty([len(lists[0]) * per_tensor], torch.float32)


_UPDATES = ("adam", "adam_param_remainder", "adam_capturable", "adam_capturable_master", "sgd", "scale", "scale_tensor")
_IN_PLACE = (
    "multi_tensor_adam_fp8",
    "multi_tensor_compute_scale_and_scale_inv",
    "multi_tensor_compute_scale_inv_e8m0",
    "fp8_block_scaling_compute_partial_amax",
    "fp8_block_scaling_partial_cast",
    "mxfp8_scaling_compute_partial_amax",
    "mxfp8_scaling_partial_cast",
    "nvfp4_2d_multi_tensor_transpose",
    "nvfp4_compute_global_scale",
    "nvfp4_multi_tensor_2d_partial_cast",
    "nvfp4_multi_tensor_compute_partial_amax",
    "nvfp4_multi_tensor_fused_scale",
)

KERNELS: dict[str, Callable[..., Any]] = {
    **{f"multi_tensor_{name}": _update for name in _UPDATES},
    "multi_tensor_l2norm": _norm,
    "multi_tensor_unscale_l2norm": _norm,
    **dict.fromkeys(_IN_PLACE, in_place),
}
