"""A mixture of experts: a router, routed experts on an even share of the tokens, and perhaps a shared expert.

What is saved follows Megatron-Core's `MoELayer` and `TEGroupedMLP`, and is held to the rehearsal.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

from perf_recipes.config.arithmetic import EXPERT_ROWS, expert_tensor_parallel_size, round_up
from perf_recipes.findings import Problem
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.kernels import elementwise, grouped_linear, linear
from perf_recipes.model.layers import mlp, moe_constraints
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor
from perf_recipes.model.precision import FP32, MXFP8, NVFP4
from perf_recipes.model.work import Collective, Work, total

_MOE, _ROUTER = ("moe",), "moe_router"


class MixtureOfExperts(DecoderLayer):
    """With `moe_latent_size`, two more matmuls narrow the tokens for the routed experts and widen them again."""

    symbol, title, scope, prefix, norm, norm_scope, always_built = "E", "MoE", "moe", "moe_", "mlp_norm", _ROUTER, True
    keys = """moe_shared_expert_intermediate_size moe_latent_size moe_router_topk moe_router_score_function
        moe_router_enable_expert_bias moe_router_num_groups moe_router_group_topk moe_shared_expert_gate
        moe_num_hash_layers"""
    modules = "moe moe_act moe_router moe_preprocess shared_experts expert_fc1 fused_group_mlp"

    @classmethod
    def owns(cls, name: str) -> bool:
        return super().owns(name) and name != "moe_layer_freq"

    def matrices(self) -> list[Matrix]:
        ctx, model, bias = self.ctx, self.model, self.model.add_bias_linear
        outer = Width(model.moe_latent_size, "moe_latent_size") if model.moe_latent_size else ctx.hidden
        key = "moe_ffn_hidden_size" if model.moe_ffn_hidden_size else "ffn_hidden_size"
        inner = Width(getattr(model, key), key, expert_tensor_parallel_size(self.cfg))
        found = mlp.mlp_matrices(ctx, "mlp.experts", outer, inner, model.num_moe_experts or 1)
        if size := model.moe_shared_expert_intermediate_size:
            inner = Width(size, "moe_shared_expert_intermediate_size", ctx.tp)
            found += mlp.mlp_matrices(ctx, "mlp.shared_experts", ctx.hidden, inner)
        if model.moe_latent_size:
            found.append(ctx.matrix("mlp.fc1_latent_proj", outer, ctx.hidden, bias=bias))
            found.append(ctx.matrix("mlp.fc2_latent_proj", ctx.hidden, outer, bias=bias))
        return found

    def other_parameters(self) -> int:
        """The router's balancing biases are buffers that no gradient reaches."""
        model = self.model
        has_gate = model.moe_shared_expert_intermediate_size and model.moe_shared_expert_gate
        router = (model.num_moe_experts or 0) * (model.hidden_size + model.add_bias_linear)
        return super().other_parameters() + router + (model.hidden_size if has_gate else 0)

    def tensors(self) -> Iterator[Tensor]:
        ctx, model, plain = self.ctx, self.model, self.ctx.plain.bytes
        yield from super().tensors()
        yield Tensor("normed input", ctx.stream, plain, recomputed_by=("layernorm", "mhc"), scope=_ROUTER)
        choices, outputs = ctx.sp_tokens * (model.num_moe_experts or 0), 0.0
        yield Tensor("scores, balancing scores, map", choices, 2 * FP32.bytes + 1, recomputed_by=_MOE, scope=_ROUTER)
        if model.moe_shared_expert_intermediate_size:
            modules = ("moe", "shared_experts")
            yield from mlp.mlp_tensors(ctx, self.weights[2:4], modules, _ROUTER)
            if model.moe_shared_expert_gate:
                yield Tensor("shared output", ctx.stream, ctx.plain.bytes, recomputed_by=modules, scope=_ROUTER)
            outputs += ctx.stream
        else:
            yield Tensor("gradients", 2 * ctx.stream, plain, "workspace", scope=_ROUTER)
        if model.moe_latent_size:
            (down, up), latents = self.weights[-2:], ctx.sp_tokens * model.moe_latent_size
            if down.format.is_quantized:
                yield Tensor("quantized input", ctx.stream, down.format.one_way, recomputed_by=_MOE, scope=_ROUTER)
            yield Tensor("combined latents", latents, up.format.one_way, recomputed_by=_MOE)
            outputs += latents
        if ctx.is_graphed(self.scope):
            yield Tensor("output", ctx.stream, plain, "graph")
        else:  # Combined 1F1B cuts the layer as the router's graph does, and holds what passes between them.
            is_cut = self.cfg.comm_overlap.overlap_moe_expert_parallel_comm
            yield Tensor("shared output and latents", outputs, plain, "saved" if is_cut else "graph", scope=_ROUTER)
        if model.moe_token_dispatcher_type == "flex":  # It has room for every token of the group (DeepEP's guide).
            tokens = ctx.sp_tokens * model.expert_model_parallel_size * expert_tensor_parallel_size(self.cfg)
            yield Tensor("dispatcher's buffer", tokens * self.weights[0].inputs.size, plain, "library")
        yield from self._expert_tensors()

    def operations(self) -> Iterator[Operation]:
        ctx, model, (first, second) = self.ctx, self.model, self.weights[:2]
        rows, outer, inner = self._routed_tokens(), first.inputs.size, second.inputs
        router, uses_fuser = self._router(), model.use_transformer_engine_op_fuser
        if model.moe_latent_size:
            router.add(total(linear(ctx, matrix) for matrix in self.weights[-2:]))
        experts = grouped_linear(ctx, first, rows).add(grouped_linear(ctx, second, rows))
        if model.add_bias_linear:  # It is scaled by each token's routing weight, in FP32, and its gradient summed.
            experts.add(
                elementwise(ctx, rows * (outer + 2 * inner.size), 8, 6, "fused_bias" if uses_fuser else "expert_bias")
            )
        yield from super().operations()
        yield from (Operation(router, _MOE, _ROUTER), Operation(self._dispatch(), _MOE), Operation(experts, _MOE))
        if not uses_fuser:
            is_fused = model.bias_activation_fusion or model.use_fused_weighted_squared_relu
            yield Operation(mlp.activation_work(ctx, rows * inner.local, is_fused), ("moe", "moe_act"))
        if model.moe_shared_expert_intermediate_size:
            yield Operation(mlp.mlp_work(ctx, self.weights[2:4]), ("moe", "shared_experts"), _ROUTER)

    def load_spread(self) -> float:
        """The largest of n normal draws is about the root of 2 ln n. Each is the mean over one rank's experts."""
        model, ranks = self.model, self.model.expert_model_parallel_size
        if model.moe_router_force_load_balancing or self.cfg.get("model.moe_expert_capacity_factor"):
            return 0
        return math.sqrt(2 * math.log(ranks) * ranks / (model.num_moe_experts or 1))

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"moe_ffn_hidden_size": self.weights[1].inputs.size}

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        model = self.model
        if model.moe_grouped_gemm and not (model.use_transformer_engine_op_fuser and model.gated_linear_unit):
            return {"moe_act": "light", "moe": "heavy"}
        return {"moe": "heavy"}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        model = self.model
        if not model.num_moe_experts:
            return
        if (model.moe_router_num_groups or 1) > 1:
            # A group is scored by its best two experts, so a typed expert count may allow fewer groups.
            groups = math.gcd(4, model.num_moe_experts // 2) if is_typed("model.num_moe_experts") else 4
            yield {"moe_router_num_groups": groups}
            yield {"moe_router_group_topk": max((model.moe_router_num_groups or 1) // 2, 1)}
        groups, chosen = model.moe_router_num_groups or 1, model.moe_router_group_topk or 1
        yield {"num_moe_experts": round_up(16, math.lcm(2 * groups, model.expert_model_parallel_size))}
        yield {
            "moe_router_topk": min(model.moe_router_topk, 4, model.num_moe_experts // groups * chosen),
            "moe_ffn_hidden_size": round_up(64, expert_tensor_parallel_size(self.cfg)),
            "moe_shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size
            and round_up(64, self.ctx.tp),
            "moe_latent_size": model.moe_latent_size and 64,
        }

    def constraints(self) -> Iterator[Problem]:
        return moe_constraints.problems(self.cfg)

    def _expert_tensors(self) -> Iterator[Tensor]:
        ctx, model, plain, (first, second) = self.ctx, self.model, self.ctx.plain.bytes, self.weights[:2]
        rows, form, uses_fuser = self._rows(), first.format, model.use_transformer_engine_op_fuser
        outer, widened, inner = (rows * side.local for side in (first.inputs, first.outputs, second.inputs))
        in_one_kernel = uses_fuser and form in (MXFP8, NVFP4)
        is_fused = uses_fuser or model.use_fused_weighted_squared_relu
        is_fused |= model.bias_activation_fusion and not model.moe_mlp_glu_interleave_size
        activated = form.one_way + (0 if is_fused else 1 + mlp.unfused_copies(ctx, is_fused)) * plain
        if is_fused and not uses_fuser and model.activation_func == "quick_gelu" and model.activation_func_clamp_value:
            activated += widened / inner * plain  # It is clamped outside the fused function.
        can_redo = not uses_fuser or (in_one_kernel and not model.gated_linear_unit)
        redone = ("moe", "moe_act") if can_redo else _MOE
        stays = model.moe_use_grouped_tensor and "moe_act" in ctx.offloaded  # The two form a group, without the input.
        offloads = ("fused_group_mlp",) * 3 if uses_fuser else ("" if stays else "expert_fc1", "moe_act", "")
        is_paged = model.moe_paged_stash and (in_one_kernel or not uses_fuser)
        yield Tensor("expert input", outer, form.one_way, "paged" if is_paged else "saved", _MOE, offloads[0])
        yield Tensor("activation input", widened, plain, "paged" if is_paged else "saved", _MOE, offloads[1])
        yield Tensor("activation output", inner, activated, "paged" if is_paged else "saved", redone, offloads[2])
        if in_one_kernel and form == NVFP4:  # They are kept both ways, and only one is stashed or offloaded.
            yield Tensor("input by rows", outer, form.one_way, recomputed_by=_MOE)
            yield Tensor("activation output by rows", inner, activated, recomputed_by=redone)
        gradients = (outer + (outer if in_one_kernel else widened)) * plain
        yield Tensor("gradients", gradients + (outer + widened) * form.both_ways * form.is_quantized, 1, "workspace")
        if model.moe_token_dispatcher_type != "flex":  # Tokens are copied to sort them, before and after each exchange.
            yield Tensor("sorted tokens", (4 + form.is_quantized) * outer, plain, "workspace")

    def _router(self) -> Work:
        ctx, model = self.ctx, self.model
        scores = ctx.sp_tokens * (model.num_moe_experts or 1)
        work = elementwise(ctx, scores, *((30, 20) if model.moe_router_fusion else (90, 50)))
        return work.add(elementwise(ctx, ctx.stream, 6, 3)).add(Work({"matmul.bf16": 6 * scores * model.hidden_size}))

    def _dispatch(self) -> Work:
        """Sorting by rank and again by expert, and dispatch and combine in both directions."""
        ctx, model, width = self.ctx, self.model, self.weights[0].inputs.size
        kind, split = model.moe_token_dispatcher_type, expert_tensor_parallel_size(self.cfg)
        ranks, own = model.expert_model_parallel_size, ctx.sp_tokens * width * ctx.plain.bytes
        sorts = (1 if kind == "flex" else 2) * (1 if model.moe_permute_fusion else 3)
        work = elementwise(ctx, self._routed_tokens() * width, 8 * sorts, 20 * sorts, "routing")
        work["host_reads"] = float(not self._padding() and model.moe_expert_rank_capacity_factor is None)
        if kind == "allgather":
            return work.add(Work({Collective("ep", "all_gather", ranks * split, 1, own * ranks * split, "tokens"): 4}))
        routed = own * model.moe_router_topk
        work[Collective("ep", "dispatch" if kind == "flex" else "alltoall", ranks, split, routed, "tokens")] = 4
        work[Collective("etp", "all_gather", split, 1, routed * split, "tokens")] = 4
        return work

    def _padding(self) -> float | None:
        """The capacity factor, if every expert's input is padded to it."""
        cfg = self.cfg
        return (
            cfg.get("model.moe_expert_capacity_factor") if cfg.get("model.moe_pad_expert_input_to_capacity") else None
        )

    def _routed_tokens(self) -> float:
        """Those that reach a rank's experts."""
        even = self.ctx.sp_tokens * self.model.moe_router_topk * expert_tensor_parallel_size(self.cfg)
        return even * (self._padding() or 1)

    def _rows(self) -> float:
        """The rows that hold them: a fixed budget, or each expert's tokens padded for its matmul."""
        model, form = self.model, self.ctx.format
        if model.moe_expert_rank_capacity_factor:
            return self._routed_tokens() * model.moe_expert_rank_capacity_factor
        is_grouped = model.moe_use_grouped_tensor or model.use_transformer_engine_op_fuser
        multiple = EXPERT_ROWS if is_grouped else 128 if form == NVFP4 else form.block
        local = max((model.num_moe_experts or 0) / model.expert_model_parallel_size, 1)
        return local * math.ceil(self._routed_tokens() / local / multiple) * multiple
