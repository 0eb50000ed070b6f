"""The bytes that one number takes in each of Transformer Engine's formats, scales included."""

from typing import NamedTuple

from perf_recipes.config import GPUS, ConfigContainer


class Format(NamedTuple):
    """A matmul reads its operands by rows in the forward pass, and by columns in the backward pass."""

    one_way: float
    """An input that is kept for the weight gradient."""
    both_ways: float
    """A weight, or a gradient on its way into both backward products."""
    is_quantized: bool = True


BF16, FP32 = Format(2, 2, False), Format(4, 4, False)
MXFP8 = Format(1 + 1 / 32, 2 + 2 / 32)
NVFP4 = Format(1 / 2 + 1 / 16, 1 + 2 / 16)
_BLOCKWISE = Format(1 + 4 / 128, 2)
_TENSORWISE = Format(1, 1)
_TENSORWISE_WITH_TRANSPOSE = Format(1, 2)  # Before Blackwell, an FP8 matmul takes its operands in one layout only.


def plain_format(cfg: ConfigContainer) -> Format:
    """The format of whatever is not quantized."""
    return BF16 if cfg.mixed_precision.bf16 else FP32


def matmul_format(cfg: ConfigContainer) -> Format:
    """The format of the layers' matmuls, unless a layer or a module is an exception."""
    precision = cfg.mixed_precision
    if precision.fp4:
        return NVFP4
    if not precision.fp8:
        return plain_format(cfg)
    before_blackwell = cfg.target.gpu is not None and GPUS[cfg.target.gpu].compute_capability < (10, 0)
    tensorwise = _TENSORWISE_WITH_TRANSPOSE if before_blackwell else _TENSORWISE
    return {"mxfp8": MXFP8, "blockwise": _BLOCKWISE}.get(precision.fp8_recipe, tensorwise)
