"""Grouped-query attention, and the attention kernel that other kinds share.

Unfused attention saves what Korthikanti et al. 2022 count in section 4.1. A fused kernel saves its operands, its output
and each row's log-sum-exp, and its backward pass redoes one of its two forward products (Dao 2023, section 4.1).
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, TP
from perf_recipes.findings import Problem, Rule, must_divide, setting
from perf_recipes.model.context import Matrix, Width
from perf_recipes.model.kernels import elementwise, linear, tensor_parallel
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor, one_for_each_layer
from perf_recipes.model.precision import FP32, MXFP8
from perf_recipes.model.work import Collective, Work, total

ROTARY_PAIRS = Rule("rotary-pairs", "impossible")
CAUSAL_WINDOW = Rule("causal-window", "policy")
YARN_LENGTH = Rule("yarn-length", "impossible")
CONTEXT_HEADS = Rule("context-heads", "impossible")
CONTEXT_METHOD = Rule("context-method", "impossible")
HEADS_PER_RANK = Rule("heads-per-rank", "impossible")
HEADS_PER_GROUP = Rule("heads-per-group", "impossible")

HEADS, GROUPS, _CP_METHOD = "model.num_attention_heads", "model.num_query_groups", "model.cp_comm_type"
_TILE = 128  # Masked parts of the tiles at the edges are computed too.

FUSED_ATTENTION = "BF16, head sizes that are multiples of 8 and at most 256, and no sinks in deterministic mode"


def head_sizes(cfg: ConfigContainer) -> tuple[int, int]:
    """Of a query or key, and of a value."""
    model = cfg.model
    if model.multi_latent_attention:
        return model.qk_head_dim + model.qk_pos_emb_head_dim, model.v_head_dim
    return model.kv_channels, model.kv_channels


def has_fused_attention(cfg: ConfigContainer) -> bool:
    """Whether cuDNN and FlashAttention have kernels for it."""
    model = cfg.model
    sinks = model.softmax_type != "vanilla" and cfg.get("model.deterministic_mode")
    return cfg.mixed_precision.bf16 and not sinks and all(size % 8 == 0 and size <= 256 for size in head_sizes(cfg))


class Attention(DecoderLayer):
    """A subclass replaces the projections: `matrices`, `_projection_tensors` and `_projections`."""

    symbol, title, scope, norm, always_built = "*", "attention", "attn", "attn_norm", True
    keys = """num_attention_heads num_query_groups kv_channels add_qkv_bias qk_layernorm softmax_type rotary_percent
        attention_output_gate"""
    modules = "attn core_attn mla_up_proj attn_norm qkv_linear attn_proj"
    rotary_key = "model.kv_channels"

    def head_sizes(self) -> tuple[int, int]:
        """Of a query or key, and of a value."""
        return head_sizes(self.cfg)

    def matrices(self) -> list[Matrix]:
        ctx, model, heads = self.ctx, self.model, self.model.num_attention_heads
        gates = heads * model.attention_output_gate
        qkv = Width((heads + gates + 2 * model.num_query_groups) * model.kv_channels, "kv_channels", ctx.tp)
        output = Width(heads * model.kv_channels, "kv_channels", ctx.tp)
        return [
            ctx.matrix("self_attention.linear_qkv", qkv, ctx.hidden, bias=model.add_bias_linear or model.add_qkv_bias),
            ctx.matrix("self_attention.linear_proj", ctx.hidden, output, bias=model.add_bias_linear),
        ]

    def other_parameters(self) -> int:
        sinks = self.model.num_attention_heads if self.model.softmax_type == "learnable" else 0
        norms = self.ctx.norm_parameters(self._normed_width()) if self.model.qk_layernorm else 0
        return super().other_parameters() + sinks + norms

    def multiply_adds(self) -> float:
        length, window = self.model.seq_length, self._window()
        seen = window - window * (window - 1) / (2 * length) if 0 < window < length else length / 2
        return super().multiply_adds() + seen * self.model.num_attention_heads * sum(self.head_sizes())

    def tensors(self) -> Iterator[Tensor]:
        ctx, model, plain = self.ctx, self.model, self.ctx.plain.bytes
        (heads, groups), (key, value), core = self._local_heads(), self.head_sizes(), ("core_attn",)
        output, operands = ctx.tokens * heads * value, ctx.tokens * (heads * key + groups * (key + value))
        yield from super().tensors()
        yield from self._projection_tensors()
        saved = Tensor("queries, keys and values", operands, self._operand_bytes(), offloaded_by="core_attn")
        workspace = operands + output + 2 * ctx.stream
        if self._is_unfused() and self.cfg.target.backend != "portable":
            saved = saved._replace(values=ctx.tokens * heads * (2 * key + value), bytes_each=plain)  # for each head
            scores, dropped = ctx.tokens * model.seq_length * heads, 1 + plain if model.attention_dropout else 0
            yield Tensor("probabilities", scores, plain + dropped, recomputed_by=core, offloaded_by="core_attn")
            workspace += 2 * scores
        else:
            yield Tensor("log-sum-exp", ctx.tokens * heads, FP32.bytes, recomputed_by=core)
        yield saved if self._is_fp8() else saved._replace(recomputed_by=("mla_up_proj",))
        yield Tensor("attention output", output, plain, offloaded_by="attn_proj")
        if model.context_parallel_size > 1:
            workspace += saved.values * saved.bytes_each / plain
            if self.cfg.get(_CP_METHOD) == "a2a":
                yield Tensor("output before the exchange back", output, plain, recomputed_by=core)
        yield Tensor("gradients", workspace + (output if "core_attn" in ctx.recomputed else 0), plain, "workspace")
        yield from self._graph_mask()
        yield from self._graph_output()

    def operations(self) -> Iterator[Operation]:
        yield from super().operations()
        yield from self._projections()
        yield Operation(self._core().add(self._context_exchange()), ("core_attn",))

    def recomputable(self) -> dict[str, Literal["cheap", "light", "heavy"]]:
        return {"core_attn": "cheap"} if self._is_unfused() else {}

    def proxy_sizes(self, is_typed: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        model, tp = self.model, self.ctx.tp
        sharing = 2 if model.num_query_groups < model.num_attention_heads else 1
        heads = math.lcm(model.num_query_groups * sharing, tp) if is_typed(GROUPS) else math.lcm(4, tp * sharing)
        yield {"num_attention_heads": heads, "kv_channels": 32}
        heads = model.num_attention_heads
        yield {"num_query_groups": heads if heads % (sharing * tp) else heads // sharing}
        if model.window_size and model.window_size[0] >= (window := max(model.seq_length // 4, 1)):
            yield {"window_size": [window - 1, 0]}

    def constraints(self) -> Iterator[Problem]:
        cfg, model, rotated = self.cfg, self.model, self.rotary_key
        yield from must_divide(cfg, HEADS_PER_RANK, HEADS, TP)
        yield from must_divide(cfg, HEADS_PER_GROUP, HEADS, GROUPS)
        if model.tensor_model_parallel_size % model.num_query_groups:  # Otherwise ranks share a key-value head.
            yield from must_divide(cfg, HEADS_PER_RANK, GROUPS, TP)
        if model.position_embedding_type != "none" and cfg.get(rotated) % 2:
            message = (
                f"{setting(cfg, rotated)} is odd, but rotary embeddings require an even size. "
                f"Try {cfg.get(rotated) + 1}."
            )
            yield ROTARY_PAIRS.error((rotated,), message, {rotated: cfg.get(rotated) + 1})
        windows = cfg.get(key := "model.window_attn_skip_freq")
        too_few = model.window_size and isinstance(windows, list) and len(windows) < model.num_layers
        yield from one_for_each_layer(cfg, key, too_few and model.hybrid_layer_pattern is None)
        yield from one_for_each_layer(cfg, "model.no_rope_freq", cfg.get("model.no_rope_freq"))
        yield from one_for_each_layer(cfg, _CP_METHOD, model.context_parallel_size > 1)
        if model.window_size is not None and (len(model.window_size) != 2 or model.window_size[1] != 0):
            key, fitting = "model.window_size", [*(model.window_size or [127])[:1], 0]
            message = (
                f"{setting(cfg, key)} must be [LEFT,0]: a causal model cannot attend to later tokens. "
                f"Try [{fitting[0]},0]."
            )
            yield CAUSAL_WINDOW.error((key,), message, {key: fitting})
        if model.position_embedding_type == "yarn" and model.yarn_original_max_position_embeddings is None:
            key = "model.yarn_original_max_position_embeddings"
            message = f"YaRN requires the context length that it extends. Try {key}={model.seq_length}."
            yield YARN_LENGTH.error((key, "model.position_embedding_type"), message, {key: model.seq_length})
        has_attention = self.symbol in (model.hybrid_layer_pattern or self.symbol)
        if model.context_parallel_size > 1 and has_attention and cfg.target.backend != "portable":
            if not has_fused_attention(cfg):
                message = f"{setting(cfg, CP)} requires fused attention: {FUSED_ATTENTION}. Try {CP}=1."
                yield CONTEXT_METHOD.error((CP, rotated, "mixed_precision.bf16"), message, {CP: 1})
            yield from self._context_constraints(cfg.get(_CP_METHOD) or "p2p")

    def _context_constraints(self, method: object) -> Iterator[Problem]:
        model, parts = self.model, setting(self.cfg, CP)
        groups, has_sinks = int(self._local_heads()[1]), model.softmax_type != "vanilla"
        if method == "a2a+p2p" and not self.cfg.get(key := "model.hierarchical_context_parallel_sizes"):
            message = f"{_CP_METHOD}=a2a+p2p requires {key}, the sizes of its two levels. Try {_CP_METHOD}=a2a."
            yield CONTEXT_METHOD.error((_CP_METHOD, key), message, {_CP_METHOD: "a2a"})
        elif method == "a2a":  # It trades each rank's part of the sequence for a part of the heads.
            if groups % model.context_parallel_size:
                message = f"{_CP_METHOD}=a2a splits a rank's {groups} key-value heads over {parts}."
                fix: dict[str, object] = {CP: math.gcd(groups, model.context_parallel_size)}
                yield CONTEXT_HEADS.error((CP, _CP_METHOD, GROUPS), f"{message} Try a divisor of {groups}.", fix)
        elif isinstance(method, str) and (has_sinks or (model.window_size and method != "all_gather")):
            message = (
                f"{parts} with {_CP_METHOD}={method} does not support attention sinks or sliding windows. "
                f"Try {_CP_METHOD}=a2a."
            )
            yield CONTEXT_METHOD.error((_CP_METHOD, CP), message, {_CP_METHOD: "a2a"})

    def _normed_width(self) -> int:
        return 2 * self.model.kv_channels

    def _projection_tensors(self) -> Iterator[Tensor]:
        ctx = self.ctx
        yield Tensor("normed input", ctx.stream, self.weights[0].format.one_way, offloaded_by="qkv_linear")
        if self.model.qk_layernorm:
            values = ctx.tokens * sum(self._local_heads()) * self.model.kv_channels
            yield Tensor("queries and keys before their norms", values, ctx.plain.bytes, offloaded_by="qkv_linear")
        if self.model.attention_output_gate:
            gates = ctx.tokens * self.weights[1].inputs.local
            yield Tensor("gate", gates, ctx.plain.bytes)
            yield Tensor("gated output", gates, self.weights[1].format.one_way, offloaded_by="attn_proj")

    def _projections(self) -> Iterator[Operation]:
        ctx, model, norms = self.ctx, self.model, self.model.qk_layernorm
        rotation = 0 if model.position_embedding_type == "none" else 4 if model.apply_rope_fusion else 16
        values = ctx.tokens * sum(self._local_heads()) * model.kv_channels
        work = total(linear(ctx, matrix) for matrix in self.weights).add(tensor_parallel(ctx))
        if model.attention_output_gate:
            work.add(elementwise(ctx, ctx.tokens * self.weights[1].inputs.local, 10, 3))
        yield Operation(work.add(elementwise(ctx, values, 2 + rotation + 7 * norms, 6 + 6 * norms)))

    def _core(self) -> Work:
        ctx, length, widths = self.ctx, self.model.seq_length, sum(self.head_sizes())
        queries = ctx.tokens * self._local_heads()[0]
        if self._is_unfused():  # Every score is computed, masked or not, and kept in memory.
            work = elementwise(ctx, queries * length, 11 + 5 * bool(self.model.attention_dropout), 14, "scores")
            return work.add(Work({"matmul.bf16": 6 * queries * length * widths}))
        seen = min(window - 1 + 2 * _TILE, length / 2) if (window := self._window()) else length / 2 + _TILE
        kernel, launches = ("attention.fp8", 8) if self._is_fp8() else ("attention", 5)
        work = Work({kernel: 7 * queries * seen * widths, "softmax": queries * seen, "launches": 10})
        return work.add(elementwise(ctx, queries * widths, 5, launches))

    def _context_exchange(self) -> Work:
        """All-to-all trades sequence for heads (Jacobs et al. 2023). A ring passes keys on (Liu et al. 2023)."""
        ctx, ranks, (heads, groups) = self.ctx, self.model.context_parallel_size, self._local_heads()
        if ranks == 1:
            return Work()
        head = ctx.tokens * sum(self.head_sizes())
        if self.cfg.get(_CP_METHOD) == "a2a":
            trade = Collective("cp", "alltoall", ranks, ctx.tp, head * (heads + groups) * ctx.plain.bytes / 4, "heads")
            return elementwise(ctx, head * (heads + groups), 8, 24).add(Work({trade: 8}))
        hop = Collective("cp", "sendrecv", ranks, ctx.tp, head * groups * ctx.plain.bytes, "keys and values")
        merging = elementwise(ctx, head * heads, 5 * ranks, 16 * ranks)  # Each step's results join those before.
        return merging.add(Work({hop: 3 * (ranks - 1)}))

    def _local_heads(self) -> tuple[float, float]:
        """A rank's query heads, and its key-value heads."""
        return self.model.num_attention_heads / self.ctx.tp, max(self.model.num_query_groups / self.ctx.tp, 1)

    def _window(self) -> int:
        return self.model.window_size[0] + 1 if self.windowed and self.model.window_size else 0

    def _is_unfused(self) -> bool:
        return self.model.attention_backend in ("unfused", "local")

    def _is_fp8(self) -> bool:
        return self.cfg.mixed_precision.fp8_dot_product_attention and self.ctx.format.is_quantized

    def _operand_bytes(self) -> float:
        if not self._is_fp8():
            return self.ctx.plain.bytes
        recipe = self.cfg.env_vars.get("NVTE_DPA_FP8_RECIPE")
        return MXFP8.both_ways if recipe == "MXFP8BlockScaling" or (recipe is None and self.ctx.format == MXFP8) else 1
