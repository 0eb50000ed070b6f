"""Oracles for quantized values: Transformer Engine's reference code, and MXFP8 written from its definition.

Transformer Engine cannot be imported without its kernels, so the definitions that need none are read from its source.
Each oracle takes one matrix and gives what its rows stand for once quantized. For columns, it takes the transpose.
"""

import ast
import functools
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from perf_recipes.rehearsal import wheel

_WANTED = {
    "custom_recipes/reference_utils.py": "roundup_div",
    "custom_recipes/reference_current_scaling.py": "_scale_from_amax_tensor CurrentScalingQuantizerRef",
    "custom_recipes/reference_nvfp4.py": "cast_to_fp4x2 cast_from_fp4x2 get_wgrad_sign_vector NVFP4QuantizerRef",
    "quantization.py": "_update_amax_history _default_get_amax_and_update_history _default_sf_compute",
}


class _Quantizer:
    def __init__(self, rowwise, columnwise):
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise


@functools.cache
def engine():
    names = {"torch": torch, "Quantizer": _Quantizer, "jit_fuser": lambda function: function}
    gemm = names["gemm"] = SimpleNamespace()
    gemm.GEMMType = SimpleNamespace(FPROP=None)  # a default argument of methods that are not called
    for file, wanted in _WANTED.items():
        path = wheel.fetch(wheel.DEFAULT_VERSION) / "transformer_engine" / "pytorch" / file
        body = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) in wanted.split()]
        lazy = ast.parse("from __future__ import annotations").body
        exec(compile(ast.Module(lazy + body, []), path, "exec"), names)
    names["reference_utils"] = SimpleNamespace(roundup_div=names["roundup_div"])
    return SimpleNamespace(**names)


def current(x, dtype, *, power_of_two=False):
    data, scale, _, _ = engine().CurrentScalingQuantizerRef(dtype, pow_2_scales=power_of_two)._quantize(x)
    return data.float() * scale


def blockwise(x, dtype, height=1):
    """Block scaling is current scaling by a power of two, within each block."""
    bands = (band.split(128, dim=1) for band in x.split(height))
    return torch.cat([torch.cat([current(one, dtype, power_of_two=True) for one in band], dim=1) for band in bands])


def mxfp8(x, dtype):
    """Each 32 values share the least power of two, from 2**-127, that brings them into the type's range."""
    out, largest = torch.empty(x.shape), torch.finfo(dtype).max
    for row, out_row in zip(x.double(), out, strict=True):
        for block, out_block in zip(row.split(32), out_row.split(32), strict=True):
            fraction, exponent = math.frexp(block.abs().max().item() / largest)
            scale = 2.0 ** max(exponent - (fraction == 0.5), -127)
            out_block.copy_((block / scale).float().to(dtype).double() * scale)
    return out


def nvfp4_parts(x, *, square=False, hadamard=False):
    """The packed values, block scales and amax of the rows; with `hadamard`, of the mixed rows."""
    x = F.pad(x, (0, -x.shape[1] % 16))
    quantizer = engine().NVFP4QuantizerRef(None, quant_tile_shape=(16 if square else 1, 16), with_rht=hadamard)
    if not hadamard:
        data, scales, _, _, amax, _ = quantizer._quantize(x.contiguous())
    else:
        quantizer.rowwise_usage = False
        _, _, data, scales, _, amax = quantizer._quantize(x.T.contiguous())
    return data, scales[: len(x)], amax


def nvfp4(x, **options):
    data, scales, amax = nvfp4_parts(x, **options)
    factor = torch.div(448.0 * 6, amax).reciprocal()
    values = engine().cast_from_fp4x2(data, torch.float32) * (scales.float() * factor).repeat_interleave(16, dim=1)
    return values if options.get("hadamard") else values[:, : x.shape[1]]
