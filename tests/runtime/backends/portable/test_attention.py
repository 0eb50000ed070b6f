from functools import partial

import pytest
import torch
from support.kernels import assert_same_function, on_every_device, random_tensors
from torch.nn.attention import SDPBackend, sdpa_kernel

from perf_recipes.runtime.backends.portable import attention, matmul, tiled_attention

HEADS = pytest.mark.parametrize(
    ("groups", "key_width", "value_width"),
    [(4, 16, 16), (2, 16, 16), (1, 16, 16), (4, 192, 128), (4, 16, 24)],
    ids=["multi-head", "grouped", "one group", "latent", "wide values"],
)
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def plain_attention(query, key, value, scale):
    key, value = (tensor.repeat_interleave(query.shape[2] // tensor.shape[2], dim=2) for tensor in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    future = torch.ones(len(query), len(key), dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,kbhd->qbhd", scores.masked_fill(future, -torch.inf).softmax(-1), value).flatten(2)


def check(like, groups, key_width, value_width, length=150, scale=0.1):
    shapes = (length, 2, 4, key_width), (length, 2, groups, key_width), (length, 2, groups, value_width)
    with sdpa_kernel(FUSED):  # falling back to the whole score matrix is an error
        assert_same_function(
            partial(attention.attention, scale=scale),
            partial(plain_attention, scale=scale),
            random_tensors(like, *shapes),
        )


@on_every_device
@HEADS
def test_matches_plain_attention(like, groups, key_width, value_width):
    check(like, groups, key_width, value_width)


@HEADS
def test_long_sequences_stay_in_the_fused_cpu_kernel(monkeypatch, groups, key_width, value_width):
    monkeypatch.setattr(attention, "_LONGEST_TILED", 100)
    check({}, groups, key_width, value_width)


@pytest.mark.parametrize("length", [2, 64, 65, 200])
def test_tiles_of_one_head_and_the_default_scale(monkeypatch, length):
    monkeypatch.setattr(tiled_attention, "_TILE_SCORES", 1)
    check({}, 2, 16, 8, length, scale=None)


@pytest.mark.parametrize("groups", [1, 4])
def test_bf16_takes_tiles_of_its_own(monkeypatch, groups):
    monkeypatch.setattr(matmul, "cpu_multiplies_natively", lambda dtype: True)
    check({"dtype": torch.bfloat16}, groups, 16, 8, 300)


def test_memory_kept_for_the_backward_pass_is_linear_in_the_length():
    def kept(length):
        sizes = []
        inputs = [tensor.requires_grad_() for tensor in random_tensors({}, *[(length, 1, 2, 16)] * 3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            attention.attention(*inputs, scale=None)
        return sum(sizes)

    assert kept(1024) == 4 * kept(256)


def plain_windows_and_sinks(query, key, value, sinks=None, *, window):
    key, value = (tensor.repeat_interleave(query.shape[2] // tensor.shape[2], dim=2) for tensor in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * 0.125
    distance = torch.arange(len(query))[:, None] - torch.arange(len(key))
    weights = scores.masked_fill((distance < 0) | (distance >= (window or len(key))), -torch.inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,kbhd->qbhd", weights / total, value).flatten(2)


WINDOWS_AND_SINKS = pytest.mark.parametrize(
    ("window", "sink"), [(16, False), (16, True), (7, True), (1, True), (None, True), (200, True), (400, True)]
)


def check_windows_and_sinks(like, window, sink, length, width):
    def ours(query, key, value, sinks=None):
        return attention.attention(query, key, value, 0.125, window=window, sinks=sinks)

    shapes = [(length, 2, 4, width), (length, 2, 2, width), (length, 2, 2, width)] + [(4,)] * sink
    with sdpa_kernel(FUSED):
        assert_same_function(ours, partial(plain_windows_and_sinks, window=window), random_tensors(like, *shapes))


@on_every_device
@WINDOWS_AND_SINKS
def test_windows_and_sinks_stay_in_fused_kernels(monkeypatch, like, window, sink):
    monkeypatch.setattr(attention, "_LONGEST_TILED", 0)
    check_windows_and_sinks(like, window, sink, 75, 64)


@WINDOWS_AND_SINKS
@pytest.mark.parametrize("width", [8, 64], ids=["computed again", "kept"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_windows_and_sinks_in_tiles(monkeypatch, window, sink, width, dtype):
    monkeypatch.setattr(matmul, "cpu_multiplies_natively", lambda dtype: True)
    check_windows_and_sinks({"dtype": dtype}, window, sink, 300, width)


@pytest.mark.parametrize("sink", [-200.0, 200.0])
def test_a_sink_far_from_every_score_leaves_the_gradients_finite(sink):
    inputs = [*random_tensors({}, *[(40, 1, 2, 8)] * 3), torch.full((2,), sink)]
    query, key, value, sinks = (tensor.requires_grad_() for tensor in inputs)
    y = attention.attention(query, key, value, 0.125, sinks=sinks)
    torch.testing.assert_close(y, plain_attention(query, key, value, 0.125) * (sink < 0))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(y.sum(), inputs))
