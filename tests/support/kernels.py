"""Compare a kernel's values and gradients with a plain oracle's."""

import pytest
import torch

on_every_device = pytest.mark.parametrize(
    "like",
    [
        pytest.param({"device": device, "dtype": dtype}, id=f"{device}-{name}", marks=marks)
        for device, marks in [("cpu", ()), ("cuda", pytest.mark.device)]
        for name, dtype in [("fp32", torch.float32), ("bf16", torch.bfloat16)]
    ],
)


def random_tensors(like, *shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(**like) for shape in shapes]


def assert_close(actual, expected, tolerance, what=""):
    """No element is further off than `tolerance` times the largest one, however small that is."""
    assert actual.shape == expected.shape, what
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    if expected.numel():
        error, largest = (actual - expected).abs().max(), expected.abs().max()
        assert error <= tolerance * largest + 1e-12, f"{what} is off by {error:.2g}, with values up to {largest:.2g}"


def assert_same_function(kernel, oracle, inputs):
    """The oracle gets the same numbers in FP64 on the CPU, and autograd's gradients."""
    torch.compiler.reset()  # or on a GPU, later cases would pass the recompilation limit and run uncompiled
    tolerance = 2e-2 if inputs[0].dtype == torch.bfloat16 else 2e-5
    ours = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    actual, expected = kernel(*ours), oracle(*exact)
    assert_close(actual, expected, tolerance, "the result")
    (upstream,) = random_tensors({"device": actual.device, "dtype": actual.dtype}, actual.shape, seed=99)
    expected.backward(upstream.cpu().double())
    actual.backward(upstream)
    for index, (tensor, reference) in enumerate(zip(ours, exact, strict=True)):
        assert_close(tensor.grad, reference.grad, tolerance, f"the gradient of input {index}")
