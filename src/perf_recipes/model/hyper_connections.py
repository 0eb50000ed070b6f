"""Hyper-connections (Xie et al. 2025, "mHC"): several residual streams in place of one, around a layer of any kind.

A small FP32 matmul over all streams gives each token the weights by which the layer reads them, writes to them and
mixes them. A model without them gets nothing from any function here.
"""

from collections.abc import Iterator

from perf_recipes.config.arithmetic import pipeline_stages
from perf_recipes.model.context import Context
from perf_recipes.model.kernels import elementwise
from perf_recipes.model.precision import FP32
from perf_recipes.model.tensors import Operation, Tensor

KEYS = "enable_mhc_connections mhc_num_residual_streams mhc_sinkhorn_iterations"
_MHC = ("mhc",)


def parameters(ctx: Context) -> int:
    """Of one layer's: the matmul with its bias, and a scale for each of the three kinds of weight."""
    if not ctx.cfg.model.enable_mhc_connections:
        return 0
    return ctx.streams * (ctx.streams + 2) * (ctx.streams * ctx.hidden.size + 1) + 3


def merge_parameters(ctx: Context) -> int:
    """Of the weighted sum that makes one hidden state of the streams, before a last norm."""
    if not (ctx.cfg.model.enable_mhc_connections and ctx.cfg.get("model.mhc_learned_output_contract")):
        return 0
    return ctx.streams * (ctx.streams * ctx.hidden.size + 1) + 1


def tensors(ctx: Context, scope: str) -> Iterator[Tensor]:
    """Recompute keeps the streams only where a run of layers begins, and brings back the whole run's at once."""
    model, plain = ctx.cfg.model, ctx.plain.bytes
    if not model.enable_mhc_connections:
        return
    run = 1.0
    if "mhc" in ctx.recomputed and not ctx.in_mtp:
        run = min(model.mhc_recompute_layer_num or model.num_layers, model.num_layers / pipeline_stages(ctx.cfg))
    yield Tensor("streams", ctx.residual / run, plain, scope=scope)
    yield Tensor("the run's other streams and inputs", (run - 1) * (ctx.residual + 2 * ctx.stream), plain, "recomputed")
    yield Tensor("output before it is written", ctx.stream, plain, scope="" if scope == "moe_router" else scope)
    yield Tensor("weights", 4 * ctx.sp_tokens * ctx.streams * (ctx.streams + 2), FP32.bytes, scope=scope)
    gradients = 3 * plain + (0 if model.use_fused_mhc else 4 * FP32.bytes)
    yield Tensor("gradients of the streams", ctx.residual, gradients, "workspace", scope=scope)


def merge_tensors(ctx: Context) -> Iterator[Tensor]:
    """What that weighted sum keeps."""
    if ctx.cfg.model.enable_mhc_connections:
        yield Tensor("streams", ctx.residual, ctx.plain.bytes)


def operations(ctx: Context, scope: str) -> Iterator[Operation]:
    """Reading and writing pass over the streams 9 times, and adding their three gradients 4 times.

    Fused, the weights take 4 more. Unfused, the streams are copied to FP32 and squared, in the forward pass and again
    in the backward pass, whose two FP32 gradients are added and cast back.
    """
    model = ctx.cfg.model
    if model.enable_mhc_connections:
        yield Operation(elementwise(ctx, ctx.residual, 9, 8).add(elementwise(ctx, ctx.stream, 5, 0)), _MHC, scope)
        yield Operation(elementwise(ctx, ctx.residual, *((8, 8) if model.use_fused_mhc else (53, 50))), (), scope)
