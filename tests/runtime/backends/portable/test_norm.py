from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.kernels import assert_close, assert_same_function, on_every_device, random_tensors

from perf_recipes.runtime.backends.portable.norm import Norm, rms_norm


def plain_rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


@on_every_device
@pytest.mark.parametrize(
    "shapes", [[(5, 3, 32), (32,)], [(5, 3, 4, 8), (4, 8)], [(8,), (8,)]], ids=["whole", "in groups", "one row"]
)
def test_rms_norm(like, shapes):
    assert_same_function(partial(rms_norm, eps=0.1), partial(plain_rms_norm, eps=0.1), random_tensors(like, *shapes))


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize(("kind", "oracle"), [("RMSNorm", torch.nn.RMSNorm), ("LayerNorm", torch.nn.LayerNorm)])
def test_a_new_norm_is_the_one_that_the_config_names(kind, oracle, zero_centered):
    config = SimpleNamespace(
        normalization=kind,
        layernorm_zero_centered_gamma=zero_centered,
        params_dtype=torch.float32,
        use_cpu_initialization=True,
        sequence_parallel=True,
    )
    norm, (x,) = Norm(config, 16, eps=0.1), random_tensors({}, (3, 16))
    assert_close(norm(x), oracle(16, eps=0.1)(x), 1e-6)
    assert all(parameter.sequence_parallel for parameter in norm.parameters())
