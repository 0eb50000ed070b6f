"""Each precision's quantizers, as Transformer Engine's recipes have them by default, and where it runs natively."""

import functools
from collections.abc import Callable

import torch

from perf_recipes.model.precision import MXFP8, NVFP4, Format
from perf_recipes.runtime.backends.portable.quantization.matmuls import Products, QuantizedLinear, Scheme
from perf_recipes.runtime.backends.portable.quantization.quantizers import Blockwise, Mxfp8, Nvfp4, PerTensor
from perf_recipes.runtime.backends.portable.quantization.rounding import E4M3, Element

_SCALING_BLOCK = 128
_PROBE_TOLERANCE = 0.005  # above what a GPU's shorter FP8 sums lose, and far below a misplaced scale


def scheme_of(found: Format, gradient: Element, generator: Callable[[], torch.Generator]) -> Scheme:
    """``gradient`` is the type of FP8 gradients. Delayed scaling gets current scaling's, whose matmuls it shares."""
    if found.name == NVFP4.name:
        return Scheme(Nvfp4(), Nvfp4(square=True), Nvfp4(generator=generator()), found.block)
    if found.name == MXFP8.name:
        return Scheme(Mxfp8(E4M3), Mxfp8(E4M3), Mxfp8(gradient), found.block)
    if found.name == "fp8sc":
        return Scheme(Blockwise(E4M3), Blockwise(E4M3, square=True), Blockwise(gradient), _SCALING_BLOCK)
    return Scheme(PerTensor(E4M3), PerTensor(E4M3), PerTensor(gradient), found.block)


def _three_products(found: Format, gradient: Element, device: torch.device, size: int, native: bool) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(0)
    x, weight, grad_y = torch.randn(3, size, size, generator=generator, device=device).pow_(3)
    products = Products(QuantizedLinear(scheme_of(found, gradient, lambda: generator), native), x, weight)
    y, grad_x = products.output(x, x.dtype), products.input_gradient(grad_y)
    products.add_weight_gradient(grad_weight := torch.zeros_like(weight), x)
    return torch.stack([y, grad_x, grad_weight])


@functools.cache
def multiplies_natively(found: Format, gradient: Element, device: torch.device) -> bool:
    """Whether PyTorch has a kernel for the format on this device, and its three products agree with the emulation."""
    for size in (16, 48, 384):
        emulated = _three_products(found, gradient, device, size, False)
        try:
            error = _three_products(found, gradient, device, size, True) - emulated
        except (RuntimeError, ValueError):  # how PyTorch says that the GPU or its cuBLAS lacks the format
            return False
        if not error.norm() <= _PROBE_TOLERANCE * emulated.norm():
            return False
    return True
