"""Functions for `run_in_rehearsal`, which must be importable."""

import os

import psutil
import torch

MIB = 2**20


def _mebibytes(count, **options):
    return torch.empty(count * MIB, dtype=torch.uint8, **{"device": "cuda"} | options)


def live_bytes(cfg, backend, ledger):
    seen, start = {}, ledger.live

    def note(moment):
        seen[moment] = (ledger.live - start) / MIB

    tensor = _mebibytes(8)
    view = tensor[:16].cuda().to("cuda:0")
    note("a tensor and its view")
    elsewhere = _mebibytes(64, device="meta"), _mebibytes(64, device="cpu", pin_memory=True), tensor.cpu()
    note("others on meta and on the host")
    seen["devices"] = [str(each.device) for each in (view, *elsewhere)]
    doubled = tensor + tensor
    note("a sum")
    doubled.untyped_storage().resize_(0)
    note("its storage resized to nothing")
    del tensor
    note("only the view left")
    del view
    note("none left")
    seen["peak"] = (ledger.peak - start) / MIB
    return seen


def draw_on_host(cfg, backend, ledger):
    """This machine's MiB that two weights of 512 MiB take, and their devices."""
    before = psutil.Process().memory_info().rss
    blank = _mebibytes(512, device="cpu"), torch.empty_like(_mebibytes(512, device="meta"), device="cpu")
    weights = [torch.nn.init.normal_(one.view(torch.float32)) for one in blank]
    return (psutil.Process().memory_info().rss - before) / MIB, [str(weight.device) for weight in weights]


def graph_life(cfg, backend, ledger):
    x, weight = torch.empty(4, 8, device="cuda"), torch.empty(16, 8, device="cuda")
    graph, start = torch.cuda.CUDAGraph(), ledger.live
    with torch.cuda.graph(graph):
        _mebibytes(3)
        x @ weight.T
    captured = ledger.take()[0].flops.total()
    graph.replay()
    graph.replay()
    replayed, held = ledger.take()[0].flops.total(), ledger.live - start
    graph.reset()
    return captured, replayed, held / MIB, ledger.live - start


def read_loss_in_forward(cfg, backend, ledger):
    """Train with a loss function that reads on the host, as a careless edit would make it."""
    from perf_recipes.rehearsal.measure import measure
    from perf_recipes.runtime import forward

    real = forward._loss
    forward._loss = lambda mask, token_losses: (mask.sum().item(), real(mask, token_losses))[1]
    return measure(cfg, backend, ledger).step.host_reads


def call_extension(cfg, backend, ledger, name):
    import transformer_engine_torch

    getattr(transformer_engine_torch, name)()


def multiply_in_mxfp8(cfg, backend, ledger, rows):
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import MXFP8BlockScaling

    layer = te.Linear(256, 512, bias=False, params_dtype=torch.bfloat16)
    with te.autocast(recipe=MXFP8BlockScaling()):
        output = layer(torch.empty(rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True))
    output.sum().backward()
    return {(matmul.role, matmul.precision): flops for matmul, flops in ledger.take()[0].flops.items()}


def buffers_beside_engines_own(cfg, backend, ledger):
    """For each format, the stand-in's buffers and those that Transformer Engine's Python says the extension makes."""
    import transformer_engine.pytorch as te

    e4m3, shape, pairs = te.DType.kFloat8E4M3, (160, 288), []
    for quantizer in (
        te.Float8CurrentScalingQuantizer(e4m3, device="cuda"),
        te.Float8BlockQuantizer(e4m3, rowwise=True, columnwise=True, block_scaling_dim=1),
        te.MXFP8Quantizer(e4m3),
        te.NVFP4Quantizer(),
    ):
        tensor = quantizer(torch.empty(shape, device="cuda", dtype=torch.bfloat16))
        made = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        described = quantizer.alloc_tensors(shape, device=torch.device("cuda"))
        pairs.append([{name: (tuple(t.shape), str(t.dtype)) for name, t in each.items()} for each in (made, described)])
    return pairs


def die(cfg, backend, ledger):
    os._exit(7)
