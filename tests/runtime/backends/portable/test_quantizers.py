"""Quantized values and the three matmuls, against Transformer Engine's reference code and PyTorch's casts."""

import functools
import itertools

import pytest
import torch
from support import reference_quantizers as reference
from support import tiny

from perf_recipes.config.precisions import precision_fields
from perf_recipes.model.precision import matmul_format
from perf_recipes.runtime.backends.portable.linear import linear
from perf_recipes.runtime.backends.portable.quantization import native
from perf_recipes.runtime.backends.portable.quantization.blocks import Along, Blocking
from perf_recipes.runtime.backends.portable.quantization.delayed import Delayed
from perf_recipes.runtime.backends.portable.quantization.matmuls import QuantizedLinear, quantized_grouped_linear
from perf_recipes.runtime.backends.portable.quantization.quantizers import Nvfp4
from perf_recipes.runtime.backends.portable.quantization.rounding import (
    E2M1,
    E4M3,
    E5M2,
    round_stochastically_,
    round_to_nearest_,
)
from perf_recipes.runtime.backends.portable.quantization.schemes import multiplies_natively, scheme_of

CPU = torch.device("cpu")
PRECISIONS = ("fp8cs", "fp8sc", "fp8mx", "nvfp4")


def format_of(precision):
    cfg = tiny.llama()
    cfg.mixed_precision.update(**precision_fields(precision))
    return matmul_format(cfg)


def scheme(precision):
    """With E5M2 gradients, and no stochastic rounding."""
    return scheme_of(format_of(precision), E5M2, lambda: None)


def oracle(precision, role, x, along):
    """With the summed axis last."""
    x, dtype = x.detach() if along is Along.ROWS else x.detach().T, (E5M2 if role == "gradient" else E4M3).dtype
    if precision == "nvfp4":
        return reference.nvfp4(x, square=role == "weight", hadamard=role != "weight" and along is Along.COLUMNS)
    if precision == "fp8sc":
        return reference.blockwise(x, dtype, 128 if role == "weight" else 1)
    return {"fp8cs": reference.current, "fp8mx": reference.mxfp8}[precision](x, dtype)


