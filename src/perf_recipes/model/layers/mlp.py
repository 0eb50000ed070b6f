"""The dense MLP, and the parts of it that experts share. Saved tensors follow Korthikanti et al. 2022, section 4.1."""

from collections.abc import Iterator, Sequence
from typing import Literal

from perf_recipes.config.arithmetic import TP
from perf_recipes.findings import Problem, Rule, must_divide
from perf_recipes.model.context import Context, Matrix, Width
from perf_recipes.model.kernels import elementwise, linear, tensor_parallel
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor
from perf_recipes.model.work import Work, total

MLP_WIDTH = Rule("mlp-width", "impossible")


class Mlp(DecoderLayer):
    """Two matmuls around an activation."""

    symbol, title, scope, norm, keys = "-", "MLP", "mlp", "", "ffn_hidden_size"
    modules = "mlp"

    def matrices(self) -> list[Matrix]:
        ctx = self.ctx
        return mlp_matrices(ctx, "mlp", ctx.hidden, Width(self.model.ffn_hidden_size, "ffn_hidden_size", ctx.tp))

    def tensors(self) -> Iterator[Tensor]:
        ctx = self.ctx
        yield from super().tensors()
        yield Tensor("normed input", ctx.stream, self.weights[0].format.one_way, recomputed_by=("mlp",))
        yield from mlp_tensors(ctx, self.weights, ("mlp",))
        yield Tensor("output", ctx.stream, ctx.plain.bytes, "graph")

    def operations(self) -> Iterator[Operation]:
        yield from super().operations()
        yield Operation(mlp_work(self.ctx, self.weights), ("mlp",))

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        return {"mlp": "heavy"}

    def constraints(self) -> Iterator[Problem]:
        return must_divide(self.cfg, MLP_WIDTH, "model.ffn_hidden_size", TP)


def mlp_matrices(ctx: Context, path: str, outer: Width, inner: Width, experts: int = 0) -> list[Matrix]:
    """A gate doubles the first matmul's outputs."""
    bias, widened = ctx.cfg.model.add_bias_linear, inner.size * (2 if ctx.cfg.model.gated_linear_unit else 1)
    return [
        ctx.matrix(f"{path}.linear_fc1", Width(widened, inner.key, inner.ranks), outer, bias=bias, experts=experts),
        ctx.matrix(f"{path}.linear_fc2", outer, inner, bias=bias, experts=experts),
    ]


def mlp_tensors(ctx: Context, pair: Sequence[Matrix], modules: tuple[str, ...], scope: str = "") -> Iterator[Tensor]:
    """What lies between the two matmuls, which `modules` recompute, and its gradients."""
    plain, second = ctx.plain.bytes, pair[1].format.one_way
    widened, inner = ctx.tokens * pair[0].outputs.local, ctx.tokens * pair[1].inputs.local
    copies = unfused_copies(ctx, ctx.cfg.model.bias_activation_fusion)
    yield Tensor("activation input", widened + copies * inner, plain, recomputed_by=modules, scope=scope)
    yield Tensor("activation output", inner, second, recomputed_by=modules, scope=scope)
    yield Tensor("gradients", widened + inner * (1 - second / plain) + 3 * ctx.stream, plain, "workspace", scope=scope)


def mlp_work(ctx: Context, pair: Sequence[Matrix]) -> Work:
    """The matmuls, the activation and the tensor-parallel collectives."""
    model = ctx.cfg.model
    is_fused = model.bias_activation_fusion or model.activation_func == "squared_relu"  # which is compiled
    work = total(linear(ctx, matrix) for matrix in pair).add(tensor_parallel(ctx))
    return work.add(activation_work(ctx, ctx.tokens * pair[1].inputs.local, is_fused))


def activation_work(ctx: Context, values: float, is_fused: bool) -> Work:
    """For so many values of the inner width."""
    passes = (8 if is_fused else 14) if ctx.cfg.model.gated_linear_unit else (5 if is_fused else 9)
    return elementwise(ctx, values, passes, 2 if is_fused else 5)


def unfused_copies(ctx: Context, is_fused: bool) -> int:
    """Tensors of the inner width that an activation written in plain operations saves beside its input."""
    model = ctx.cfg.model
    if is_fused or not model.gated_linear_unit or ctx.cfg.target.backend == "portable":
        return 0
    return 2 if model.activation_func_clamp_value is None else 3
