"""Apex's fused weight gradient, which Megatron-Core's LM head uses even beside Transformer Engine."""

import sys

import torch

from perf_recipes.rehearsal.gpu.matmuls import PRECISIONS
from perf_recipes.rehearsal.ledger import LEDGER, Matmul
from perf_recipes.rehearsal.stand_ins.library import provide, require


def _accumulate(inputs: torch.Tensor, grad_outputs: torch.Tensor, main_grad: torch.Tensor) -> None:
    weight = (grad_outputs.shape[-1], inputs.shape[-1])
    require(main_grad.shape == weight, f"main_grad has shape {tuple(main_grad.shape)}, and the gradient {weight}")
    matmul = Matmul("linear", weight, "weight gradient", PRECISIONS[inputs.dtype])
    LEDGER.multiplied(matmul, 2 * inputs.numel() * weight[0])


def install() -> None:
    """Provide the extension, and hide the rest of a real Apex, whose kernels would need a GPU."""
    kernels = dict.fromkeys(("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"), _accumulate)
    provide("fused_weight_gradient_mlp_cuda", {**kernels})
    sys.modules.update(dict.fromkeys(("apex", "amp_C")))  # type: ignore[arg-type]