def sample(rows, columns, seed, dtype=torch.bfloat16):
    """Heavy tails, rows of very different sizes, and a run of zeros."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, columns, generator=generator) ** 3
    x *= 10 ** (torch.rand(rows, 1, generator=generator) * 5 - 3 * (seed % 4))
    x[:1, :32] = 0
    return x.to(dtype)


def every_finite_bf16():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = values[values.isfinite()]
    return torch.cat([values, values.nextafter(values * 2), values.nextafter(values / 2)])


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1], ids=["E4M3", "E5M2", "E2M1"])
def test_rounding_equals_the_cast_at_and_beside_every_bf16_value(element):
    x = every_finite_bf16()
    clamped, engine = x.clamp(-element.largest, element.largest), reference.engine()
    if element is E2M1:
        expected = engine.cast_from_fp4x2(engine.cast_to_fp4x2(clamped[None]), torch.float32)[0]
    else:
        expected = clamped.to(element.dtype).float()
    assert torch.equal(round_to_nearest_(x, element), expected)


@pytest.mark.parametrize("role", ["input", "weight", "gradient"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_values_equal_the_reference_bit_for_bit(precision, role):
    found = scheme(precision)
    for seed, shape in enumerate([(32, 64), (37, 150), (130, 7), (1, 33)]):
        for along, dtype in itertools.product(Along, (torch.bfloat16, torch.float32)):
            x = sample(*shape, seed, dtype)
            if precision == "nvfp4" and role != "weight" and (along, dtype) == (Along.COLUMNS, torch.float32):
                continue  # Transformer Engine mixes only BF16; in FP32 the order of the sum would show
            blocking = Blocking([len(x)], found.block, CPU)
            ours = getattr(found, role)(blocking.cut(x), blocking, along, dtype).dequantize_()
            ours, expected = ours if along is Along.ROWS else ours.T, oracle(precision, role, x, along)
            assert torch.equal(ours[: len(expected), : expected.shape[1]], expected), (shape, along, dtype)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_zeros_stay_zero_and_what_is_not_finite_shows(precision):
    for value in (0.0, torch.nan, torch.inf):
        x = torch.zeros(4, 8)
        x[1, 2] = value
        y = linear(x, torch.ones(3, 8), quantized=QuantizedLinear(scheme(precision)))
        assert not y.any() if value == 0 else not y[1].isfinite().any()


def test_stochastic_rounding_picks_a_neighbour_and_keeps_the_mean():
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    grid, x = torch.cat([-grid[1:].flip(0), grid]), torch.linspace(-6, 6, 241)
    draws = round_stochastically_(x.repeat(20_000, 1), E2M1, torch.Generator().manual_seed(0))
    below, above = grid[torch.searchsorted(grid, x, right=True) - 1], grid[torch.searchsorted(grid, x)]
    assert ((draws == below) | (draws == above)).all()
    error = 4.5 * ((x - below) * (above - x) / len(draws)).sqrt() + (above - below) / 512
    assert ((draws.mean(0) - x).abs() <= error).all()


def test_only_nvfp4_gradients_are_rounded_stochastically():
    found, x = scheme_of(format_of("nvfp4"), E4M3, torch.Generator), sample(32, 32, 0)
    blocking = Blocking([32], 16, CPU)
    for along in Along:
        twice = [[one(blocking.cut(x), blocking, along, x.dtype).values for _ in range(2)] for one in found[:3]]
        assert [torch.equal(*pair) for pair in twice] == [True, True, False]


@pytest.mark.parametrize("counts", [None, [19, 0, 32, 1]], ids=["dense", "experts"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_matmul_takes_operands_quantized_along_its_sum(precision, counts):
    sizes, quantized = counts or [52], QuantizedLinear(scheme(precision))
    x, grad_y = sample(52, 40, 1).requires_grad_(), sample(52, 22, 2)
    weight = sample(22 * len(sizes), 40, 3).view(*([len(sizes)] if counts else []), 22, 40).requires_grad_()
    weight.main_grad = torch.zeros(weight.shape)
    y = quantized_grouped_linear(x, weight, counts, quantized) if counts else linear(x, weight, quantized=quantized)
    y.backward(grad_y)
    q = functools.partial(oracle, precision)
    ours = zip(y.split(sizes), x.grad.split(sizes), weight.main_grad.view(-1, 22, 40), strict=True)
    for found, rows, matrix, grad in zip(
        ours, x.split(sizes), weight.view(-1, 22, 40), grad_y.split(sizes), strict=True
    ):
        if not len(rows):
            assert not found[2].any()
            continue
        pairs = [
            (q("input", rows, Along.ROWS), q("weight", matrix, Along.ROWS)),
            (q("gradient", grad, Along.ROWS), q("weight", matrix, Along.COLUMNS)),
            (q("gradient", grad, Along.COLUMNS), q("input", rows, Along.COLUMNS)),
        ]
        for result, (left, right) in zip(found, pairs, strict=True):
            left, right = left.double(), right.double()
            slack = 1e-5 * left.abs() @ right.abs().T + torch.finfo(result.dtype).eps * (left @ right.T).abs()
            assert ((result - left @ right.T).abs() <= slack).all()


@pytest.mark.parametrize(
    ("algorithm", "length", "margin"), [("max", 3, 0), ("most_recent", 1, 0), ("most_recent", 4, 2)]
)
def test_delayed_scales_follow_transformer_engines(algorithm, length, margin):
    cfg, engine = tiny.llama(), reference.engine()
    cfg.model.update(fp8_amax_compute_algo=algorithm, fp8_amax_history_len=length, fp8_margin=margin)
    delayed = Delayed(E4M3, cfg, torch.nn.Identity(), 1, None, CPU, is_forward=True)
    history, scale, blocking = torch.zeros(length, 1), torch.ones(1), Blocking([16], 16, CPU)
    for seed, size in enumerate([1, 30, 0.1, 0, 0.02, 1e-3, 0.5, 1e4, 1]):
        x = sample(16, 16, 4 * seed + 1) * size
        ours = delayed.for_tensor(x, blocking)(blocking.cut(x), blocking, Along.ROWS, x.dtype).dequantize_()
        assert torch.equal(ours, (x.float() * scale).clamp(-448, 448).to(E4M3.dtype).float() * scale.reciprocal())
        history[0] = x.abs().max()
        history, amax = engine._default_get_amax_and_update_history(history, algorithm)
        engine._default_sf_compute(amax, scale, torch.tensor(448.0), margin)


def test_packed_nvfp4_has_transformer_engines_bytes_and_scale_layout():
    x, blocking = sample(160, 80, 0), Blocking([160], 16, CPU)
    for along in Along:
        packed = native.pack(Nvfp4()(blocking.cut(x), blocking, along, x.dtype), along)
        matrix = x if along is Along.ROWS else x.T
        data, scales, _ = reference.nvfp4_parts(matrix, hadamard=along is Along.COLUMNS)
        decode = functools.partial(reference.engine().cast_from_fp4x2, dq_dtype=torch.float32)
        assert torch.equal(decode(packed.data.view(torch.uint8)[:, : data.shape[1]]), decode(data))
        recover = reference.engine().NVFP4QuantizerRef._recover_swizzled_scales
        assert torch.equal(recover(True, packed.scales.float(), *matrix.shape, 16), scales.float())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_pytorch_accepts_the_packed_shapes(precision):
    found, packed = scheme(precision), []
    for (quantizer, shape), along in zip([(found.input, (70, 300)), (found.weight, (300, 140))], Along, strict=True):
        blocking = Blocking([shape[0]], found.block, CPU)
        parts = native.pack(quantizer(blocking.cut(sample(*shape, 0)), blocking, along, torch.bfloat16), along)
        packed.append(native.Packed(*(torch.empty_like(part, device="meta") for part in parts if part is not None)))
    assert native.multiply(*packed).shape == (70 + -70 % found.block, 140 + -140 % found.block)


@pytest.mark.sweep
def test_the_native_path_agrees_with_the_emulation_where_a_cpu_has_the_kernel():
    assert multiplies_natively(format_of("fp8cs"), E5M2, CPU)


@pytest.mark.device
@pytest.mark.unconfirmed
@pytest.mark.parametrize(("precision", "majors"), [("fp8cs", (9, 10)), ("fp8mx", (10,)), ("nvfp4", (10,))])
def test_a_gpu_multiplies_natively_in_the_formats_that_it_has(precision, majors):
    if torch.cuda.get_device_capability()[0] not in majors:
        pytest.skip("this GPU lacks the format")
    assert multiplies_natively(format_of(precision), E4M3, torch.device("cuda", 0))
