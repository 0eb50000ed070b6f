import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import tiny
from support.kernels import assert_close, assert_same_function, on_every_device, random_tensors
from support.runs import trainer
from torch.utils._python_dispatch import TorchDispatchMode

from perf_recipes.runtime.backends.portable import matmul
from perf_recipes.runtime.backends.portable.grouped_matmul import grouped_linear
from perf_recipes.runtime.backends.portable.linear import linear

COUNTS = [5, 0, 131, 1]


def plain_grouped_linear(x, weight, counts):
    return torch.einsum("ti,toi->to", x, weight.repeat_interleave(torch.tensor(counts), dim=0))


@on_every_device
def test_linear(like):
    assert_same_function(linear, F.linear, random_tensors(like, (5, 3, 16), (24, 16), (24,)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_a_large_linear_through_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "multiply_into", None)  # the other way
    inputs = random_tensors({"dtype": torch.float32}, (256, 2, 512), (256, 512), (256,))
    assert_same_function(linear, F.linear, inputs)
    assert linear(*inputs[:2])._base is None


@on_every_device
@pytest.mark.parametrize("counts", [COUNTS, [0, 9, 0, 0], [0, 0, 0, 0], [7]], ids=str)
@pytest.mark.parametrize("width", [16, 13])
def test_grouped_linear(like, counts, width):
    inputs = random_tensors(like, (sum(counts), width), (len(counts), 24, width))
    assert_same_function(partial(grouped_linear, counts=counts), partial(plain_grouped_linear, counts=counts), inputs)


@on_every_device
@pytest.mark.parametrize(
    ("kernel", "oracle", "shape"),
    [
        (linear, F.linear, (24, 16)),
        (partial(grouped_linear, counts=COUNTS), partial(plain_grouped_linear, counts=COUNTS), (4, 24, 16)),
    ],
    ids=["linear", "grouped"],
)
def test_microbatches_add_up_in_the_fp32_main_gradient(like, kernel, oracle, shape):
    weight, *microbatches = random_tensors(like, shape, (sum(COUNTS), 16), (sum(COUNTS), 16))
    exact = weight.cpu().double().requires_grad_()
    weight.requires_grad_().main_grad = torch.zeros_like(weight, dtype=torch.float32)
    for x in microbatches:
        kernel(x, weight).sum().backward()
        weight.grad = None  # as DDP's hook does
        oracle(x.cpu().double(), exact).sum().backward()
    assert_close(weight.main_grad, exact.grad, 1e-2 if like["dtype"] == torch.bfloat16 else 1e-5)
    assert weight.grad_added_to_main_grad


class MatmulDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.rstrip("_")
        if name.endswith("mm") or "attention" in name or "convolution" in name:
            self.seen.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("native", [False, True])
def test_a_bf16_step_multiplies_in_bf16_only_on_a_cpu_that_can(monkeypatch, family, native):
    monkeypatch.setattr(matmul, "cpu_multiplies_natively", lambda dtype: native or dtype == torch.float32)
    cfg = tiny.FAMILIES[family]()
    cfg.mixed_precision.bf16 = True
    cfg.train.global_batch_size = cfg.train.micro_batch_size
    with trainer(cfg) as started, MatmulDtypes() as dtypes:
        assert started.step().loss == pytest.approx(5.55, abs=0.1)  # ln 256
    assert (torch.bfloat16 in dtypes.seen) == native


class MatmulShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_").endswith("mm"):
            self.seen.add(tuple(arg.shape for arg in args))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 24), (24, 8)])
def test_experts_in_bf16_meet_few_shapes_and_none_of_each_others_rows(monkeypatch, inputs, outputs):
    monkeypatch.setattr(matmul, "cpu_multiplies_natively", lambda dtype: True)
    chance, shapes = random.Random(0), MatmulShapes()
    for _ in range(20):
        counts = [chance.choice([0, chance.randrange(1, 96)]) for _ in range(6)]
        tensors = random_tensors({"dtype": torch.bfloat16}, (sum(counts), inputs), (6, outputs, inputs))
        ours, plain = (partial(kernel, counts=counts) for kernel in (grouped_linear, plain_grouped_linear))
        assert_same_function(ours, plain, tensors)
        with shapes:
            ours(*(tensor.requires_grad_() for tensor in tensors)).sum().backward()
    assert len(shapes.seen) <= 3 * 3  # three products, of 32, 64 or 96 rows
