"""Number formats: the bytes that a value takes in each, scales included, and which one a config's matmuls use.

Block sizes and scale types are those of Transformer Engine's recipes.
"""

from typing import NamedTuple

from perf_recipes.config import GPUS, ConfigContainer


class Format(NamedTuple):
    """A matmul reads its operands by rows in the forward pass, and by columns in the backward pass."""

    name: str
    bytes: float
    """Of a value alone."""
    one_way: float
    """Of an input that is saved for the weight gradient."""
    both_ways: float
    """Of a weight, or of a gradient on its way into both backward products."""
    block: int = 1
    """Each side of a matrix must be a multiple of this."""
    quantizing: float = 0
    """Memory traffic: reading a value, again for its amax where that is needed, and writing rows and columns."""

    @property
    def is_quantized(self) -> bool:
        """Whether it is narrower than BF16."""
        return self.bytes < 2


BF16, FP32 = Format("bf16", 2, 2, 2), Format("fp32", 4, 4, 4)
MXFP8 = Format("fp8mx", 1, 1 + 1 / 32, 2 + 2 / 32, block=32, quantizing=4)
NVFP4 = Format("nvfp4", 1 / 2, 1 / 2 + 1 / 16, 1 + 2 / 16, block=16, quantizing=7)
_FP8 = {
    "tensorwise": Format("fp8cs", 1, 1, 1, block=16, quantizing=6),
    "delayed": Format("fp8ds", 1, 1, 1, block=16, quantizing=4),
    "blockwise": Format("fp8sc", 1, 1 + 4 / 128, 2, block=16, quantizing=4),
    "mxfp8": MXFP8,
}


def plain_format(cfg: ConfigContainer) -> Format:
    """The format of whatever is not quantized."""
    return BF16 if cfg.mixed_precision.bf16 else FP32


def gradient_format(cfg: ConfigContainer) -> Format:
    """The format in which weight gradients are accumulated and reduced."""
    return FP32 if cfg.ddp.grad_reduce_in_fp32 else plain_format(cfg)


def matmul_format(cfg: ConfigContainer) -> Format:
    """The format of the layers' matmuls, unless a layer or a module is an exception."""
    precision = cfg.mixed_precision
    if precision.fp4:
        return NVFP4
    if not precision.fp8:
        return plain_format(cfg)
    found = _FP8[precision.fp8_recipe]
    if cfg.target.gpu and GPUS[cfg.target.gpu].compute_capability < (10, 0):  # Its FP8 matmuls need a transposed copy.
        return found._replace(both_ways=max(found.both_ways, 2))
    return found


def output_format(cfg: ConfigContainer) -> Format:
    """The output layer's. Megatron-Core quantizes it to MXFP8 or not at all, in an FP4 model too."""
    return MXFP8 if cfg.model.fp8_output_proj and matmul_format(cfg).is_quantized else plain_format(cfg)


def parameter_format(cfg: ConfigContainer) -> Format:
    """The format in which the weights of those matmuls are stored."""
    precision = cfg.mixed_precision
    return matmul_format(cfg) if precision.fp8_param_gather or precision.fp4_param_gather else plain_format(cfg)


def quantized_layers(cfg: ConfigContainer) -> range:
    """The decoder's layers, less the first and last few that stay in BF16."""
    precision, layers = cfg.mixed_precision, cfg.model.num_layers
    if not precision.first_last_layers_bf16:
        return range(layers)
    return range(precision.num_layers_at_start_in_bf16, layers - precision.num_layers_at_end_in_bf16)
