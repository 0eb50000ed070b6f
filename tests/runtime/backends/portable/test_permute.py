import pytest
import torch
from support.kernels import assert_same_function, on_every_device, random_tensors

from perf_recipes.runtime.backends.portable.permute import collect, spread

TOKENS = pytest.mark.parametrize("tokens", [[3, 1, 3, 4, 1, 3], []], ids=["some tokens dropped", "no token here"])


@on_every_device
@TOKENS
def test_spread(like, tokens):
    tokens = torch.tensor(tokens, dtype=torch.long)
    assert_same_function(lambda x: spread(x, tokens.to(x.device)), lambda x: x[tokens], random_tensors(like, (6, 16)))


@on_every_device
@TOKENS
def test_collect(like, tokens):
    tokens = torch.tensor(tokens, dtype=torch.long)
    assert_same_function(
        lambda copies: collect(copies, tokens.to(copies.device), 6),
        lambda copies: copies.new_zeros(6, 16).index_add(0, tokens, copies),
        random_tensors(like, (len(tokens), 16)),
    )
