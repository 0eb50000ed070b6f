from functools import partial

import pytest
import torch
from support.kernels import assert_same_function, on_every_device, random_tensors

from perf_recipes.runtime.backends.portable.activation import activate


def plain(x, weights=None, *, gated):
    gate, up = x.chunk(2, dim=-1)
    y = gate * torch.sigmoid(gate) * up if gated else x.clamp(min=0) ** 2
    return y if weights is None else y * weights[:, None]


@on_every_device
@pytest.mark.parametrize("gated", [True, False], ids=["swiglu", "squared relu"])
@pytest.mark.parametrize("weighted", [True, False], ids=["weighted", "unweighted"])
def test_matches_the_formula(like, gated, weighted):
    inputs = random_tensors(like, (9, 32))
    if weighted:  # routers give FP32 probabilities in any precision
        inputs += random_tensors(like | {"dtype": torch.float32}, (9,), seed=1)
    assert_same_function(partial(activate, gated=gated), partial(plain, gated=gated), inputs)
