"""A mixture of experts under the Mixture-of-Kittens megakernel, which takes the place of the token dispatcher.

It keeps a fixed number of routed rows for the backward pass, whatever the routing, and works the rest out again.
"""

from collections.abc import Iterator
from typing import Literal

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import MEGAKERNEL
from perf_recipes.model.context import Matrix
from perf_recipes.model.kernels import elementwise, grouped_linear
from perf_recipes.model.layers import mlp
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor
from perf_recipes.model.layers.moe import MixtureOfExperts
from perf_recipes.model.precision import FP32, MXFP8
from perf_recipes.model.work import Collective, total

OPTIONS = "model.moe_megakernel_backend_config"
_MOE = ("moe",)
_DEFAULT_ROWS = 131072


class MegakernelExperts(MixtureOfExperts):
    """The shared expert is never quantized."""

    @classmethod
    def applies(cls, cfg: ConfigContainer) -> bool:
        return bool(cfg.get(MEGAKERNEL))

    @classmethod
    def owns(cls, name: str) -> bool:
        return False

    def matrices(self) -> list[Matrix]:
        plain = self.ctx.plain
        return [one if one.experts else one._replace(format=plain, stored=plain) for one in super().matrices()]

    def tensors(self) -> Iterator[Tensor]:
        ctx, model, plain, form = self.ctx, self.model, self.ctx.plain.bytes, self.weights[0].format
        outer, inner, rows = ctx.hidden.size, self.weights[1].inputs.size, self._kept_rows()
        yield from DecoderLayer.tensors(self)
        yield Tensor("normed input", ctx.stream, plain, recomputed_by=("layernorm", "mhc"))
        yield Tensor(
            "scores, balancing scores, map",
            ctx.sp_tokens * (model.num_moe_experts or 0),
            2 * FP32.bytes + 1,
            recomputed_by=_MOE,
        )
        yield Tensor("shared expert's activations", 3 * ctx.sp_tokens * inner, plain, recomputed_by=_MOE)
        yield Tensor("routed input and activations", rows * (outer + 3 * inner), form.one_way, recomputed_by=_MOE)
        gradients = (rows + ctx.sp_tokens) * (outer + inner) * plain + 2 * ctx.sp_tokens * inner * plain
        gradients += rows * (2 * inner + outer * form.is_quantized) * form.one_way
        yield Tensor("gradients", gradients + (ctx.stream + ctx.residual) * plain, 1, "workspace")
        yield Tensor("symmetric buffers", 2 * ctx.stream * (1 + model.moe_router_topk), plain, "library")
        if form == MXFP8:
            experts = (model.num_moe_experts or 0) / model.expert_model_parallel_size
            yield Tensor(
                "the weights' scales in its own layout", 2 * experts * 3 * outer * inner / form.block, 1, "lasting"
            )

    def operations(self) -> Iterator[Operation]:
        ctx, model, rows = self.ctx, self.model, self._routed_tokens()
        experts = total(grouped_linear(ctx, matrix, rows, fused=True) for matrix in self.weights[:2])
        experts.add(experts.forward(), max(1 - self._kept_rows() / rows, 0))
        experts.add(mlp.mlp_work(ctx, self.weights[2:4])).add(elementwise(ctx, rows * ctx.hidden.size, 2, 8, "routing"))
        size = rows * ctx.hidden.size * ctx.plain.bytes
        experts[Collective("ep", "dispatch", model.expert_model_parallel_size, 1, size, "tokens")] = 4
        yield from DecoderLayer.operations(self)
        yield from (Operation(self._router(), _MOE), Operation(experts, _MOE))

    def hides(self) -> frozenset[str]:
        return frozenset({"ep"})

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        return {"moe": "heavy"}

    def _kept_rows(self) -> float:
        return float((self.cfg.get(OPTIONS) or {}).get("macrobatch_size", _DEFAULT_ROWS))
