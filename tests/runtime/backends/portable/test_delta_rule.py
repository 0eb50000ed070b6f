"""The chunked gated delta rule, against its recurrence in FP64."""

import pytest
import torch
import torch.nn.functional as F
from support.kernels import assert_close

from perf_recipes.runtime.backends.portable.delta_rule import chunked_delta_rule


def token_by_token(q, k, v, g, beta):
    q, k = (one.repeat_interleave(v.shape[2] // k.shape[2], 2) for one in (q, k))
    state, outputs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for at in range(v.shape[1]):
        state = state * g[:, at, :, None, None].exp()
        update = beta[:, at, :, None] * (v[:, at] - torch.einsum("bhk,bhkv->bhv", k[:, at], state))
        state = state + k[:, at, :, :, None] * update[:, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, at], state) * k.shape[3] ** -0.5)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.device, pytest.mark.unconfirmed])])
@pytest.mark.parametrize(
    ("length", "sharing", "rate", "spread"),
    [(1, 1, 1, 1), (32, 2, 0.01, 1), (150, 2, 0.05, 1), (150, 3, 20, 1), (100, 1, 0.001, 0.05)],
)
def test_outputs_and_gradients(length, sharing, rate, spread, device):
    """A small `spread` makes the keys nearly alike, which is the hardest triangle to invert."""
    torch.manual_seed(length)
    q, k = (F.normalize(1 + spread * 10 * torch.randn(2, length, 2, 8), dim=-1) for _ in range(2))
    rows = (2, length, 2 * sharing)
    inputs = [q, k, torch.randn(*rows, 6), -rate * torch.rand(rows), torch.rand(rows)]
    ours = [one.to(device, copy=True).requires_grad_() for one in inputs]
    exact = [one.double().requires_grad_() for one in inputs]
    found, expected, grad = chunked_delta_rule(*ours), token_by_token(*exact), torch.randn(*rows, 6)
    found.backward(grad.to(device))
    expected.backward(grad.double())
    assert_close(found, expected.float(), 1e-4, "output")
    for name, one, other in zip(["q", "k", "v", "g", "beta"], ours, exact, strict=True):
        torch.testing.assert_close(one.grad.cpu(), other.grad.float(), rtol=1e-4, atol=2e-5, msg=name)
