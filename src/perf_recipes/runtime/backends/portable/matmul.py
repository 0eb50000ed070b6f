"""Matrix products that are fast in every dtype on every device, and weight gradients that land in place."""

import functools

import torch
from torch import Tensor


@functools.cache
def cpu_multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU has matmul instructions for ``dtype``. Emulated ones run up to 60 times slower than FP32."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return True


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` itself, or its exact FP32 copy where the device would multiply its dtype slowly."""
    return tensor.float() if tensor.is_cpu and not cpu_multiplies_natively(tensor.dtype) else tensor


def compiles_each_shape(tensor: Tensor) -> bool:
    """Whether its products go to oneDNN, where each new shape costs milliseconds, and a megabyte that it keeps."""
    return tensor.is_cpu and tensor.element_size() == 2 and cpu_multiplies_natively(tensor.dtype)


@functools.cache
def _onednn_is_faster() -> bool:
    """PyTorch gives FP32 products to MKL, which keeps its AVX-512 kernels for Intel's CPUs. oneDNN has no such rule."""
    is_amd = hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch._C._has_mkldnn


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """It repacks an operand at each call, which only a large product repays."""
    large = len(left) >= 512 and len(left) * right.numel() >= 2**26
    return large and left.is_cpu and left.dtype == torch.float32 and _onednn_is_faster()


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """``left @ right``, for shapes that recur: oneDNN generates a kernel for each. ``left`` may have more axes."""
    rows, shape = left.reshape(-1, left.shape[-1]), (*left.shape[:-1], right.shape[1])
    if _suits_onednn(rows, right):
        flat = torch.ops.mkldnn._linear_pointwise(rows, right.T, None, "none", [], "")
        out: Tensor = torch.ops.aten._unsafe_view(flat.to(dtype), shape)  # a pipeline cannot free a view's memory
    else:
        out = left.new_empty(shape, dtype=dtype)
        multiply_into(out.view(len(rows), shape[-1]), rows, right)
    return out


def multiply_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """``out = left @ right``."""
    left, right = widened(left), widened(right)
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    elif out.is_cuda:
        torch.mm(left, right, out_dtype=out.dtype, out=out)
    else:
        out.copy_(left @ right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right`` with no temporary where possible. ``total`` may be FP32 when the factors are not."""
    left, right = widened(left), widened(right)
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


def gradient_buffer(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Where a backward pass adds the gradient of ``weight``, and what it then returns to autograd.

    Under Megatron-Core's DDP the first is the step's own accumulator, which saves a weight-sized temporary and
    a pass over it per microbatch. Autograd still gets a zero that takes no memory, so that DDP's hook fires.
    """
    main_grad: Tensor | None = getattr(weight, "main_grad", None)
    if main_grad is None or hasattr(weight, "__fsdp_param__"):  # Megatron-FSDP lends its buffer only afterwards
        gradient = torch.zeros_like(weight)
        return gradient, gradient
    if not getattr(weight, "shared_embedding", False):  # the lookup's share of a tied weight comes through autograd
        weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return main_grad, torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
