"""Rounding FP32 values to those of a narrow float type. PyTorch has no cast to FP4, and none that is stochastic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT, _MANTISSA = 0x7F800000, 0x007FFFFF


class Element(NamedTuple):
    """A narrow float type."""

    dtype: torch.dtype
    mantissa_bits: int
    smallest_normal: float
    largest: float


E4M3 = Element(torch.float8_e4m3fn, 3, 2.0**-6, 448.0)
E5M2 = Element(torch.float8_e5m2, 2, 2.0**-14, 57344.0)
E2M1 = Element(torch.float4_e2m1fn_x2, 1, 1.0, 6.0)


def power_of_two_below(x: Tensor) -> Tensor:
    """The greatest that is at most each magnitude."""
    return (x.view(torch.int32) & _EXPONENT).view(torch.float32)


def power_of_two_above(x: Tensor) -> Tensor:
    """The least normal one that is at least each positive value."""
    return (x.view(torch.int32) + _MANTISSA).bitwise_and_(_EXPONENT).view(torch.float32)


def round_to_nearest_(x: Tensor, element: Element) -> Tensor:
    """In place. Ties go to even and large values saturate, as in a GPU's cast. A zero loses its sign."""
    binade = power_of_two_below(x.clamp_(-element.largest, element.largest)).clamp_(min=element.smallest_normal)
    shift = 1.5 * 2.0 ** (23 - element.mantissa_bits)  # a sum this large has no bits below the type's last one
    return x.add_(binade, alpha=shift).sub_(binade, alpha=shift)


def round_stochastically_(x: Tensor, element: Element, generator: torch.Generator) -> Tensor:
    """In place, to one of each value's two neighbours, with odds that keep its mean. Each takes 8 random bits."""
    binade = power_of_two_below(x.clamp_(-element.largest, element.largest)).clamp_(min=element.smallest_normal)
    spacing = binade.mul_(2.0**-element.mantissa_bits)
    words = torch.empty(math.ceil(x.numel() / 8), dtype=torch.int64, device=x.device)
    bits = words.random_(-(2**63), None, generator=generator).view(torch.uint8)[: x.numel()].view(x.shape)
    return x.div_(spacing).add_(bits.float().add_(0.5), alpha=1 / 256).floor_().mul_(spacing)
