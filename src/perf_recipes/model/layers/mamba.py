"""Mamba-2 (Dao and Gu 2024, section 7.1). Its fused scan saves its input and its output, and redoes its states."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from perf_recipes.config.arithmetic import TP, round_up
from perf_recipes.config.layers import mamba_heads
from perf_recipes.findings import Problem, Rule, must_divide
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.kernels import elementwise, linear, tensor_parallel
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor
from perf_recipes.model.work import Collective, total

MAMBA_GROUPS = Rule("mamba-groups", "impossible")

_CONV_WIDTH = 4  # Fixed in Megatron-Core's MambaMixer.


class Mamba(DecoderLayer):
    """One projection makes z, x, B, C and dt; x, B and C are convolved; and a gated norm follows the scan."""

    symbol, title, scope, prefix = "M", "Mamba-2", "mamba", "mamba_"
    modules = "mamba"
    keys = "mamba_head_dim mamba_state_dim mamba_num_groups"

    def matrices(self) -> list[Matrix]:
        ctx, (heads, inner, convolved) = self.ctx, self._widths()
        return [
            ctx.matrix("mixer.in_proj", Width(inner + convolved + heads, "mamba_num_heads", ctx.tp), ctx.hidden),
            ctx.matrix("mixer.out_proj", ctx.hidden, Width(inner, "mamba_num_heads", ctx.tp)),
        ]

    def other_parameters(self) -> int:
        heads, inner, convolved = self._widths()
        return super().other_parameters() + convolved * (_CONV_WIDTH + 1) + inner + 3 * heads

    def multiply_adds(self) -> float:
        """The scan counts as in Megatron-Bridge, but at the layer's true width, not at twice the hidden size."""
        return super().multiply_adds() + 3.5 * self._widths()[1] * self.model.mamba_state_dim

    def tensors(self) -> Iterator[Tensor]:
        ctx, plain, (first, second) = self.ctx, self.ctx.plain.bytes, self.weights
        projected, inner = ctx.tokens * first.outputs.local, ctx.tokens * second.inputs.local
        yield from super().tensors()
        yield Tensor("normed input", ctx.stream, first.format.one_way)
        yield Tensor("scan input, and its output before and after the gate", projected + 2 * inner, plain)
        yield Tensor("normed output", inner, second.format.one_way)
        yield Tensor("gradients", projected + inner, plain, "workspace")
        if self.cfg.train.micro_batch_size > 1 and not self.model.sequence_parallel:
            yield Tensor("transposed output", ctx.stream, plain, "graph")
        yield from self._graph_output()

    def operations(self) -> Iterator[Operation]:
        ctx, ranks, (first, second) = self.ctx, self.model.context_parallel_size, self.weights
        projected, inner = ctx.tokens * first.outputs.local, ctx.tokens * second.inputs.local
        work = total(linear(ctx, matrix) for matrix in self.weights).add(tensor_parallel(ctx))
        work.add(elementwise(ctx, inner, 40 + 16 * self.model.mamba_state_dim / 128, 50, "scan"))
        work[Collective("cp", "alltoall", ranks, ctx.tp, (projected + inner) * ctx.plain.bytes / 6, "heads")] = 12
        yield from super().operations()
        yield Operation(work)

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"mamba_num_heads": mamba_heads(self.cfg)}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        yield {"mamba_num_groups": math.lcm(2, self.ctx.tp), "mamba_head_dim": 32, "mamba_state_dim": 16}
        yield {"mamba_num_heads": round_up(8, self.model.mamba_num_groups * self.model.context_parallel_size)}

    def constraints(self) -> Iterator[Problem]:
        cfg, groups = self.cfg, "model.mamba_num_groups"
        yield from must_divide(cfg, MAMBA_GROUPS, "model.mamba_num_heads", groups, mamba_heads(cfg))
        yield from must_divide(cfg, MAMBA_GROUPS, groups, TP)
        size, key = self.model.mamba_head_dim, "model.mamba_num_heads"
        if self.model.mamba_num_heads is None and (inner := 2 * self.model.hidden_size) % size:
            message = f"Without {key}, the inner width {inner} must be a multiple of model.mamba_head_dim={size}."
            heads = round_up(inner // size, self.model.mamba_num_groups)
            yield MAMBA_GROUPS.error((key, "model.hidden_size"), f"{message} Try {key}={heads}.", {key: heads})

    def _widths(self) -> tuple[int, int, int]:
        """The heads, the inner width, and the width of what is convolved."""
        model, heads = self.model, mamba_heads(self.cfg)
        inner = heads * model.mamba_head_dim
        return heads, inner, inner + 2 * model.mamba_num_groups * model.mamba_state_dim
