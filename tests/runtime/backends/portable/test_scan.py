import pytest
import torch
import torch.nn.functional as F
from support.kernels import assert_same_function, on_every_device, random_tensors

from perf_recipes.runtime.backends.portable import scan
from perf_recipes.runtime.backends.portable.convolution import causal_conv_silu

CPU = {"device": "cpu", "dtype": torch.float32}


def recurrence(x, dt, rate, b, c, skip):
    b, c = (tensor.repeat_interleave(x.shape[2] // tensor.shape[2], dim=2) for tensor in (b, c))
    state, outputs = 0, []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * torch.exp(step * rate[:, None, None]) + step * x[:, t, :, :, None] * b[:, t, :, None, :]
        outputs.append((state * c[:, t, :, None, :]).sum(-1) + skip * x[:, t])
    return torch.stack(outputs, dim=1)


def check_scan(like, length, chunk, heads=6, groups=2, step=0.1, skip_width=1):
    state = (2, length, groups, 8)
    x, b, c, skip = random_tensors(like, (2, length, heads, 4), state, state, (heads, skip_width))
    dt, rate = random_tensors(like | {"dtype": torch.float32}, (2, length, heads), (heads,), seed=1)
    inputs = [x, step * F.softplus(dt), -rate.exp(), b, c, skip]
    assert_same_function(lambda *tensors: scan.chunked_scan(*tensors, chunk), recurrence, inputs)


@on_every_device
def test_matches_the_recurrence(like):
    check_scan(like, length=75, chunk=16)


@pytest.mark.parametrize(("length", "chunk"), [(2, 8), (7, 8), (8, 8), (9, 8), (64, 16), (13, 1), (300, 128)])
def test_any_length_and_chunk_size(length, chunk):
    check_scan(CPU, length, chunk)


@pytest.mark.parametrize(("heads", "groups", "skip_width"), [(4, 1, 1), (4, 4, 1), (4, 2, 4)])
def test_any_grouping_of_heads(heads, groups, skip_width):
    check_scan(CPU, 20, 8, heads, groups, skip_width=skip_width)


@pytest.mark.parametrize("step", [1e-3, 3.0], ids=["states outlive many chunks", "states vanish within a chunk"])
def test_slow_and_fast_decay(step):
    check_scan(CPU, 100, 32, step=step)


def test_the_carry_that_gpus_use(monkeypatch):
    monkeypatch.setattr(scan, "_carry_in_turn", scan._carry_at_once)
    check_scan(CPU, 75, 8)


def plain_convolution(x, weight, bias):
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).mT


@on_every_device
@pytest.mark.parametrize("length", [2, 19])
def test_convolution(like, length):
    assert_same_function(causal_conv_silu, plain_convolution, random_tensors(like, (2, length, 6), (6, 4), (6,)))
