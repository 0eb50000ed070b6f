"""The gated delta net (Yang, Kautz and Hatamizadeh 2025), which stands in for attention in some of a model's layers.

Its chunked kernel saves its operands and each chunk's inverted triangle, and its backward pass redoes the states.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, TP
from perf_recipes.config.layers import has_delta_net, mtp_symbols
from perf_recipes.findings import Problem, Rule, must_divide, setting
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.kernels import elementwise, linear, tensor_parallel
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor, one_for_each_layer
from perf_recipes.model.precision import FP32
from perf_recipes.model.work import Collective, total

DELTA_NET = Rule("delta-net", "impossible")

_KEY_HEADS, _VALUE_HEADS = "model.linear_num_key_heads", "model.linear_num_value_heads"
_LAYERS = "model.linear_attention_freq"
_CHUNK = 64


class GatedDeltaNet(DecoderLayer):
    """One projection makes q, k, v, a gate and two rates; q, k and v are convolved; a gated norm follows the rule."""

    symbol, title, scope, norm = "G", "gated delta net", "attn", "attn_norm"
    modules = "gdn gdn_norm_out"
    keys = (
        "linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim"
    )

    @classmethod
    def applies(cls, cfg: ConfigContainer) -> bool:
        return has_delta_net(cfg)

    @classmethod
    def owns(cls, name: str) -> bool:
        return name.startswith("gdn_") or name in cls.keys.split()

    def matrices(self) -> list[Matrix]:
        ctx, (values, convolved) = self.ctx, self._widths()
        projected = Width(convolved + values + 2 * self.model.linear_num_value_heads, "linear_num_value_heads", ctx.tp)
        return [
            ctx.matrix("self_attention.in_proj", projected, ctx.hidden),
            ctx.matrix("self_attention.out_proj", ctx.hidden, Width(values, "linear_value_head_dim", ctx.tp)),
        ]

    def other_parameters(self) -> int:
        model, norm = self.model, self.ctx.norm_parameters(self.model.linear_value_head_dim)
        taps = self._widths()[1] * model.linear_conv_kernel_dim
        return super().other_parameters() + taps + 2 * model.linear_num_value_heads + norm

    def multiply_adds(self) -> float:
        """The convolution and the rule count as in Megatron-Bridge: four products with a square state."""
        model, (values, convolved) = self.model, self._widths()
        return (
            super().multiply_adds()
            + convolved * model.linear_conv_kernel_dim
            + 4 * values * model.linear_value_head_dim
        )

    def tensors(self) -> Iterator[Tensor]:
        ctx, model, plain, (first, second) = self.ctx, self.model, self.ctx.plain.bytes, self.weights
        projected, values = ctx.tokens * first.outputs.local, ctx.tokens * second.inputs.local
        heads = ctx.tokens * model.linear_num_value_heads / ctx.tp
        keys, repeated = (projected - 2 * values - 2 * heads) / 2, heads * model.linear_key_head_dim
        whole, output = ("gdn",), ("gdn", "gdn_norm_out")
        yield from super().tensors()
        yield Tensor("normed input", ctx.stream, first.format.one_way, recomputed_by=whole)
        yield Tensor("projections, and unit queries and keys", projected + 2 * keys, plain, recomputed_by=whole)
        yield Tensor("the rule's operands", 2 * repeated + values + heads * _CHUNK, plain, recomputed_by=whole)
        yield Tensor("rates and norms' scales", 6 * heads, FP32.bytes, recomputed_by=whole)
        yield Tensor("the rule's output, and its gate", 2 * values, plain, recomputed_by=whole)
        yield Tensor("normed output", values, plain, recomputed_by=output)
        yield Tensor("gated output", values, second.format.one_way, recomputed_by=output)
        states = 2 * values * model.linear_key_head_dim / _CHUNK
        yield Tensor("gradients and chunks' states", states + 5 * repeated + 4 * values, plain, "workspace")
        yield from self._graph_mask()

    def operations(self) -> Iterator[Operation]:
        ctx, ranks, (first, second) = self.ctx, self.model.context_parallel_size, self.weights
        projected, values = ctx.tokens * first.outputs.local, ctx.tokens * second.inputs.local
        work = total(linear(ctx, matrix) for matrix in self.weights).add(tensor_parallel(ctx))
        work.add(elementwise(ctx, projected, 12, 20))  # the convolution, the norms of q and k, and their copies
        work.add(elementwise(ctx, values, 50 + 9 * self.model.linear_key_head_dim / _CHUNK, 40, "scan"))
        work[Collective("cp", "alltoall", ranks, ctx.tp, (projected + values) * ctx.plain.bytes / 2, "heads")] = 4
        yield from super().operations()
        yield Operation(work, ("gdn",))
        yield Operation(elementwise(ctx, values, 12, 4), ("gdn", "gdn_norm_out"))

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        return {"gdn": "heavy"}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        model, ranks = self.model, self.ctx.tp * self.model.context_parallel_size
        heads = math.lcm(2, ranks)
        yield {
            "linear_num_key_heads": math.gcd(heads, model.linear_num_value_heads) if is_typed(_VALUE_HEADS) else heads
        }
        yield {"linear_num_value_heads": 2 * model.linear_num_key_heads, "linear_key_head_dim": 32}
        yield {"linear_value_head_dim": 32}

    def constraints(self) -> Iterator[Problem]:
        cfg, heads = self.cfg, self.model.linear_num_key_heads
        yield from must_divide(cfg, DELTA_NET, _VALUE_HEADS, _KEY_HEADS)
        yield from one_for_each_layer(cfg, _LAYERS, True)
        if heads % (cfg.get(TP) * cfg.get(CP)):
            message = (
                f"{setting(cfg, _KEY_HEADS)} must be a multiple of {setting(cfg, TP)} times {setting(cfg, CP)}, "
                "which both split the gated delta net by heads. Lower one of them."
            )
            ranks = math.gcd(heads, cfg.get(TP))
            fix = {TP: ranks, CP: math.gcd(heads // ranks, cfg.get(CP))}
            yield DELTA_NET.error((_KEY_HEADS, TP, CP), message, {k: v for k, v in fix.items() if v != cfg.get(k)})
        if self.symbol in mtp_symbols(cfg):
            key = "model.mtp_num_layers"
            message = (
                f"{setting(cfg, key)} copies the last layer, which {_LAYERS} makes a gated delta net, "
                "and Megatron-Core "
                f"requires attention there. Try {key}=0."
            )
            yield DELTA_NET.error((key, _LAYERS), message, {key: 0})
        if cfg.get(key := "model.activation_func") != "silu":
            message = f"The gated delta net's convolution requires {key}=silu, not {cfg.get(key)}. Try {key}=silu."
            yield DELTA_NET.error((key, _LAYERS), message, {key: "silu"})

    def _widths(self) -> tuple[int, int]:
        """Of the values, and of all that is convolved."""
        model = self.model
        values = model.linear_num_value_heads * model.linear_value_head_dim
        return values, values + 2 * model.linear_num_key_heads * model.linear_key_head_dim
